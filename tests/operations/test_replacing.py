"""replace, and sync after the same done by hand."""

import copy
import weakref

import attrs
import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.operations.support import (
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
    tracked_and_not,
)
from tests.oracle import assert_same, make_params


def swap_head(model, manager, new, verb, **options):
    old, model.head = model.head, new
    return manager.replace(old, new, **options) if verb == "replace" else manager.sync(**options)


both_verbs = pytest.mark.parametrize("verb", ["replace", "sync"])


@every_optimizer
@both_verbs
@pytest.mark.parametrize("keep_state", [False, True])
def test_a_successor_starts_fresh_unless_state_is_kept(make, verb, keep_state):
    model = Net()
    manager = OptimizerManager(make(model.parameters()), model, track_grads=True)
    solos, old = Solos(make, model.parameters()), model.head
    solos.train(manager)
    swap_head(model, manager, nn.Linear(6, 2), verb, keep_state=keep_state)
    solos.start(model.head.parameters())
    for before, after in zip(old.parameters(), model.head.parameters(), strict=True):
        if keep_state:
            solos.optimizers[after].state[solos.twins[after]] = solos.state(before)
        assert before not in manager
        assert before not in manager.state
    solos.forget(old.parameters())
    solos.train(manager, seed=5)


@both_verbs
def test_a_successor_takes_group_place_and_frozen_status_by_name(verb):
    model, manager = managed_net()
    manager.move("head.weight", group="special", lr=0.5)
    manager.freeze("head.bias")
    new = nn.ParameterDict([("bias", torch.ones(3)), ("weight", torch.ones(3, 6))])
    swap_head(model, manager, new, verb)
    assert members(manager) == [ids([*model.body.parameters(), new.bias]), [id(new.weight)]]
    assert (manager.is_frozen(new.bias), new.bias.requires_grad) == (True, False)
    assert (manager.is_frozen(new.weight), new.weight.requires_grad) == (False, True)


@both_verbs
@tracked_and_not
def test_leftovers_are_added_or_removed_and_the_old_module_dies(verb, track):
    model, manager = managed_net(track_grads=track)
    for bias in (False, True):
        watched = [weakref.ref(item) for item in (model.head, *model.head.parameters())]
        swap_head(model, manager, nn.Linear(6, 3, bias=bias), verb)
        assert members(manager) == [ids(model.parameters())]
        fit(model, manager)
        assert all(manager.state[p]["step"] == 1 for p in model.head.parameters())
        assert_dead(watched)


@both_verbs
def test_the_successor_of_a_held_layer_is_held_and_the_old_one_dies(verb):
    model, manager = managed_net()
    manager.freeze("body")
    old, model.body[2] = model.body[2], nn.BatchNorm1d(6)
    manager.replace(old, model.body[2]) if verb == "replace" else manager.sync()
    assert not model.train().body[2].training
    watched = [weakref.ref(old)]
    del old
    assert_dead(watched)


def test_replace_never_edits_the_model():
    model, manager = managed_net()
    old, new = model.head, nn.Linear(6, 2)
    manager.replace("head", new)
    assert model.head is old
    model.head = new
    assert attrs.astuple(manager.sync()) == ((), (), ())
    assert members(manager) == [ids(model.parameters())]


def test_a_parameter_shared_by_old_and_new_keeps_its_state():
    model, manager = managed_net()
    new = nn.Linear(6, 2)
    new.weight = model.head.weight
    before = copy.deepcopy(manager.state[new.weight])
    swap_head(model, manager, new, "replace")
    assert members(manager) == [ids(model.parameters())]
    assert_same(manager.state[new.weight], before, exact=True)


@packed_and_not
def test_kept_state_takes_the_successors_dtype(make):
    model, manager = managed_net(make)
    before = manager.state[model.head.weight]["exp_avg"].double()
    swap_head(model, manager, nn.Linear(6, 2).double(), "replace", keep_state=True)
    assert_same(manager.state[model.head.weight]["exp_avg"], before, exact=True)


def test_replace_refuses_whole():
    model, manager = managed_net()
    with refused(manager, ValueError, r"head\.bias.*survivors"):
        manager.replace("head", make_params((2, 6), (3,)), keep_state=True)
    with refused(manager, ValueError, "already managed"):
        manager.replace(model.head, model.body[0])


