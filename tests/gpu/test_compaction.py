"""Compaction through the copy kernel."""

import pytest
import torch
from torch import optim

from optimgr._arena import arena, ledger
from optimgr._kernels.gpu import backend as gpu
from optimgr._optimizers import known
from tests.gpu.cases import pair, params_on
from tests.oracle import assert_trained_alike, train


@pytest.fixture
def survivors(device, monkeypatch):
    """Trained pairs from which every other parameter was removed. They fill several chunks."""
    monkeypatch.setattr(ledger, "CHUNK_BYTES", 128)
    params = params_on(device, *range(40, 52))
    (manager, _), (stock, twins) = pairs = pair(optim.Adam, params, lr=0.1)
    train(pairs, 1)
    manager.remove(params[::2])
    return (manager, params[1::2]), (stock, twins[1::2])


def assert_go_on_alike(ours, theirs):
    train([ours, theirs], 1, seed=9)
    assert_trained_alike(*ours, *theirs)


def failing_after(calls, function):
    budget = iter(range(calls))

    def fail(*args, **options):
        if next(budget, None) is None:
            raise torch.OutOfMemoryError
        return function(*args, **options)

    return fail


def test_it_closes_the_holes_and_keeps_the_state(survivors, launches):
    manager = survivors[0][0]
    assert manager.compact().freed_bytes > 0
    assert {name for name, _ in launches} == {"copy_runs"}
    planes = [-(-param.nbytes // 16) * 16 for param in survivors[0][1]]
    assert manager.stats().reserved_bytes == 2 * sum(planes)
    assert_go_on_alike(*survivors)


@pytest.mark.parametrize(("module", "name"), [(arena, "new_chunk"), (gpu, "upload")])
def test_running_out_of_memory_midway_loses_no_state(survivors, monkeypatch, module, name):
    manager = survivors[0][0]
    with monkeypatch.context() as patch:
        patch.setattr(module, name, failing_after(1, getattr(module, name)))
        with pytest.raises(torch.OutOfMemoryError):
            manager.compact()
    assert_go_on_alike(*survivors)


def test_unasked_compaction_gives_way_when_memory_is_short(device, monkeypatch):
    blocks = arena.Arena(gpu.TritonBackend(known.ADAM).copy)
    ids = blocks.allocate(torch.full((8,), 64 << 10).numpy(), device)
    blocks.free(ids[::2])
    before = blocks.addresses(ids[1::2])
    monkeypatch.setattr(arena, "new_chunk", failing_after(0, arena.new_chunk))
    blocks.tidy()
    assert (blocks.addresses(ids[1::2]) == before).all()
