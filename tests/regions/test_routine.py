"""Steps of rows that reuse a plan: they equal stock torch, and notice whatever happens between."""

import copy
import gc
import random
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from optimgr import OptimgrError, OptimizerManager, part
from optimgr._kernels.cpu.jobs import SLAB
from optimgr._step.stepper import Stepper
from optimgr._table.layouts import load_probe
from tests.invariants import violations
from tests.operations.support import threads
from tests.oracle import assert_same, assert_trained_alike, make_params, twins_of
from tests.regions.by_age import sparse
from tests.regions.elementwise import OPTIMIZERS, Elementwise

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

STOCK = {
    "plain SGD": (optim.SGD, {"lr": 0.05}),
    "plain Adagrad": (optim.Adagrad, {"lr": 0.05, "lr_decay": 0.1}),
    "SparseAdam": (optim.SparseAdam, {"lr": 0.05, "betas": (0.8, 0.7)}),
}
ALL = OPTIMIZERS | STOCK


def by_part(table, rows):
    return part(table)[rows]


def by_embedding(table, rows):
    return functional.embedding(rows, table, sparse=True)


def by_two_parts(table, rows):
    return torch.cat([part(table)[rows[:2]], part(table)[rows[2:]]])


def plans_made(call):
    """How often it planned a step in full."""
    real = Stepper._look_closer
    with mock.patch.object(Stepper, "_look_closer", autospec=True, side_effect=real) as closer:
        call()
    return closer.call_count


@pytest.mark.parametrize("look_up", [by_part, by_two_parts, by_embedding])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_element_trains_as_under_its_own_optimizer(name, look_up):
    (cls, options), (table,) = OPTIMIZERS[name], make_params((6, 2), dtype=torch.float64)
    options = options | ({"weight_decay": 0.1} if cls is optim.Adagrad else {})  # Not torch's way.
    manager, twin = OptimizerManager(cls([table], **options)), Elementwise(table, cls, options)
    generator, planned = torch.Generator().manual_seed(0), []
    for step in range(8):
        rows = torch.randint(6, (3 + step % 3,), generator=generator)
        values = torch.randn(len(rows), 2, generator=generator, dtype=table.dtype)
        manager.param_groups[0]["lr"] = rate = options["lr"] * 0.9**step
        look_up(table, rows).backward(values)
        planned.append(plans_made(manager.step))
        manager.zero_grad()
        twin.step(torch.zeros_like(table).index_add(0, rows, values), twin.mask(rows), lr=rate)
        twin.check(manager, table)
    assert not any(planned[3:])