def test_sync_reports_what_changed_and_then_nothing():
    model, manager = managed_net()
    model.extra = nn.Linear(2, 2, bias=False)
    model.head = nn.Linear(6, 2, bias=False)
    result = manager.sync()
    assert (result.added, result.removed) == (("extra.weight",), ("head.bias",))
    assert result.replaced == ("head.weight",)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        result.added = ()
    before = fingerprint(manager)
    assert attrs.astuple(manager.sync()) == ((), (), ())
    assert_same(fingerprint(manager), before, exact=True)


@packed_and_not
def test_sync_matches_by_identity_before_name(make):
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    manager = OptimizerManager(make(model.parameters()), model)
    solos = Solos(make, model.parameters())
    solos.train(manager)
    solos.forget(model.pop(0).parameters())
    result = manager.sync()
    assert (result.added, result.removed, result.replaced) == ((), ("0.weight", "0.bias"), ())
    solos.train(manager)


def test_sync_respects_what_was_left_out_removed_or_is_outside_the_model():
    model, (outside,) = Net(), make_params((2,))
    manager = OptimizerManager(optim.AdamW([*model.body.parameters(), outside]), model)
    manager.remove("body.0")
    before = members(manager)
    assert attrs.astuple(manager.sync()) == ((), (), ())
    assert members(manager) == before


def test_sync_with_keep_state_starts_another_shape_fresh():
    model, manager = managed_net()
    swap_head(model, manager, nn.Linear(5, 2), "sync", keep_state=True)
    assert not manager.state.get(model.head.weight)
    assert manager.state[model.head.bias]["step"] == 2


@packed_and_not
@tracked_and_not
@pytest.mark.parametrize("shape", [(4, 3), (12,), (5, 4)])
def test_a_shape_change_is_refused_until_sync_starts_it_fresh(make, track, shape):
    a, b = params = make_params((3,), (3, 4))
    manager, solos = OptimizerManager(make(params), track_grads=track), Solos(make, params)
    solos.train(manager)
    b.data = torch.ones(shape)
    (a.sum() + b.sum()).backward()
    with refused(manager, RuntimeError, r"sync\(\)"):
        manager.step()
    manager.zero_grad()
    assert len(manager.sync().replaced) == 1
    solos.start([b])
    solos.train(manager)


EDITS = {
    "append": lambda groups, new: groups[0]["params"].append(new),
    "swap": lambda groups, new: groups[0]["params"].__setitem__(0, new),
    "delete": lambda groups, new: groups[0]["params"].pop(0),
    "reverse": lambda groups, new: groups[0]["params"].reverse(),
    "new list": lambda groups, new: groups[0].update(params=[new, groups[0]["params"][1]]),
    "hand over": lambda groups, new: groups[1]["params"].append(groups[0]["params"].pop()),
    "drop group": lambda groups, new: groups.pop(0),
    "append group": lambda groups, new: groups.append({**groups[0], "params": [new]}),
    "reverse groups": lambda groups, new: groups.reverse(),
}


@packed_and_not
@tracked_and_not
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_sync_follows_surgery_on_param_groups(make, track, edit):
    *params, new = make_params((3,), (4,), (5,), (6,))
    optimizer = make([{"params": params[:2]}, {"params": params[2:]}])
    manager, solos = OptimizerManager(optimizer, track_grads=track), Solos(make, params)
    solos.train(manager)
    edit(optimizer.param_groups, new)
    listed, expected = {p for g in optimizer.param_groups for p in g["params"]}, members(optimizer)
    result = manager.sync()
    solos.forget(set(params) - listed)
    solos.start(listed - set(params))
    assert (len(result.added), len(result.removed)) == (new in listed, len(set(params) - listed))
    assert members(manager) == expected
    solos.train(manager)
    assert len(optimizer.state_dict()["state"]) == len(listed)


@pytest.mark.parametrize("swapped_first", [False, True])
def test_a_weight_that_the_model_still_uses_elsewhere_stays_managed(swapped_first):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    old, new = model[1], nn.Linear(3, 2)
    old.weight = model[0].weight
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    model[1] = new if swapped_first else old
    manager.replace(old, new)
    assert [each in manager for each in ("0.weight", new, old.bias, "nothing")] == [1, 1, 0, 0]


def test_an_adapter_around_a_frozen_layer_trains():
    layer, adapter = nn.Linear(3, 3), nn.Linear(3, 3)
    manager = OptimizerManager(optim.Adam(layer.parameters()))
    manager.freeze(layer)
    manager.replace(layer, nn.Sequential(layer, adapter))
    assert (manager.is_frozen(layer), manager.is_frozen(adapter)) == (True, False)
