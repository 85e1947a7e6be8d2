"""add, add_param_group, remove, remove_group and move."""

import weakref

import pytest
import torch
from torch import nn, optim

from optimgr import Group, OptimizerManager
from tests.operations.support import (
    OPTIMIZERS,
    Net,
    Solos,
    assert_dead,
    every_optimizer,
    fingerprint,
    fit,
    ids,
    managed_net,
    members,
    packed_and_not,
    refused,
    state_of,
    tracked_and_not,
)
from tests.oracle import assert_same, give_gradients, make_params, train


@every_optimizer
@tracked_and_not
def test_newcomers_start_fresh_and_the_rest_go_on(make, track):
    a, b, c, d = make_params((3, 4), (5,), (3, 4), (2, 2))
    manager, solos = OptimizerManager(make([a, b]), track_grads=track), Solos(make, [a, b])
    solos.train(manager)
    manager.remove(a)
    manager.add(c)
    manager.add(d, lr=0.05)
    solos.forget([a])
    solos.start([c])
    solos.start([d], lr=0.05)
    solos.train(manager, seed=10)
    manager.add(a)
    solos.start([a])
    solos.train(manager, seed=20)


def test_fused_sgd_steps_fresh_and_old_tensors_together():
    def make(params):
        return optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.5, fused=True)

    a, b = make_params((4,), (4,))
    manager, solos = OptimizerManager(make([a]), backend="torch"), Solos(make, [a])
    solos.train(manager)
    manager.add(b)
    solos.start([b])
    solos.train(manager)


def test_groups_do_not_multiply():
    a, b, c, d, e = make_params(*[(2,)] * 5)
    manager = OptimizerManager(optim.AdamW([a], lr=0.1))
    first, second = manager.add(b), manager.add(c, lr=0.5)
    assert isinstance(first, Group)
    second.options["lr"] = 0.25
    assert manager.add(d, lr=0.5).name == second.name
    assert manager.add(e, lr=0.1).name == first.name
    assert members(manager) == [ids([a, b, e]), ids([c, d])]


def test_options_not_given_are_the_first_groups_starting_ones():
    a, b = make_params((2,), (2,))
    manager = OptimizerManager(optim.AdamW([{"params": [a], "weight_decay": 0.3, "lr": 0.2}]))
    manager.group(0).options.update(weight_decay=0.9, lr=0.7)
    options = manager.add(b, group="new", eps=0.1).options
    assert (options["weight_decay"], options["lr"], options["eps"]) == (0.3, 0.2, 0.1)


def test_a_named_group_is_created_once_and_then_joined():
    a, b, c, d = make_params(*[(2,)] * 4)
    manager = OptimizerManager(optim.AdamW([a]))
    late = manager.add(b, group="late", lr=0.5)
    manager.add(c, group="late")
    manager.add(d, group=late, lr=0.5)
    assert (late.name, manager.param_groups[1]["name"]) == ("late", "late")
    assert ids(late.params) == ids([b, c, d])


def test_adding_again_does_nothing_unless_it_asks_for_a_move():
    model, manager = managed_net()
    before = fingerprint(manager)
    manager.add(model)
    manager.add([model.head, model.head.weight], lr=0.01, group=0)
    assert_same(fingerprint(manager), before, exact=True)
    for asked in ({"lr": 0.5}, {"group": "other"}):
        with refused(manager, ValueError, "move"):
            manager.add([*make_params((2,)), model.head.bias], **asked)


def test_a_tensor_named_twice_is_added_once():
    a, b = make_params((2,), (2,))
    manager = OptimizerManager(optim.AdamW([a]))
    manager.add([b, b])
    assert members(manager) == [ids([a, b])]


@pytest.mark.parametrize("through", ["manager", "optimizer"])
@every_optimizer
def test_add_param_group_always_makes_a_group(make, through):
    a, b = make_params((2, 3), (2, 3))
    optimizer = make([a])
    manager, solos = OptimizerManager(optimizer), Solos(make, [a, b])
    solos.forget([b])
    solos.train(manager)
    solos.start([b])
    (manager if through == "manager" else optimizer).add_param_group({"params": b, "tag": 7})
    assert members(manager) == [ids([a]), ids([b])]
    assert manager.group(1).options["tag"] == 7
    solos.train(manager)


def test_param_names_stay_aligned():
    model = Net()
    manager = OptimizerManager(optim.AdamW(model.body.named_parameters()))
    manager.add(model.head.named_parameters(prefix="head"))
    manager.add(make_params((2,)), lr=0.5)
    manager.remove("0.bias")
    manager.move("2.weight", group="norm")
    names = [group["param_names"] for group in manager.param_groups]
    assert names[0] == ["0.weight", "2.bias", "head.weight", "head.bias"]
    assert (len(names[1]), names[2]) == (1, ["2.weight"])


@pytest.mark.parametrize("count", [10, 3000])
def test_removal_keeps_the_order_of_the_rest(count):
    params = make_params(*[(1,)] * count)
    manager = OptimizerManager(optim.SGD(params, lr=0.1))
    for stride in (2, 3, 50, 4):
        manager.remove(params[1::stride])
        del params[1::stride]
        params += make_params((1,), (1,))
        manager.add(params[-2:])
        assert members(manager) == [ids(params)]


