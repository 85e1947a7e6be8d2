"""What a step and a compaction ask of the device."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimgr._kernels.gpu import constants, launching, mirrors
from tests.gpu.cases import managed, params_on
from tests.gpu.iterations import ITERATIONS
from tests.oracle import give_gradients


class Counting(TorchDispatchMode):
    """On a GPU, each torch operation may be one more launch, unless it only manages memory."""

    def __init__(self):
        super().__init__()
        self.operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        on_device = any(getattr(each, "is_cuda", False) for each in tree_leaves(args))
        on_device |= "cuda" in str((kwargs or {}).get("device"))
        is_free = func.__name__.startswith(("empty", "record_stream", "sparse_dim"))
        self.operations += on_device and not (func.is_view or is_free)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def sent(monkeypatch):
    """The shape of each array that goes to the device."""
    shapes, staged = [], mirrors._staged
    monkeypatch.setattr(mirrors, "_staged", lambda a, to: shapes.append(a.shape) or staged(a, to))
    return shapes


def stepped(params):
    """A manager with two groups, whose kernels have checked themselves."""
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1, "amsgrad": True}]
    manager = managed(optim.AdamW(groups), auto_compact=False)
    give_gradients(params[:3], seed=0)
    manager.step()
    return manager


def test_the_count_is_the_same_for_100_tensors_and_10_000(device, monkeypatch):
    def counts_for(tensors):
        params = [nn.Parameter(row) for row in torch.zeros(tensors, 4, device=device)]
        manager, launches, counts = stepped(params), [], []
        for param in params:
            param.grad = torch.ones_like(param)
        with monkeypatch.context() as patch:
            # Interpreting 10,000 programs would take minutes.
            patch.setattr(launching, "launch", lambda *args: launches.append(args))
            for call in (manager.step, manager.step, manager.compact):
                if call == manager.compact:
                    manager.remove(params[::2])
                with Counting() as counting:
                    call()
                counts.append((len(launches), counting.operations))
                launches.clear()
        return counts

    few, many = counts_for(100), counts_for(10_000)
    assert [launches for launches, _ in few] == [1, 1, 1]
    assert many == few


@pytest.mark.usefixtures("_few_are_packed")
@pytest.mark.parametrize(
    "iteration",
    [
        "dense",
        "dense_after_grow",
        "frozen_rows",
        "rows_by_part",
        "sparse_gradient",
        "overlapping_windows",
        "restrict_by_mask",
    ],
)
@pytest.mark.parametrize(
    "build", [partial(optim.Adam, fused=True), optim.ASGD], ids=["fused", "ASGD"]
)
def test_the_count_grows_with_neither_tensors_nor_rows_nor_ages(
    device, monkeypatch, build, iteration
):
    def count_for(tensors, rows):
        params, launches = params_on(device, *[(rows, 4)] * tensors), []
        manager = managed(build(params))
        forwards = [ITERATIONS[iteration](manager, param) for param in params]
        for step in range(3):
            sum(forward(step).sum() for forward in forwards[step % 2 :]).backward()
            with monkeypatch.context() as patch, Counting() as counting:
                if step == 2:
                    patch.setattr(launching, "launch", lambda kernel, *_: launches.append(kernel))
                manager.step()
            manager.zero_grad()
        return launches, counting.operations

    assert count_for(2, 16) == count_for(5, 40)


def test_each_dtype_takes_one_launch_and_a_large_tensor_many_blocks(device, launches):
    params = params_on(device, 4, 5 * 1024) + params_on(device, 4, 8, dtype=torch.bfloat16)
    params += params_on(device, 4, dtype=torch.complex64)
    manager = managed(optim.SGD(params[:4]))
    manager.add(params[4:], lr=0.5)
    give_gradients(params, seed=0)
    manager.step()
    launches.clear()
    manager.step()
    assert launches == [("step_spans", 7), ("step_spans", 2)]


def test_only_what_changed_is_uploaded(device, sent):
    params = params_on(device, 4, 4, 4, 4)
    manager = stepped(params)
    give_gradients(params, seed=1)  # The last is a step younger than the others.
    manager.step()
    manager.step()

    sent.clear()
    manager.step()
    assert sent == []

    manager.param_groups[1]["lr"] = 0.3
    manager.step()
    assert sent == [(1, constants.WIDTH.value)]

    sent.clear()
    params[0].grad = params[0].grad.clone()
    manager.step()
    assert sent == [(1, 4)]


def test_a_mirror_always_equals_its_table(device):
    kept, rng = mirrors.Mirrors(device), np.random.default_rng(0)
    for _ in range(100):
        table = (rng.random((5, rng.integers(1, 8))) < 0.1).astype(np.int64)
        mirror = kept.lend(table)
        assert mirror.tensor.tolist() == table.tolist()
        kept.take_back(mirror)


def test_a_table_is_not_shared_between_streams_or_launches(device, monkeypatch):
    kept, table = mirrors.Mirrors(device), np.ones((2, 2), np.int64)
    kept.take_back(first := kept.lend(table))
    assert kept.lend(table).tensor is first.tensor
    assert kept.lend(table).tensor is not first.tensor  # Its launch is yet to come.
    kept.take_back(first)
    monkeypatch.setattr(mirrors, "_current_stream", lambda device: -1)
    assert kept.lend(table).tensor is not first.tensor
