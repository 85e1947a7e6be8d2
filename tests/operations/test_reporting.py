"""Groups, stats and the summary."""

from contextlib import nullcontext

import attrs
import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.kernels.only import kernels_only
from tests.operations.support import OwnCode, ids, managed_net, packed_and_not
from tests.oracle import make_params, train


def test_a_group_is_a_live_view():
    model, manager = managed_net()
    group = manager.group(0)
    manager.remove("body")
    group.options["lr"] = 0.5
    manager.param_groups[0]["eps"] = 0.1
    assert (manager.param_groups[0]["lr"], group.options["eps"]) == (0.5, 0.1)
    assert ids(group.params) == ids(model.head.parameters())
    assert "params" not in group.options
    assert group == manager.group("group0") == manager.groups[0]
    group.options["name"] = "main"
    assert manager.group("main").name == group.name == "main"


@packed_and_not
def test_stats_count_tensors_and_the_bytes_of_their_state(make):
    params = make_params((10,), (300_000,), (7,))
    manager = OptimizerManager(make(params))
    assert (manager.stats().tensors, manager.stats().live_bytes) == (3, 0)
    train([(manager, params[:2])], 1)
    stats = manager.stats()
    assert 0 <= stats.live_bytes - 8 * 300_010 <= 16
    assert stats.live_bytes <= stats.reserved_bytes <= 1.1 * stats.live_bytes
    held = manager.state[params[0]]
    assert (manager.stats(), len(held) > 0) == (stats, True)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        stats.tensors = 0


@pytest.mark.parametrize(
    ("make", "backend", "expected", "why"),
    [
        (optim.AdamW, "auto", {"numba": 2, "torch": 1}, "float16"),
        (optim.AdamW, "torch", {"torch": 3}, "backend"),
        (OwnCode, "auto", {"torch": 3}, "OwnCode"),
    ],
)
def test_stats_say_which_backend_steps_what_and_why(make, backend, expected, why):
    params = make_params((2,), (3,)) + make_params((2,), dtype=torch.float16)
    shares = OptimizerManager(make(params), backend=backend).stats().backends
    assert {share.backend: share.tensors for share in shares} == expected
    assert why in next(share.reason for share in shares if share.backend == "torch")


def test_the_summary_names_groups_and_parts():
    _, manager = managed_net()
    manager.move("head", group="late", lr=0.125)
    manager.freeze("body")
    for word in ("AdamW", "late", "0.125", "group0", "body", "head", "4 frozen"):
        assert word in manager.summary()


def test_summary_and_repr_stay_short():
    model = nn.ParameterList(make_params(*[(1,)] * 3000))
    params = list(model)
    groups = [{"params": params[i::300], "lr": 1 / (i + 1)} for i in range(300)]
    manager = OptimizerManager(optim.AdamW(groups), model)
    lines = manager.summary().splitlines()
    assert len(lines) <= 60
    assert max(map(len, [*lines, repr(manager), repr(manager.group(0))])) <= 100
    assert "3,000" in lines[0]


@pytest.mark.parametrize(
    ("make", "transposed", "why"),
    [
        (optim.Adam, False, None),
        (optim.Adam, True, "not contiguous"),
        (optim.NAdam, False, None),
        (OwnCode, False, "OwnCode"),
    ],
)
def test_stats_say_when_regions_take_the_slow_route(make, transposed, why):
    p, _ = params = make_params((3, 3), (2,))
    p.data = p.data.t() if transposed else p.data
    manager = OptimizerManager(make(params))
    manager.freeze(p, index=[0])
    slow = [
        (s.backend, s.tensors, why in s.reason)
        for s in manager.stats().backends
        if "slow route" in s.reason
    ]
    assert slow == ([] if why is None else [("torch", 1, True)])
    with kernels_only(), pytest.raises(AssertionError) if why else nullcontext():
        train([(manager, params[:1])], 1)
