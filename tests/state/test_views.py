"""Packed state still looks and acts like torch's `defaultdict(dict)` of tensors."""

import copy
import gc
import io
import pickle
from collections import defaultdict

import pytest
import torch
from torch import optim

from optimgr import OptimizerManager
from tests.operations.support import OwnCode, ids, refused
from tests.oracle import (
    assert_same,
    assert_trained_alike,
    give_gradients,
    make_params,
    train,
    twins_of,
)


class Pair:
    """A manager and a stock optimizer that have trained alike. The last parameter never has."""

    def __init__(self, make=optim.AdamW, shape=(3, 4), count=4):
        self.params = make_params(*[shape] * count)
        self.twins = twins_of(self.params)
        self.optimizer, self.stock = make(self.params), make(self.twins)
        self.manager = OptimizerManager(self.optimizer)
        train([(self.manager, self.params[:-1]), (self.stock, self.twins[:-1])], 3)

    def train(self, steps=2, check=True):
        train([(self.manager, self.params), (self.stock, self.twins)], steps, seed=10)
        if check:
            assert_trained_alike(self.manager, self.params, self.stock, self.twins)


def test_reading_looks_stock_and_inserts_nothing():
    pair = Pair()
    state, (*trained, idle) = pair.optimizer.state, pair.params
    assert (len(state), ids(state), ids(state.keys())) == (3, ids(trained), ids(trained))
    assert (idle in state, state.get(idle), state.pop(idle, 7), len(state)) == (False, None, 7, 3)
    assert_same(list(state.values()), list(pair.stock.state.values()))
    assert [list(entry) for entry in state.values()] == [["step", "exp_avg", "exp_avg_sq"]] * 3
    assert state[trained[0]] is state[trained[0]]
    with pytest.raises(KeyError):
        del state[idle]
    assert (state[idle], idle in state) == ({}, True)
    pair.train()


def swap(state, p, q):
    state[p], state[q] = state[q], state[p]


def swap_planes(state, p, q):
    state[p]["exp_avg"].abs_()
    state[p].update(exp_avg=state[p]["exp_avg_sq"], exp_avg_sq=state[p]["exp_avg"])


def reassign_all(state, p, q):
    for param, entry in state.items():
        state[param] = {key: value.clone() for key, value in entry.items()}


EDITS = {
    "in place": lambda state, p, q: state[p]["exp_avg"].mul_(-3),
    "a row": lambda state, p, q: state[p]["exp_avg_sq"][0].fill_(2),
    "numpy": lambda state, p, q: state[p]["exp_avg"].numpy().fill(1),
    "data": lambda state, p, q: setattr(state[p]["exp_avg"], "data", torch.ones(p.shape)),
    "step in place": lambda state, p, q: state[p]["step"].fill_(100),
    "assign step": lambda state, p, q: state[p].update(step=torch.tensor(50.0)),
    "assign": lambda state, p, q: state[p].update(exp_avg=torch.ones(p.shape)),
    "assign transposed": lambda state, p, q: state[p].update(exp_avg=p.t().contiguous().t().data),
    "own key": lambda state, p, q: state[p].update(note="mine", ema=torch.ones(2)),
    "copy an entry": lambda state, p, q: state.update({p: copy.deepcopy(state[q])}),
    "swap entries": swap,
    "swap planes": swap_planes,
    "reassign all": reassign_all,
    "empty": lambda state, p, q: state.update({p: {}}),
    "clear entry": lambda state, p, q: state[p].clear(),
    "delete": lambda state, p, q: state.__delitem__(p),
    "look, then delete": lambda state, p, q: (state[p], state.__delitem__(p)),
    "pop": lambda state, p, q: state.pop(p),
    "pop into another": lambda state, p, q: state.update({q: state.pop(p)}),
    "clear": lambda state, p, q: state.clear(),
}