@packed_and_not
@tracked_and_not
@pytest.mark.parametrize("verb", ["remove", "remove_group", "replace"])
def test_nothing_keeps_a_removed_parameter_or_its_state_alive(make, track, verb):
    params = make_params((3,), (200_000,), (3,))
    optimizer = make([{"params": params[:2]}, {"params": params[2:]}])
    manager = OptimizerManager(optimizer, track_grads=track)
    train([(manager, params)], 2)
    give_gradients(params, seed=0)
    gone = [params.pop(0), params.pop(0)]
    watched = [weakref.ref(t) for p in gone for t in (p, p.grad, manager.state[p]["exp_avg"])]
    if verb == "replace":
        manager.replace(gone, make_params((1,), (1,)))
    else:
        getattr(manager, verb)(gone if verb == "remove" else 0)
    assert all(p.grad is None and p.requires_grad and p not in manager for p in gone)
    del gone
    assert_dead(watched)
    assert manager.stats().live_bytes <= 64
    assert manager.stats().reserved_bytes < 100_000


@tracked_and_not
def test_a_removed_parameter_that_is_still_used_is_left_alone(track):
    model, manager = managed_net(track_grads=track)
    manager.remove(model.head)
    before = state_of(manager, model.head.parameters())
    fit(model, manager, 2)
    assert_same(state_of(manager, model.head.parameters()), before, exact=True)
    assert model.head.weight.grad is not None
    assert model.head.weight not in manager.state


def test_an_emptied_group_stays():
    model, manager = managed_net()
    manager.remove(model)
    assert members(manager) == [[]]
    fit(model, manager)
    assert manager.stats().tensors == len(manager.state) == 0


@pytest.mark.parametrize("how", ["name", "position", "negative", "handle"])
def test_remove_group_takes_its_members_and_renames_no_other(how):
    a, b, c = params = make_params((2,), (2,), (2,))
    optimizer = optim.AdamW([{"params": [p]} for p in params])
    manager = OptimizerManager(optimizer)
    train([(manager, params)], 1)
    ways = {"name": "group1", "position": 1, "negative": -2, "handle": manager.group(1)}
    manager.remove_group(ways[how])
    assert members(manager) == [ids([a]), ids([c])]
    assert b not in manager
    assert [group.name for group in manager.groups] == ["group0", "group2"]
    assert not any("name" in group for group in manager.param_groups)
    assert len(optimizer.state_dict()["state"]) == 2


@packed_and_not
def test_the_last_group_may_go_and_is_the_template_for_the_next(make):
    a, b = make_params((2,), (2,))
    manager = OptimizerManager(make([{"params": [a], "lr": 0.3}]))
    manager.remove_group(0)
    assert manager.param_groups == []
    manager.step()
    manager.zero_grad()
    manager.summary()
    manager.add(b)
    solos = Solos(make)
    solos.start([b], lr=0.3)
    solos.train(manager)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "RMSprop", "NAdam"])
def test_move_changes_options_for_the_target_alone_and_keeps_state(name):
    params, make = make_params((3,), (3,), (3,)), OPTIMIZERS[name]
    manager, solos = OptimizerManager(make(params)), Solos(make, params)
    solos.train(manager)
    manager.move(params[1], lr=0.1, weight_decay=0.2)
    solos.options(params[1]).update(lr=0.1, weight_decay=0.2)
    solos.train(manager)
    manager.move(params[1], group=0)
    solos.options(params[1]).update(
        {**solos.options(params[0]), "params": [solos.twins[params[1]]]}
    )
    solos.train(manager)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("make", "option", "key"),
    [
        (optim.AdamW, {"amsgrad": True}, "max_exp_avg_sq"),
        (optim.RMSprop, {"momentum": 0.5}, "momentum_buffer"),
        (optim.RMSprop, {"centered": True}, "grad_avg"),
    ],
)
def test_move_makes_the_state_that_a_new_option_needs(make, option, key, backend):
    params = make_params((3,), (3,))
    manager, solos = OptimizerManager(make(params), backend=backend), Solos(make, params)
    solos.train(manager)
    manager.move(params[0], **option)
    solos.options(params[0]).update(option)
    solos.state(params[0])[key] = torch.zeros(3)
    solos.train(manager)
    manager.move(params[0], group=0)
    solos.options(params[0]).update(dict.fromkeys(option, False))
    solos.train(manager)


def test_a_move_across_unlike_groups_makes_a_group_for_each():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    groups = [
        {"params": [layer.weight for layer in model], "weight_decay": 0.1},
        {"params": [layer.bias for layer in model], "weight_decay": 0.0},
    ]
    manager = OptimizerManager(optim.AdamW(groups), model)
    manager.move("1", group="late", lr=0.5)
    for name, param, decay in [("late", model[1].weight, 0.1), ("late.1", model[1].bias, 0.0)]:
        group = manager.group(name)
        assert ids(group.params) == [id(param)]
        assert (group.options["lr"], group.options["weight_decay"]) == (0.5, decay)
    manager.move("0", group="late")
    assert len(manager.group("late").params) == 3


def test_moving_to_and_fro_does_not_multiply_groups():
    _, manager = managed_net()
    for _ in range(5):
        manager.move("head", lr=0.5)
        manager.move("head", lr=0.01)
    assert len(manager.groups) == 2


def test_equal_values_are_not_the_same_parameter():
    params = [nn.Parameter(torch.ones(3)) for _ in range(4)]
    manager = OptimizerManager(optim.AdamW(params[:3]))
    assert params[3] not in manager
    manager.remove(params[1])
    manager.freeze(params[2])
    manager.add(params[3])
    assert members(manager) == [ids([params[0], *params[2:]])]
    assert [p.requires_grad for p in params] == [True, True, False, True]


def test_an_option_that_is_given_is_not_traded_for_one_edited_by_hand():
    manager = OptimizerManager(optim.AdamW(make_params((1,)), weight_decay=0.1))
    manager.group(0).options["weight_decay"] = 0.0
    assert manager.add(make_params((1,)), weight_decay=0.1).options["weight_decay"] == 0.1
