"""freeze, freeze_except, thaw and reset_state on whole tensors."""

import copy

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.operations.support import (
    Net,
    Solos,
    batch,
    every_optimizer,
    fit,
    ids,
    managed_net,
    members,
    packed_and_not,
    state_of,
    tracked_and_not,
)
from tests.oracle import assert_same, give_gradients, make_params


@every_optimizer
@pytest.mark.parametrize("state", ["keep", "drop", "offload"])
def test_frozen_is_untouched_and_thaws_into_the_state_that_was_left(make, state):
    a, b = make_params((3, 4), (3, 4))
    manager, solos = OptimizerManager(make([a, b])), Solos(make, [a, b])
    solos.train(manager)
    before = state_of(manager, [a])
    manager.freeze(a, state=state)
    assert (manager.is_frozen(a), manager.is_frozen(b), a.requires_grad) == (True, False, False)
    solos.forget([a] if state == "drop" else [])
    solos.train(manager, seed=5)
    expected = [(before[0][0], {})] if state == "drop" else before
    assert_same(state_of(manager, [a]), expected, exact=True)
    manager.thaw(a)
    assert (manager.is_frozen(a), a.requires_grad) == (False, True)
    solos.start([a] if state == "drop" else [])
    solos.train(manager, seed=9)


@every_optimizer
@pytest.mark.parametrize("everything", [False, True])
def test_reset_state_is_as_newly_built(make, everything):
    params = make_params((3, 4), (3, 4))
    manager, solos = OptimizerManager(make(params)), Solos(make, params)
    solos.train(manager)
    manager.reset_state() if everything else manager.reset_state(params[0])
    solos.start(params if everything else params[:1])
    solos.check(manager)
    solos.train(manager, seed=5)


@packed_and_not
@tracked_and_not
@pytest.mark.parametrize("target", ["head", "*"])
def test_freezing_between_backward_and_step_drops_the_gradient(make, track, target):
    model, manager = managed_net(make, track_grads=track)
    params = list((model.head if target == "head" else model).parameters())
    before = state_of(manager, params)
    model(batch()).sum().backward()
    manager.freeze(target)
    assert all(p.grad is None for p in params)
    manager.step()
    manager.zero_grad()
    assert_same(state_of(manager, params), before, exact=True)


@packed_and_not
@tracked_and_not
@pytest.mark.parametrize("arrival", ["backward", "by hand"])
def test_a_gradient_that_arrives_after_freezing_moves_nothing(make, track, arrival):
    model, manager = managed_net(make, track_grads=track)
    loss = model(batch()).sum()
    manager.freeze("head")
    before = state_of(manager, model.head.parameters())
    loss.backward()
    if arrival == "by hand":
        model.head.weight.grad = torch.ones(2, 6)
    manager.step()
    assert_same(state_of(manager, model.head.parameters()), before, exact=True)


@packed_and_not
@tracked_and_not
def test_flipping_requires_grad_by_hand_acts_as_in_torch(make, track):
    a, b, c = params = make_params((3,), (3,), (3,))
    a.requires_grad_(False)
    manager, solos = OptimizerManager(make(params), track_grads=track), Solos(make, params)
    manager.freeze(b)
    solos.train(manager)
    for param in params:
        param.requires_grad_(not param.requires_grad)
    assert not any(map(manager.is_frozen, params))
    solos.train(manager)
    manager.thaw()
    assert c.requires_grad
    solos.train(manager)


@tracked_and_not
def test_a_gradient_left_by_a_hand_made_freeze_is_applied_as_in_torch(track):
    params = make_params((3,))
    manager, solos = OptimizerManager(optim.AdamW(params), track_grads=track), Solos(optim.AdamW)
    solos.start(params)
    give_gradients(params, solos.twins.values(), seed=0)
    params[0].requires_grad_(False)
    manager.step()
    solos.optimizers[params[0]].step()
    solos.check(manager)


@tracked_and_not
def test_thaw_adds_what_the_optimizer_never_had(track):
    model = Net()
    model.body.requires_grad_(False)
    manager = OptimizerManager(optim.AdamW(model.head.parameters()), model, track_grads=track)
    manager.thaw()
    assert not model.body[0].weight.requires_grad
    manager.thaw("body.0", group="late", lr=0.1)
    assert ids(manager.group("late").params) == ids(model.body[0].parameters())
    solos = Solos(optim.AdamW, model.head.parameters())
    solos.start(model.body[0].parameters(), lr=0.1)
    solos.train(manager)


