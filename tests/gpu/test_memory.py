"""Where state lies on a device, and what happens when there is no more room there."""

import io
import itertools

import pytest
import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimgr import OptimizerManager, part
from tests.gpu.cases import params_on
from tests.oracle import assert_same, assert_trained_alike, train

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("_few_are_packed")]


class Full(TorchDispatchMode):
    """After so many allocations on the device, every further one fails."""

    def __init__(self, allocations=0):
        super().__init__()
        self.left = allocations

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not any(each.alias_info for each in func._schema.returns)
        made = [
            t for t in tree_leaves(result) if type(t) is torch.Tensor and t.is_cuda and t.numel()
        ]
        self.left -= is_new and bool(made)
        if is_new and made and self.left < 0:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result


def mixed(cls, backend, **options):
    """Packed and loose state, and clocks by row, with a frozen mask and by column."""
    params = params_on("cuda", 5, (3, 3), 70, (4, 3), (4, 3), (2, 512))
    params[1].data = params[1].data.t()
    manager = OptimizerManager(cls(params, lr=0.1, **options), backend=backend)
    manager.freeze(params[4], index=[1])
    train([(manager, params)], 1)
    manager.reset_state(params[3], index=[0])
    manager.reset_state(params[5], index=(slice(None), [7]))
    train([(manager, params)], 1)
    return manager, params


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_plane_is_aligned_for_vector_loads(dtype, backend):
    params = params_on("cuda", 1, 3, 5, 7, 9, 11, dtype=dtype)
    manager = OptimizerManager(optim.Adam(params, amsgrad=True), backend=backend)
    train([(manager, params)], 2)
    for change in (
        lambda: manager.remove(params.pop(0)),
        manager.compact,
        lambda: manager.load_state_dict(manager.state_dict()),
    ):
        before = manager.state_dict()["state"][len(params) - 1]["exp_avg_sq"]
        change()
        assert_same(manager.state[params[-1]]["exp_avg_sq"], before, exact=True)
        assert {v.data_ptr() % 16 for p in params for v in manager.state[p].values() if v.ndim} == {
            0
        }
    assert manager.stats().live_bytes == 3 * sum(param.nbytes for param in params)


@pytest.mark.parametrize("room", [0, 2])
@pytest.mark.parametrize(
    ("cls", "backend", "options"),
    [(optim.Adam, "auto", {"fused": True}), (optim.ASGD, "auto", {}), (optim.NAdam, "torch", {})],
)
def test_a_checkpoint_that_has_no_room_goes_to_the_host(cls, backend, options, room):
    (manager, params), (other, twins) = (
        mixed(cls, backend, **options),
        mixed(cls, backend, **options),
    )
    with Full(room):
        saved = manager.state_dict()
    assert not [t for t in tree_leaves(saved) if isinstance(t, torch.Tensor) and t.is_cuda]
    torch.save(saved, file := io.BytesIO())
    manager.reset_state()
    manager.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train([(manager, params), (other, twins)], 1)
    assert_trained_alike(manager, params, other, twins, exact=True)
    assert other.state_dict()["state"][0]["ax" if cls is optim.ASGD else "exp_avg"].is_cuda


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("cls", [optim.Adam, optim.ASGD])
def test_a_step_that_runs_out_of_memory_has_changed_nothing(cls, warm):
    def touch(params):
        for param in params[:2]:
            param.sum().backward()
        for param in params[2:]:
            part(param)[[1, 1, 2], 0].sum().backward()

    def build():
        params = params_on("cuda", 5, 70, (3, 4)) + params_on("cuda", (3, 4), dtype=torch.float16)
        params += params_on("cuda", (3, 4), dtype=torch.float64)  # For the optimizer's own code.
        params[-1].data = params[-1].data.t()
        manager = OptimizerManager(cls(params, lr=0.1))
        for _ in range(warm):
            touch(params)
            manager.step()
            manager.zero_grad()
        touch(params)
        return manager, params

    (other, twins), (manager, params) = build(), build()
    other.step()
    before = [param.detach().clone() for param in params]
    for room in itertools.count():
        try:
            with Full(room):
                manager.step()
            break
        except torch.OutOfMemoryError:
            assert all(map(torch.equal, params, before))
    assert room > 10
    assert_trained_alike(manager, params, other, twins, exact=True)