@pytest.mark.parametrize("shape", [(3, 4), (300, 400)], ids=["packed", "large"])
@pytest.mark.parametrize("then", ["step", "compact"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_takes_effect_as_in_torch(edit, then, shape):
    pair = Pair(shape=shape)
    edit(pair.optimizer.state, *pair.params[:2])
    edit(pair.stock.state, *pair.twins[:2])
    if then == "compact":
        pair.manager.compact()
    pair.train(check=False)
    pair.manager.compact()
    pair.train()


@pytest.mark.parametrize("on", ["manager", "optimizer"])
def test_replacing_the_whole_mapping_takes_effect(on):
    pair = Pair()
    old, expected = pair.optimizer.state, copy.deepcopy(pair.stock.state[pair.twins[0]])
    getattr(pair, on).state, pair.stock.state = defaultdict(dict), defaultdict(dict)
    pair.train()
    assert_same(old[pair.params[0]], expected)


@pytest.mark.parametrize("edit", ["none", "delete"])
def test_sgd_starts_again_without_its_buffer(edit):
    pair = Pair(lambda params: optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.5))
    for entry in (pair.manager.state[pair.params[0]], pair.stock.state[pair.twins[0]]):
        entry.update(momentum_buffer=None) if edit == "none" else entry.pop("momentum_buffer")
    pair.train()


def test_an_assigned_tensor_stays_the_state_while_its_owner_holds_it():
    pair, mine = Pair(), torch.ones(3, 4)
    pair.manager.state[pair.params[0]]["exp_avg"] = mine
    pair.stock.state[pair.twins[0]]["exp_avg"] = torch.ones(3, 4)
    pair.manager.compact()
    pair.train()
    assert_same(mine, pair.stock.state[pair.twins[0]]["exp_avg"])


def test_state_of_another_shape_is_refused_before_anything_steps():
    pair = Pair()
    pair.manager.state[pair.params[2]]["exp_avg"] = torch.ones(2)
    give_gradients(pair.params, seed=0)
    with refused(pair.manager, RuntimeError, "exp_avg"):
        pair.manager.step()


ALIASES = {
    "entry": (lambda entry: entry, lambda held: held["exp_avg"]),
    "tensor": (lambda entry: entry["exp_avg"], lambda held: held),
    "slice": (lambda entry: entry["exp_avg"][1:], lambda held: held),
    "detached": (lambda entry: entry["exp_avg"].detach(), lambda held: held),
    "numpy": (lambda entry: entry["exp_avg"].numpy(), torch.from_numpy),
    "dlpack": (lambda entry: torch.from_dlpack(entry["exp_avg"]), lambda held: held),
    "storage": (lambda e: e["exp_avg"].untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "step": (lambda entry: entry["step"], lambda held: held),
}
every_alias = pytest.mark.parametrize(("take", "read"), ALIASES.values(), ids=ALIASES)


@every_alias
@pytest.mark.parametrize("make", [optim.AdamW, optim.NAdam, OwnCode])
def test_a_held_alias_stays_live_across_steps_and_compaction(take, read, make):
    pair = Pair(make, count=40)
    ours, theirs = take(pair.manager.state[pair.params[31]]), take(pair.stock.state[pair.twins[31]])
    for _ in range(2):
        pair.manager.remove(pair.params[::2])
        del pair.params[::2], pair.twins[::2]
        pair.manager.compact()
        pair.train(check=False)
        assert_same(read(ours), read(theirs))
        read(ours).add_(1)
        read(theirs).add_(1)
    pair.train()


@every_alias
@pytest.mark.parametrize("verb", ["remove", "reset_state", "delete", "restore", "load"])
def test_a_held_alias_of_forgotten_state_is_not_reused(take, read, verb):
    pair = Pair(count=400)
    manager, param = pair.manager, pair.params[5]
    snapshot, saved = manager.snapshot(param), copy.deepcopy(pair.optimizer.state_dict())
    manager.compact()
    held = take(manager.state[param])
    before = read(held).clone()
    {
        "remove": lambda: manager.remove(param),
        "reset_state": lambda: manager.reset_state(param),
        "delete": lambda: manager.state.__delitem__(param),
        "restore": lambda: manager.restore(snapshot),
        "load": lambda: pair.optimizer.load_state_dict(saved),
    }[verb]()
    manager.remove(pair.params[6:])
    manager.add(newcomers := make_params(*[(3, 4)] * 500))
    train([(manager, newcomers)], 1)
    manager.compact()
    assert_same(read(held), before, exact=True)
    read(held).fill_(float("nan"))
    assert all(t.isfinite().all() for entry in manager.state.values() for t in entry.values())


@pytest.mark.parametrize("when", ["before removal", "after removal"])
def test_memory_comes_back_once_the_aliases_are_gone(when):
    params = make_params(*[(256,)] * 200)
    manager = OptimizerManager(optim.AdamW(params))
    train([(manager, params)], 1)
    held = [manager.state[param]["exp_avg"][1:] for param in params]
    if when == "before removal":
        held.clear()
    manager.remove(params[1:])
    manager.compact()
    held.clear()
    manager.compact()
    assert manager.stats().reserved_bytes == manager.stats().live_bytes == 2048


def test_a_view_outlives_its_manager():
    pair = Pair()
    held, expected = pair.manager.state[pair.params[0]], pair.stock.state[pair.twins[0]]
    del pair
    gc.collect()
    Pair().train()
    assert_same(held, expected)


def test_a_view_has_the_strides_of_its_parameter_and_saves_at_its_own_size():
    params = make_params((2, 3, 4, 5), (20_000,))
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    manager = OptimizerManager(optim.AdamW(params))
    train([(manager, params)], 1)
    view = manager.state[params[0]]["exp_avg"]
    assert (type(view), view.stride()) == (torch.Tensor, params[0].stride())
    torch.save(view, file := io.BytesIO())
    assert file.tell() < 4000


def test_a_step_invalidates_graphs_that_saved_a_view():
    pair = Pair()
    loss = (pair.manager.state[pair.params[0]]["exp_avg"] * make_params((3, 4))[0]).sum()
    pair.train()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    "export",
    [
        lambda optimizer: optimizer.state_dict()["state"],
        lambda optimizer: copy.deepcopy(optimizer.state),
        lambda optimizer: pickle.loads(pickle.dumps(optimizer.state)),
    ],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_exports_are_plain_dicts(export):
    pair = Pair()
    exported = export(pair.optimizer)
    assert type(exported) in (dict, defaultdict)
    assert {type(entry) for entry in exported.values()} == {dict}
    assert_same(list(exported.values()), list(pair.stock.state.values()))