def test_thaw_with_options_also_moves():
    model, manager = managed_net()
    manager.freeze("body")
    before = state_of(manager, model.parameters())
    manager.thaw("body.0", group="late", lr=1e-4)
    assert ids(manager.group("late").params) == ids(model.body[0].parameters())
    assert manager.group("late").options["lr"] == 1e-4
    assert manager.is_frozen(model.body[2].weight)
    assert_same(state_of(manager, model.parameters()), before, exact=True)


def test_thawing_managed_and_new_parameters_together_fills_one_named_group():
    model = Net()
    manager = OptimizerManager(optim.AdamW([model.head.weight]), model)
    manager.thaw("head", group="late", lr=0.1)
    assert sorted(ids(manager.group("late").params)) == sorted(ids(model.head.parameters()))
    assert len(manager.groups) == 2


def test_freeze_except_touches_only_what_is_managed_or_named():
    model = Net()
    model.head.requires_grad_(False)
    manager = OptimizerManager(optim.AdamW(model.body[2].parameters()), model)
    manager.freeze_except("head")
    assert [p.requires_grad for p in model.parameters()] == [True, True, False, False, True, True]
    assert model.head.bias in manager
    assert model.body[0].bias not in manager


def test_freezing_keeps_groups_and_their_order():
    _, manager = managed_net()
    before = members(manager)
    manager.freeze("body", state="drop")
    manager.thaw()
    assert members(manager) == before


def is_held(model):
    """Whether the normalisation layer acts as in eval mode after `model.train()`."""
    norm = model.train().body[2]
    count, reference = int(norm.num_batches_tracked), nn.BatchNorm1d(6).eval()
    reference.load_state_dict(norm.state_dict())
    x = torch.randn(8, 6)
    as_in_eval = torch.equal(norm(x), reference(x))
    assert as_in_eval == (norm.num_batches_tracked == count)
    return as_in_eval


FREEZES = {
    "module": (lambda m, net: m.freeze(net.body), True),
    "layer": (lambda m, net: m.freeze(net.body[2]), True),
    "path": (lambda m, net: m.freeze("body"), True),
    "glob": (lambda m, net: m.freeze("body.*"), True),
    "names": (lambda m, net: m.freeze(["body.2.weight", "body.2.bias"]), True),
    "group": (lambda m, net: m.freeze("group:group0"), True),
    "except": (lambda m, net: m.freeze_except("head"), True),
    "except tensor": (lambda m, net: m.freeze_except(net.head.bias), True),
    "one name": (lambda m, net: m.freeze("body.2.weight"), False),
    "tensors": (lambda m, net: m.freeze(net.body.parameters()), False),
    "elsewhere": (lambda m, net: m.freeze("head"), False),
    "declined": (lambda m, net: m.freeze("body", hold_stats=False), False),
    "except declined": (lambda m, net: m.freeze_except("head", hold_stats=False), False),
    "spared": (lambda m, net: m.freeze_except("body"), False),
}


@pytest.mark.parametrize(("freeze", "held"), FREEZES.values(), ids=FREEZES)
def test_which_freezes_hold_statistics(freeze, held):
    model, manager = managed_net()
    freeze(manager, model)
    assert is_held(model) == held


RELEASES = {
    "thaw all": lambda m: m.thaw(),
    "thaw module": lambda m: m.thaw("body"),
    "thaw one parameter": lambda m: m.thaw("body.2.bias"),
    "freeze_except": lambda m: m.freeze_except("body.2"),
    "remove layer": lambda m: m.remove("body.2"),
    "remove one parameter": lambda m: m.remove("body.2.weight"),
    "remove_group": lambda m: m.remove_group(0),
    "unwrap": lambda m: m.unwrap(),
}


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
@pytest.mark.parametrize("training", [True, False])
def test_a_released_layer_takes_the_mode_of_its_model(release, training):
    model, manager = managed_net()
    manager.freeze("body")
    manager.freeze("body")
    manager.thaw("body.0")
    assert is_held(model)
    model.train(training)
    release(manager)
    assert model.body[2].training == training
    assert not is_held(model)


@pytest.mark.parametrize("freeze", ["freeze", "freeze_except"])
def test_a_layer_without_parameters_is_held_with_the_module_around_it(freeze):
    model = Net()
    model.body[2] = nn.BatchNorm1d(6, affine=False)
    manager = OptimizerManager(optim.AdamW(model.parameters()), model)
    manager.freeze("body") if freeze == "freeze" else manager.freeze_except("head")
    fit(model.train(), manager)
    assert model.body[2].num_batches_tracked == 0
    manager.thaw()
    fit(model, manager)
    assert model.body[2].num_batches_tracked == 1


def test_a_copy_of_the_model_alone_is_not_tied_to_the_original():
    model, manager = managed_net()
    manager.freeze("body")
    twin = copy.deepcopy(model)
    assert not is_held(twin)
    assert not model.body[2].training
