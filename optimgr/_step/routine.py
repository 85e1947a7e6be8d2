"""A step of rows that is like the one before, without planning it again.

Tables are mostly stepped over and over with nothing new but their rows. Planning that takes longer
than the kernel does, and comes to the same launch each time.

A routine keeps no tensor, and nothing tells it of a change. At each step it checks all that the
plan took for granted, and leaves the step to be planned in full if any of that is different.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import attrs
import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels.layout import Layout
from optimgr._kernels.tables import Feed, OutOfRange, Reached, Replan, Touch
from optimgr._native.tensors import increment_versions, unrecorded
from optimgr._optimizers.rule import Entry, Reading
from optimgr._regions import RegionGradient
from optimgr._state import Clocks, StateStore, is_wide, show, steps_in
from optimgr._step.regional import Planned
from optimgr._step.touching import as_rows

_FORM, _NOTHING = attrgetter("shape", "dtype"), nullcontext()


class _State(NamedTuple):
    """What a plan assumed of one tensor's state."""

    keys: set[str]
    planes: list[str]
    grids: list[Any]  # See `_marks_of`. Without any, the entry has the count.
    wide: bool


class _Member(NamedTuple):
    """What it assumed of one tensor."""

    facts: object  # Its row of the table, whose serial number is no other tensor's.
    kind: Any  # The type of its gradient.
    depth: int  # Of its index.
    state: _State | None


@attrs.frozen(eq=False)
class _Plan:
    slots: list[int]
    members: list[_Member]
    needed: list[int]  # As in a `Reading`.
    sparse: dict[int, bool]  # By group with sparse gradients, whether torch would take those.
    layouts: dict[int, Layout]  # A number that has gone out of use may come to mean another.
    owners: Ints  # The slot of each tensor that is written: a parameter, and then its planes.
    addresses: list[int]
    replan: Replan


class _Work(NamedTuple):
    """One step's. It keeps alive all that the launch points to."""

    feeds: list[Feed]
    written: list[Any]
    counted: list[tuple[int, Entry, Clocks | None]]  # With the position among `feeds`.


class Routine:
    def __init__(self, store: StateStore) -> None:
        self._store, self._table, self._rule = store, store.table, store.backends.rule
        self._plan: _Plan | None = None
        self._facts: list[object] = []  # As at the last call of `learn`.

    def learn(self, launch: Planned, reading: Reading) -> None:
        """Keep the plan of a launch by rows, unless its tensors are new or keep changing."""
        (slots, touches, backend, lane), table = launch, self._table
        before, self._facts = self._facts, list(map(table.columns.rows.item, slots))
        if before != self._facts or not all(touch.index and touch.values for touch in touches):
            return
        if self._is_limited(slots) or (replan := backend.keep_plan(touches, lane)) is None:
            return
        needed = reading.needed.tolist()
        members = [self._member(*each, needed) for each in zip(slots, touches, strict=True)]
        groups = {t.group for t in touches if type(t.tensor.grad) is not RegionGradient}
        written = [[t.tensor, *(p for p in t.planes if p is not None)] for t in touches]
        self._plan = _Plan(
            slots,
            members,
            needed,
            {key: self._rule.steps_sparse(table.groups.by_key[key].options) for key in groups},
            {index: table.layouts[index] for index in table.columns.layout[slots].tolist()},
            np.repeat(slots, list(map(len, written))),
            [tensor.data_ptr() for tensors in written for tensor in tensors],
            replan,
        )

    def _is_limited(self, slots: list[int]) -> bool:
        frozen, restricted = self._table.frozen_cells.keys(), self._table.restrictions.keys()
        return not (frozen.isdisjoint(slots) and restricted.isdisjoint(slots))

    def _member(self, slot: int, touch: Touch, needed: list[int]) -> _Member:
        assert touch.index is not None
        columns, (planes, keys) = self._table.columns, self._rule.keys_by_need[needed[touch.group]]
        state = _State(keys, planes, _marks_of(touch.grids), touch.clock.wide) if planes else None
        return _Member(columns.rows.item(slot), type(touch.tensor.grad), touch.index.depth, state)

    def plan(self, slots: Ints, reading: Reading) -> Callable[[], None] | None:
        """The step of all among `slots` that have a gradient. None if they need a closer look."""
        plan, self._plan = self._plan, None
        if plan is None or reading.needed.tolist() != plan.needed or self._is_limited(plan.slots):
            return None
        with unrecorded() if plan.sparse else _NOTHING:
            work = self._find(plan.members, slots)
        if work is None or not self._holds(plan, work.written):
            return None
        try:
            launch = plan.replan(work.feeds, reading.options)
        except OutOfRange:
            return None
        self._plan = plan
        return partial(self._run, launch, work)

    def _find(self, members: list[_Member], slots: Ints) -> _Work | None:
        table, work, expected = self._table, _Work([], [], []), iter(members)
        tensors, facts_of = table.tensors, table.columns.rows.item
        for slot in slots.tolist():
            grad: Any = (tensor := tensors[slot]).grad
            if grad is None:
                continue
            if (member := next(expected, None)) is None:
                return None
            facts, kind, depth, state = member
            if facts_of(slot) != facts or type(grad) is not kind:
                return None
            work.written.append(tensor)
            count = self._find_state(slot, tensor, state, work) if state else 0
            if count is None or (rows := as_rows(table, tensor, grad)) is None or rows[0] != depth:
                return None
            work.feeds.append((rows[1], rows[2], count))
        return work

    def _find_state(self, slot: int, tensor: Tensor, state: _State, work: _Work) -> int | None:
        """Returns the count that all cells share, or 0 if each has its own."""
        if (entry := self._store.loose.get(tensor, {})).keys() != state.keys:
            return None
        if (keys := self._rule.scalar_keys) and any(is_wide(entry[k]) for k in keys) != state.wide:
            return None
        work.written.extend(map(entry.get, state.planes))
        clocks = self._store.held_clocks(slot)
        if self._rule.counts_steps:
            work.counted.append((len(work.feeds), entry, clocks))
        if clocks is None:
            return None if state.grids else steps_in(entry)
        shows_all = len(clocks.shown) + len(state.planes) == len(entry)
        return (
            0 if shows_all and not clocks.rows and _marks_of(clocks.grids) == state.grids else None
        )

    def _holds(self, plan: _Plan, written: list[Any]) -> bool:
        table = self._table
        if len(written) != len(plan.addresses) or table.misfits(plan.owners, written):
            return False
        if list(map(Tensor.data_ptr, written)) != plan.addresses:
            return False
        for key, was in plan.sparse.items():
            if self._rule.steps_sparse(table.groups.by_key[key].options) != was:
                return False
        return list(map(table.layouts.__getitem__, plan.layouts)) == list(plan.layouts.values())

    def _run(self, launch: Callable[[], Sequence[Reached]], work: _Work) -> None:
        increment_versions(work.written)
        reached, keys = launch(), ("step", *self._rule.scalar_keys)
        for position, entry, clocks in work.counted:
            values = dict(zip(keys, reached[position] or (), strict=False))
            if clocks is None:
                show(entry, values)
            else:
                clocks.show_reached(values)


def _marks_of(grids: Sequence[Tensor]) -> list[Any]:
    return [*map(Tensor.data_ptr, grids), *map(_FORM, grids)]
