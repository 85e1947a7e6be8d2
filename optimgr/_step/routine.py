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
    clock_marks: list[Any]  # Without any, the entry has the one count.
    wide: bool


class _Member(NamedTuple):
    """What it assumed of one tensor."""

    facts: object  # Its row of the table, whose serial number is no other tensor's.
    kind: Any  # The type of its gradient.
    depth: int  # Of its index.
    state: _State | None


@attrs.frozen(eq=False)
class _Kept:
    members: dict[int, _Member]  # By slot, in the order of the launch.
    needed: list[int]  # As in a `Reading`.
    sparse: set[int]  # The groups of those with sparse gradients.
    layouts: set[int]
    setting: list[Any]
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
        self._kept: _Kept | None = None
        self._facts: list[object] = []  # As at the last call of `learn`.

    def learn(self, planned: Planned, reading: Reading) -> None:
        """Keep the plan of a launch by rows, unless its tensors are new or keep changing."""
        (slots, touches, backend, lane), table = planned, self._table
        before, self._facts = self._facts, list(map(table.columns.rows.item, slots))
        if before != self._facts:
            return
        members, needed = dict[int, _Member](), reading.needed.tolist()
        for slot, facts, touch in zip(slots, self._facts, touches, strict=True):
            if (member := self._member(facts, touch, needed[touch.group])) is None:
                return
            members[slot] = member
        if self._is_limited(members) or (replan := backend.keep_plan(touches, lane)) is None:
            return
        sparse = {t.group for t in touches if type(t.tensor.grad) is not RegionGradient}
        layouts = set(table.columns.layout[slots].tolist())
        written = [[t.tensor, *(p for p in t.planes if p is not None)] for t in touches]
        owners = np.repeat(slots, list(map(len, written)))
        addresses = [tensor.data_ptr() for tensors in written for tensor in tensors]
        setting = self._setting(sparse, layouts)
        self._kept = _Kept(members, needed, sparse, layouts, setting, owners, addresses, replan)

    def _member(self, facts: object, touch: Touch, needed: int) -> _Member | None:
        """None unless it is touched by rows, and its state has just what it needs."""
        if not (touch.index and touch.index.depth and touch.values):
            return None
        planes, keys = self._rule.keys_by_need[needed]
        if planes and self._store.loose.get(touch.tensor, {}).keys() != keys:
            return None
        state = _State(keys, planes, _marks_of(touch.grids), touch.clock.wide) if planes else None
        return _Member(facts, type(touch.tensor.grad), touch.index.depth, state)

    def _is_limited(self, members: dict[int, _Member]) -> bool:
        frozen, restricted = self._table.frozen_cells.keys(), self._table.restrictions.keys()
        return not (frozen.isdisjoint(members.keys()) and restricted.isdisjoint(members.keys()))

    def _setting(self, sparse: set[int], layouts: set[int]) -> list[Any]:
        """What else decides a route. A layout's number may come to stand for another layout."""
        table, rule = self._table, self._rule
        found = [table.optimizer.defaults.get("differentiable"), len(self._store.backends.failures)]
        for key in sparse:
            options = table.groups.by_key[key].options
            found += rule.steps_sparse(options), rule.moves_only_rows(options)
        return [*found, *map(table.layouts.__getitem__, layouts)]

    def plan(self, slots: Ints, reading: Reading) -> Callable[[], None] | None:
        """The step of all among `slots` that have a gradient. None if they need a closer look."""
        kept, self._kept = self._kept, None  # It is put back only if it serves.
        if kept is None or reading.needed.tolist() != kept.needed or self._is_limited(kept.members):
            return None
        with unrecorded() if kept.sparse else _NOTHING:
            work = self._find(kept.members, slots)
        if work is None or self._table.misfits(kept.owners, work.written):
            return None
        if list(map(Tensor.data_ptr, work.written)) != kept.addresses:
            return None
        if self._setting(kept.sparse, kept.layouts) != kept.setting:
            return None
        try:
            launch = kept.replan(work.feeds, reading.options)
        except OutOfRange:
            return None
        self._kept = kept
        return partial(self._run, launch, work)

    def _find(self, members: dict[int, _Member], slots: Ints) -> _Work | None:
        """None unless just these have gradients, and each is as it was."""
        table, work = self._table, _Work([], [], [])
        tensors, facts_of = table.tensors, table.columns.rows.item
        grads: dict[int, Any] = {
            slot: grad for slot in slots.tolist() if (grad := tensors[slot].grad) is not None
        }
        if grads.keys() != members.keys():
            return None
        for slot, (facts, kind, depth, state) in members.items():
            if facts_of(slot) != facts or type(grads[slot]) is not kind:
                return None
            work.written.append(tensor := tensors[slot])
            if (count := self._find_state(slot, tensor, state, work) if state else 0) is None:
                return None
            if (rows := as_rows(table, tensor, grads[slot])) is None or rows[0] != depth:
                return None
            work.feeds.append((rows[1], rows[2], count))
        return work

    def _find_state(self, slot: int, tensor: Tensor, state: _State, work: _Work) -> int | None:
        """The count that all cells share, 0 if each has its own, or None if it is not as it was."""
        if (entry := self._store.loose.get(tensor, {})).keys() != state.keys:
            return None
        if (keys := self._rule.scalar_keys) and any(is_wide(entry[k]) for k in keys) != state.wide:
            return None
        work.written.extend(map(entry.get, state.planes))
        clocks = self._store.held_clocks(slot)  # They take a count that the user has assigned.
        if self._rule.counts_steps:
            work.counted.append((len(work.feeds), entry, clocks))
        if clocks is None:
            return None if state.clock_marks else steps_in(entry)
        is_attached = len(clocks.shown) + len(state.planes) == len(entry)  # To every number in it.
        is_same = not clocks.rows and _marks_of(clocks.grids) == state.clock_marks
        return 0 if is_attached and is_same else None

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
    """Their addresses, shapes and dtypes."""
    return [*map(Tensor.data_ptr, grids), *map(_FORM, grids)]
