"""Packed state and its compaction, through the manager."""

import random

import pytest
import torch
from torch import optim

from optimgr import OptimizerManager
from optimgr._kernels import reference
from optimgr._kernels.routing import Backends
from tests.operations.support import state_of
from tests.oracle import (
    assert_same,
    assert_trained_alike,
    give_gradients,
    make_params,
    train,
    twins_of,
)

pytestmark = pytest.mark.usefixtures("small_chunks", "allocator")


def paired(count=600, **options):
    params = make_params(*[(1 + i * 37 % 300,) for i in range(count)])
    twins = twins_of(params)
    manager, stock = OptimizerManager(optim.AdamW(params), **options), optim.AdamW(twins)
    train([(manager, params), (stock, twins)], 1)
    return manager, params, stock, twins


@pytest.mark.parametrize("copy", ["torch", "numba"])
def test_compact_frees_the_holes_and_changes_no_value(monkeypatch, allocator, copy):
    if copy == "torch":
        monkeypatch.setattr(Backends, "copy", lambda _, transfer: reference.copy(transfer))
    manager, params, stock, twins = paired(auto_compact=False)
    reserved, addresses = allocator.bytes, [p.data_ptr() for p in params]
    manager.remove(params[::2])
    del params[::2], twins[::2], addresses[::2]
    assert manager.stats().reserved_bytes == allocator.bytes == reserved
    before = state_of(manager, params)
    first, rest = manager.compact(max_bytes=50_000), manager.compact()
    assert 0 < first.moved_bytes <= 50_000 < rest.moved_bytes
    assert manager.stats().reserved_bytes == allocator.bytes <= 1.02 * manager.stats().live_bytes
    assert first.freed_bytes + rest.freed_bytes >= reserved - allocator.bytes > 0
    assert_same(state_of(manager, params), before, exact=True)
    assert [p.data_ptr() for p in params] == addresses
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize("verb", ["remove", "reset_state", "freeze"])
@pytest.mark.parametrize("looked_at", [False, True])
def test_lifecycle_calls_give_memory_back_unasked(allocator, small_chunks, verb, looked_at):
    manager, params, _, _ = paired()
    if looked_at:
        state_of(manager, params)
    options = {"state": "drop"} if verb == "freeze" else {}
    getattr(manager, verb)([p for i, p in enumerate(params) if i % 5], **options)
    assert allocator.bytes <= 1.5 * manager.stats().live_bytes + small_chunks


def test_a_step_never_compacts():
    manager, params, _, _ = paired()
    for i, param in enumerate(params):
        if i % 5:
            del manager.state[param]

    def addresses():
        return [manager.state[param]["exp_avg"].data_ptr() for param in params[::5]]

    before = addresses()
    train([(manager, params[::5])], 3)
    assert addresses() == before
    assert manager.compact().moved_bytes > 0


@pytest.mark.parametrize("looked_at", [False, True])
def test_churn_of_mixed_sizes_stays_bounded_and_right(allocator, small_chunks, looked_at):
    manager, params, stock, twins = paired(track_grads=True)
    choose = random.Random(0)
    for step in range(60):
        leaving = sorted(choose.sample(range(len(params)), 20), reverse=True)
        manager.remove([params.pop(i) for i in leaving])
        for i in leaving:
            del twins[i]
        new = make_params(*[(choose.randint(1, 500 - 8 * step),) for _ in leaving], seed=step)
        manager.add(new)
        params += new
        twins += twins_of(new)
        stock.param_groups[0]["params"] = list(twins)
        active = [*choose.sample(range(len(params) - 20), 10), *range(-20, 0)]
        train([(manager, [params[i] for i in active]), (stock, [twins[i] for i in active])], 1)
        if looked_at:
            state_of(manager, choose.sample(params, 5))
        assert allocator.bytes <= 1.5 * manager.stats().live_bytes + small_chunks
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize("grants", [0, 1])
@pytest.mark.parametrize("call", ["compact", "remove", "step"])
def test_running_out_of_memory_loses_no_state(allocator, call, grants):
    manager, params, stock, twins = paired(auto_compact=call != "compact")
    if call == "step":
        params += (new := make_params(*[(400,)] * 100))
        twins += twins_of(new)
        manager.add(new)
        stock.add_param_group({"params": twins[-100:]})
        give_gradients(params, seed=0)
    allocator.grants_left = grants
    if call == "step":
        with pytest.raises(torch.OutOfMemoryError):
            manager.step()
    else:
        # Removal needs no memory, so it must not fail for want of any to tidy up with.
        manager.remove(params[::2])
        del params[::2], twins[::2]
    if call == "compact":
        with pytest.raises(torch.OutOfMemoryError):
            manager.compact()
    allocator.grants_left = float("inf")
    manager.zero_grad()
    assert_trained_alike(manager, params, stock, twins)
    train([(manager, params), (stock, twins)], 1)
    manager.compact()
    assert_trained_alike(manager, params, stock, twins)


def test_running_out_of_memory_while_wrapping_leaves_an_optimizer_that_trains(allocator):
    params = make_params(*[(400,)] * 100)
    twins = twins_of(params)
    optimizer, stock = optim.AdamW(params), optim.AdamW(twins)
    train([(optimizer, params), (stock, twins)], 1)
    allocator.grants_left = 1
    try:
        manager = OptimizerManager(optimizer)
    except torch.OutOfMemoryError:
        allocator.grants_left = float("inf")
        manager = OptimizerManager(optimizer)
    allocator.grants_left = float("inf")
    train([(manager, params), (stock, twins)], 1)
    assert_trained_alike(manager, params, stock, twins)


def test_a_large_tensor_takes_no_room_in_a_chunk(allocator):
    params = make_params((100_000,))
    manager = OptimizerManager(optim.AdamW(params))
    train([(manager, params)], 1)
    assert (allocator.bytes, manager.compact().moved_bytes) == (0, 0)
    assert manager.stats().reserved_bytes == 800_000