@pytest.mark.parametrize("count", [1, 2], ids=["one thread", "two threads"])
@pytest.mark.parametrize("name", STOCK)
def test_sparse_steps_of_many_tables_equal_stock(name, count):
    def make(params):
        return cls([{"params": params[::2]}, {"params": params[1::2], "lr": 0.02}], **options)

    shapes = [(3, 16), (SLAB, 3), (SLAB // 16, 48), (40, 5)] * 2
    (cls, options), params = STOCK[name], make_params(*shapes, dtype=torch.float64)
    twins, generator, planned = twins_of(params), torch.Generator().manual_seed(0), []
    manager, stock = OptimizerManager(make(params)), make(twins)
    table = manager._team.tables[0]
    table.probe = load_probe(table.columns.rows.dtype)  # As beside a dense tensor.
    for step in range(7):
        for p, twin in zip(params, twins, strict=True):
            rows = torch.randint(len(p), ([2, 900, 40][step % 3],), generator=generator)
            values = torch.randn(len(rows), p.shape[1], generator=generator, dtype=p.dtype)
            by_embedding(p, rows).backward(values), by_embedding(twin, rows).backward(values)
        if step == 6:
            params[-1].grad = twins[-1].grad = None
        with threads(count):
            planned.append(plans_made(manager.step))
        stock.step(), stock.zero_grad(), manager.zero_grad()
        assert_trained_alike(manager, params, stock, twins)
    assert planned[3:] == [0, 0, 0, 1]


def test_rows_that_reach_into_several_slabs_are_planned_each_time():
    """Their threads read a copy of the clocks, which a kept plan would read again."""
    (table,) = make_params((3, SLAB + 5), dtype=torch.float64)
    twins = [nn.Parameter(row.detach().clone()) for row in table]
    manager, stock = OptimizerManager(optim.Adam([table])), optim.Adam(twins)
    for step in range(6):
        part(table)[rows := [0, step % 2 + 1]].square().sum().backward()
        sum(twins[row].square().sum() for row in rows).backward()
        manager.step(), stock.step(), manager.zero_grad(), stock.zero_grad()
    assert_same(table, torch.stack(twins))


@pytest.mark.parametrize("name", ["NAdam", "ASGD"])
def test_an_index_into_a_lone_number_advances_its_scalars(name):
    (cls, options), params = OPTIMIZERS[name], make_params(())
    twins = twins_of(params)
    manager, stock = OptimizerManager(cls(params, **options)), cls(twins, **options)
    for _ in range(6):
        (part(part(params[0])[None])[[0]].square().sum() + twins[0].square()).backward()
        manager.step(), stock.step(), manager.zero_grad(), stock.zero_grad()
    assert_trained_alike(manager, params, stock, twins)


def test_each_step_of_a_part_counts_as_a_region_call_also_after_a_load():
    (table,) = make_params((4, 2))
    manager = OptimizerManager(optim.SGD([table]))
    saved, store = manager.state_dict(), manager._team.stores[0]
    for _ in range(4):
        manager.load_state_dict(saved)
        part(table)[[0, 1]].sum().backward()
        manager.step(), manager.zero_grad()
        assert store.table.columns.regional[store.table.slot_of(table)]


@pytest.mark.parametrize("order", [1, -1])
def test_sparse_tables_and_parts_share_a_plan_in_either_order(order):
    params = make_params((4, 2), (4, 2))
    twins = twins_of(params)
    manager, stock = OptimizerManager(optim.Adagrad(params[::order])), optim.Adagrad(twins)
    for _ in range(5):
        for table, look_up in zip(params + twins, [by_part, *[by_embedding] * 3], strict=True):
            look_up(table, torch.tensor([1, 2])).square().sum().backward()
        planned = plans_made(manager.step)
        stock.step(), manager.zero_grad(), stock.zero_grad()
    assert not planned
    assert_trained_alike(manager, params, stock, twins)


def test_no_plan_is_kept_that_could_not_serve():
    run = Run("Adam", by_part, with_routine=True)
    run.step(option(amsgrad=False))  # Its plane stays in the state.
    run.step()
    assert run.manager._team.steppers[0]._routine._kept is None


def test_a_backend_that_has_failed_since_is_not_used():
    run = Run("Adam", by_part, with_routine=True)
    assert not plans_made(run.step)
    run.manager._team.stores[0].backends.failures["numba"] = "a compiler error"
    assert plans_made(run.step)


class Run:
    """Tables `a` and `b` train by rows, beside a dense tensor. `idle` has no gradient."""

    def __init__(self, name, look_up, *, with_routine):
        (cls, options), self.look_up = ALL[name], look_up
        self.a, self.b, self.idle, self.dense = make_params((8, 8), (9, 128), (8, 8), (5,))
        self.params = [self.a, self.b, self.idle] + [self.dense] * (cls is not optim.SparseAdam)
        self.manager = OptimizerManager(cls(self.params, **options))
        self.generator, self.kept = torch.Generator().manual_seed(0), []
        if not with_routine:
            self.manager._team.steppers[0]._routine.learn = lambda *_: None
        self.step()
        self.snapshot, self.saved = self.manager.snapshot(), self.manager.state_dict()
        self.step(), self.step()

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def give(self, table, look_up=None):
        rows = torch.randint(len(table), (5,), generator=self.generator)
        values = self.random(5, table.shape[1]).to(table.dtype)
        if table.requires_grad:
            (look_up or self.look_up)(table, rows).backward(values)

    def step(self, change=None):
        """With `change` between backward and the step. Returns all that a user can see of it."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.give(self.a), self.give(self.b)
                self.dense.grad = self.random(5)
                versions = [p._version for p in self.params]
                if change:
                    change(self)
                self.manager.step()
                outcome = [p._version > v for p, v in zip(self.params, versions, strict=True)]
            except (RuntimeError, OptimgrError) as error:
                outcome = repr(error)
            self.manager.zero_grad()
        return outcome, [str(each.message) for each in caught if "Sparse" not in str(each.message)]

    def seen(self):
        managed = [p for p in self.params if p in self.manager]
        state = [(self.manager.state.get(p, {}), self.manager.step_counts(p)) for p in managed]
        flags = self.manager._team.tables[0].columns.regional.tolist()
        return copy.deepcopy([[p.detach() for p in self.params], state, flags, self.kept])

    def each_item(self, change, *, planes):
        """Of the state of `a`. What it had stays alive, so that a write to that would show."""
        entry = self.manager.state.get(self.a, {})
        for key, value in list(entry.items()):
            if planes == (isinstance(value, torch.Tensor) and value.ndim > 0):
                self.kept.append(value)
                entry[key] = change(value)

    def set_data(self, data):
        self.kept.append(self.a.detach())
        self.a.data = data


def other_gradient(make):
    def change(run):
        run.a.grad = None
        make(run)

    return change


def option(**options):
    def change(run):
        group = run.manager.param_groups[0]
        group.update({key: value for key, value in options.items() if key in group})

    return change


def alias_the_entry(run):
    """Clocks belong to their entry, and go with it. Its planes stay where they are."""
    items = run.manager.state[run.a].items()
    run.manager.state[run.a] = {k: v.detach() if torch.is_tensor(v) else v for k, v in items}


def put_the_count_back_later(run):
    if (count := run.manager.state[run.a].pop("step", None)) is not None:
        run.manager.reset_state(run.a, index=[0])
        run.manager.state[run.a]["step"] = count


def read_clocks_by_column(run):
    """As if those of a square table had been made anew, at the address that the old ones had."""
    store = run.manager._team.stores[0]
    if (clocks := store.held_clocks(store.table.slot_of(run.a))) and clocks.ticks.ndim == 1:
        clocks.rows = len(run.a)


def share_memory(run):
    run.set_data(run.b.detach().view(-1)[:64].view(8, 8))


def remove_for_another(run):
    run.idle.grad, run.a.grad = run.a.grad, None
    run.manager.remove(run.a)


MASK = torch.arange(8) % 2 == 0
CHANGES = {
    "nothing": lambda run: None,
    # Verbs
    "freeze": lambda run: run.manager.freeze(run.a),
    "freeze rows": lambda run: run.manager.freeze(run.a, index=MASK),
    "thaw": lambda run: run.manager.thaw(run.a, index=MASK),
    "restrict": lambda run: run.manager.restrict(run.a, MASK),
    "reset": lambda run: run.manager.reset_state(run.a),
    "reset rows": lambda run: run.manager.reset_state(run.a, index=MASK),
    "reset cells": lambda run: run.manager.reset_state(run.a, index=(MASK, 3)),
    "reset columns": lambda run: (
        run.manager.reset_state(run.b),
        run.manager.reset_state(run.b, index=(slice(None), [3])),
    ),
    "warm up": lambda run: run.manager.thaw(run.a, warmup=2),
    "warm up afresh": lambda run: run.manager.reset_state(run.a, warmup=5),
    "move": lambda run: run.manager.move(run.a, group="other", lr=0.3),
    "remove": remove_for_another,
    "grow": lambda run: run.manager.grow(run.b, run.random(1, 128)),
    "reserve": lambda run: run.manager.grow(run.b, run.random(1, 128), reserve=True),
    "prune": lambda run: run.manager.prune(run.b, range(1, len(run.b)), keep_order=False),
    "restore": lambda run: run.manager.restore(run.snapshot),
    "load": lambda run: run.manager.load_state_dict(run.saved),
    "compact": lambda run: run.manager.compact(shrink=True),
    "clip": lambda run: run.manager.clip_grad_norm_(0.1),
    "only": lambda run: run.manager.step(only=run.b),
    # Options
    "rate": option(lr=0.2),
    "decay": option(weight_decay=0.2),
    "no decay": option(weight_decay=0),
    "more planes": option(momentum=0.5, amsgrad=True),
    "fewer planes": option(momentum=0, amsgrad=False),
    "no kernel": option(lr=-0.1),
    "momentum for all": lambda run: run.manager.param_groups[0].update(momentum=0.5),
    "differentiable": lambda run: run.manager.defaults.update(differentiable=True),
    # State, by hand
    "planes copied": lambda run: run.each_item(torch.clone, planes=True),
    "planes transposed": lambda run: run.each_item(torch.t, planes=True),
    "planes cut": lambda run: run.each_item(lambda plane: plane[:4], planes=True),
    "counts assigned": lambda run: run.each_item(lambda count: count * 0 + 1, planes=False),
    "scalars widened": lambda run: run.each_item(
        lambda count: count.double() if torch.is_tensor(count) else count, planes=False
    ),
    "count filled": lambda run: torch.as_tensor(run.manager.state[run.a].get("step", 0)).fill_(9),
    "count deleted": lambda run: run.manager.state[run.a].pop("step", None),
    "entry deleted": lambda run: run.manager.state.pop(run.a, None),
    "entry copied": lambda run: run.manager.state.update(
        {run.a: copy.deepcopy(run.manager.state[run.a])}
    ),
    "entry aliased": alias_the_entry,
    "count put back": put_the_count_back_later,
    "clocks by column": read_clocks_by_column,
    # The parameter, by hand
    "data copied": lambda run: run.set_data(run.a.detach().clone()),
    "data transposed": lambda run: run.set_data(run.a.detach().t()),
    "memory shared": share_memory,
    # The gradient
    "no gradient": other_gradient(lambda run: None),
    "one more gradient": lambda run: run.give(run.idle),
    "one more at the end": lambda run: setattr(
        run.dense, "grad", sparse(torch.tensor([[1]]), torch.ones(1), (5,))
    ),
    "none at the end": lambda run: setattr(run.b, "grad", None),
    "another's gradient": other_gradient(lambda run: run.give(run.idle)),
    "dense": other_gradient(lambda run: run.give(run.a, lambda table, rows: table[rows])),
    "part": other_gradient(lambda run: run.give(run.a, by_part)),
    "sparse": other_gradient(lambda run: run.give(run.a, by_embedding)),
    "window": other_gradient(lambda run: part(run.a)[2:4].sum().backward()),
    "no rows": other_gradient(lambda run: run.look_up(run.a, torch.arange(0)).sum().backward()),
    "cells": other_gradient(lambda run: part(run.a)[[1, 2], [3, 4]].sum().backward()),
    "sparse cells": lambda run: setattr(
        run.a, "grad", sparse(torch.tensor([[1], [2]]), torch.ones(1), (8, 8))
    ),
    "stray index": lambda run: setattr(
        run.a, "grad", sparse(torch.tensor([[8]]), torch.ones(1, 8), (8, 8))
    ),
}
# After these a plan may never be kept again, so what followed them would test nothing.
FINAL = {"no kernel", "differentiable", "remove", "freeze"}
FINAL |= {"planes cut", "count deleted", "data transposed"}
SCENES = [
    ("Adam", by_part),
    ("Adam", by_embedding),
    ("NAdam", by_part),
    ("SGD", by_part),
    ("plain SGD", by_part),
    *((name, by_embedding) for name in STOCK),
]
scenes = pytest.mark.parametrize(("name", "look_up"), SCENES)


def assert_alike(name, look_up, changes):
    run, control = (Run(name, look_up, with_routine=flag) for flag in (True, False))
    assert not plans_made(run.step)
    assert plans_made(control.step)
    for change in changes:
        assert run.step(change) == control.step(change)
        assert_same(run.seen(), control.seen(), exact=True)
        assert not violations(run.manager)


@scenes
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_acts_as_if_each_were_planned_anew(name, look_up, change):
    assert_alike(name, look_up, [CHANGES[change], None, None, None, CHANGES[change], None])


@scenes
@pytest.mark.parametrize("seed", range(4))
def test_so_do_changes_in_any_order(name, look_up, seed):
    pick = random.Random(seed)
    changes = pick.sample([call for key, call in CHANGES.items() if key not in FINAL], 10)
    assert_alike(
        name, look_up, [c for each in changes for c in [each, *[None] * pick.randrange(4)]]
    )


def test_a_table_that_shrinks_until_its_layouts_number_is_used_again_has_its_new_bounds():
    (p,) = make_params((5000, 1))
    manager = OptimizerManager(optim.SGD([p]))
    table, last = manager._team.tables[0], (torch.tensor([[4998]]), torch.ones(1, 1))
    manager.prune(p, range(4999), keep_order=False)
    for _ in range(4):
        p.grad = sparse(*last, p.shape)
        planned = plans_made(manager.step)
    p.grad, before = None, (table.columns.rows.item(table.slot_of(p)), p.data_ptr())
    for rows in range(4998, 0, -1):
        manager.prune(p, torch.arange(rows), keep_order=False)
        if is_again := (table.columns.rows.item(table.slot_of(p)), p.data_ptr()) == before:
            break
    p.grad = sparse(*last, p.shape)
    assert is_again
    assert not planned
    with pytest.raises(OptimgrError, match="index outside its shape"):
        manager.step()


@pytest.mark.parametrize("which", ["parameter", "state"])
def test_freed_storage_is_refused(which):
    run = Run("Adam", by_embedding, with_routine=True)
    assert not plans_made(run.step)
    tensor = run.a if which == "parameter" else run.manager.state[run.a]["exp_avg"]
    outcome, _ = run.step(lambda _: tensor.untyped_storage().resize_(0))
    assert "has been freed" in outcome


@pytest.mark.parametrize("look_up", [by_part, by_embedding])
def test_a_kept_plan_keeps_no_tensor_alive(look_up):
    (table,) = make_params((8, 8))
    manager = OptimizerManager(optim.Adam([table, nn.Parameter(torch.ones(1))]))
    for _ in range(5):
        manager.zero_grad()
        look_up(table, torch.tensor([1, 2])).square().sum().backward()
        planned = plans_made(manager.step)
    assert not planned
    values = table.grad._values() if table.grad.is_sparse else table.grad.terms[0].values
    held = [
        weakref.ref(t.untyped_storage()) for t in (table, values, *manager.state[table].values())
    ]
    manager.remove(table)
    del table, values
    gc.collect()
    assert not any(each() is not None for each in held)
