"""snapshot and restore."""

import copy

import pytest
import torch
from torch import optim

from optimgr import OptimizerManager
from tests.operations.support import (
    Solos,
    batch,
    every_optimizer,
    fit,
    ids,
    managed_net,
    packed_and_not,
    refused,
    state_of,
)
from tests.oracle import assert_same, make_params


@every_optimizer
@pytest.mark.parametrize("steps", [0, 2])
def test_every_restore_retrains_bit_for_bit(make, steps):
    model, manager = managed_net(make, steps=steps)

    def everything():
        return [state_of(manager, model.parameters()), copy.deepcopy(model.state_dict())]

    snapshot, start = manager.snapshot(), everything()
    fit(model, manager, 3)
    end, addresses = everything(), [p.data_ptr() for p in model.parameters()]
    for _ in range(2):
        manager.restore(snapshot)
        assert_same(everything(), start, exact=True)
        fit(model, manager, 3)
        assert_same(everything(), end, exact=True)
    assert [p.data_ptr() for p in model.parameters()] == addresses


@packed_and_not
def test_a_restored_parameter_trains_as_stock_and_the_rest_go_on(make):
    a, b = params = make_params((3,), (200_000,))
    manager, solos = OptimizerManager(make(params)), Solos(make, params)
    for param in (a, b):
        solos.train(manager)
        snapshot = manager.snapshot(param, device="cpu")
        saved = copy.deepcopy((solos.twins[param], solos.optimizers[param]))
        solos.train(manager, seed=5)
        manager.compact()
        manager.restore(snapshot)
        solos.twins[param], solos.optimizers[param] = saved
        solos.train(manager, seed=9)


def test_restore_clears_only_its_own_gradients_and_leaves_groups_and_freezing():
    model, manager = managed_net()
    snapshot, saved = manager.snapshot("head"), state_of(manager, model.head.parameters())
    fit(model, manager)
    manager.move("head", group="late", lr=0.5)
    manager.freeze("head.bias")
    model(batch()).sum().backward()
    body = copy.deepcopy(model.body.state_dict())
    manager.restore(snapshot)
    assert_same(state_of(manager, model.head.parameters()), saved, exact=True)
    assert_same(model.body.state_dict(), body, exact=True)
    assert model.head.weight.grad is None
    assert model.body[0].weight.grad is not None
    assert manager.is_frozen(model.head.bias)
    assert ids(manager.group("late").params) == ids(model.head.parameters())


def test_without_state_only_values_come_back():
    model, manager = managed_net()
    snapshot, values = manager.snapshot(include_state=False), copy.deepcopy(model.state_dict())
    fit(model, manager)
    manager.restore(snapshot)
    assert_same(model.state_dict(), values, exact=True)
    assert manager.state[model.head.bias]["step"] == 3


@packed_and_not
def test_a_snapshot_follows_a_change_of_dtype(make):
    model, manager = managed_net(make)
    snapshot, saved = manager.snapshot(), manager.state[model.head.bias]["exp_avg"].double()
    model.double()
    manager.restore(snapshot)
    assert_same(manager.state[model.head.bias]["exp_avg"], saved, exact=True)
    model(batch().double()).sum().backward()
    manager.step()


def test_a_slot_that_changed_hands_is_not_overwritten():
    a, b, c = make_params((3,), (3,), (3,))
    manager, solos = OptimizerManager(optim.AdamW([a, b])), Solos(optim.AdamW, [c])
    snapshot = manager.snapshot()
    manager.remove(a)
    manager.add(c)
    solos.train(manager)
    manager.restore(snapshot)
    solos.check(manager)


def test_a_snapshot_that_no_longer_fits_is_refused_whole():
    model, manager = managed_net()
    snapshot = manager.snapshot()
    fit(model, manager)
    mean, model.body[2].running_mean = model.body[2].running_mean, torch.zeros(7)
    with refused(manager, RuntimeError, "running_mean", model):
        manager.restore(snapshot)
    model.body[2].running_mean, model.head.bias.data = mean, torch.zeros(1)
    manager.sync()
    with refused(manager, RuntimeError, r"head\.bias", model):
        manager.restore(snapshot)
