"""`compact` on state that the wrapped optimizer's own code steps."""

import pytest
import torch
from torch import optim

from optimgr import OptimizerManager
from optimgr._optimizers.known import register_optimizer
from optimgr._state import gathering
from tests.operations.support import every_optimizer, state_of
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of


def trained(make=optim.Adamax, shapes=[(64,)] * 100):
    params = make_params(*shapes)
    manager = OptimizerManager(make(params), backend="torch")
    train([(manager, params)], 2)
    return manager, params


def addresses(manager, params):
    return [manager.state[param]["exp_avg"].data_ptr() for param in params]


@every_optimizer
def test_gathered_state_trains_on_bit_for_bit(make):
    params = [
        *make_params((3,), (5, 7), (), (2, 3, 4, 5), (400, 400), (9,)),
        *make_params((3,), (2, 2), dtype=torch.float64),
        *make_params((3,), (5,), dtype=torch.bfloat16),
    ]
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    twins = twins_of(params)
    manager, stock = OptimizerManager(make(params), backend="torch"), make(twins)
    for _ in range(2):
        train([(manager, params), (stock, twins)], 2)
        manager.remove(params.pop(0))
        del twins[0]
        assert manager.compact().moved_bytes > 0
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins, exact=True)


def test_small_tensors_come_together_and_holes_close():
    manager, params = trained()
    assert manager.compact().moved_bytes == 100 * 512
    found = addresses(manager, params)
    assert max(found) - min(found) < 100 * 512
    assert manager.compact().moved_bytes == 0
    manager.remove(params[::2])
    assert manager.stats().reserved_bytes == 100 * 512
    assert manager.compact().freed_bytes == manager.stats().reserved_bytes == 50 * 512
    manager.remove(params[1::2])
    assert manager.stats().reserved_bytes == 0


def test_only_an_explicit_compact_moves_ordinary_state():
    manager, params = trained()
    before = addresses(manager, params[::10])
    manager.remove([p for i, p in enumerate(params) if i % 10])
    train([(manager, params[::10])], 1)
    assert addresses(manager, params[::10]) == before


def test_portions_keep_to_max_bytes_and_finish_the_job():
    manager, params = trained()
    manager.compact()
    manager.remove(params[::2])
    moved = [manager.compact(max_bytes=4000).moved_bytes for _ in range(10)]
    assert (0 < max(moved) <= 4000, moved[-1]) == (True, 0)
    assert manager.stats().reserved_bytes == manager.stats().live_bytes


@pytest.mark.parametrize("registered", [False, True])
def test_a_third_party_class_is_gathered_only_if_registered(registered):
    class Own(optim.Adamax):
        pass

    if registered:
        register_optimizer(Own, elementwise=False)
    manager, _ = trained(Own)
    assert (manager.compact().moved_bytes > 0) == registered


def test_a_failed_allocation_loses_nothing(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    manager, params = trained()
    before = state_of(manager, params)
    monkeypatch.setattr(gathering, "new_chunk", fail)
    with pytest.raises(torch.OutOfMemoryError):
        manager.compact()
    assert_same(state_of(manager, params), before, exact=True)


def test_sparse_state_is_left_alone():
    table = torch.nn.Embedding(5, 3, sparse=True)
    manager = OptimizerManager(optim.SGD(table.parameters(), momentum=0.9))
    table(torch.tensor([1])).sum().backward()
    manager.step()
    assert manager.compact().moved_bytes == 0
    assert manager.state[table.weight]["momentum_buffer"].to_dense().sum() == 3


def test_state_on_a_device_whose_storage_cannot_be_sliced_stays_where_it_is(monkeypatch):
    monkeypatch.setattr(gathering, "ADDRESSABLE", ("cuda",))
    params = make_params(4, 5)
    manager = OptimizerManager(torch.optim.Adam(params), backend="torch")
    train([(manager, params)], 1)
    assert manager.compact().moved_bytes == 0
    monkeypatch.undo()
    assert manager.compact().moved_bytes == 2 * 4 * 9
