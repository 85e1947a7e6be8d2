"""Regions and sparse gradients through the kernels: one launch per device and dtype."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from optimgr._kernels.devices import unless_out_of_memory
from optimgr._kernels.tables import WHOLE, Backend, Clock, Lane, OutOfRange, Reached, Touch
from optimgr._native.tensors import increment_versions
from optimgr._optimizers.rule import Entry, Reading
from optimgr._state import Clocks, StateStore, binding, is_wide, number_in, show, steps_in
from optimgr._step import warming
from optimgr._step.overflow import Overflow
from optimgr._step.touching import stray_index

_BY_GRIDS = {wide: Clock(wide=wide) for wide in (False, True)}
_SLOT, _TOUCH, _TENSOR, _PLANES = map(attrgetter, ("slot", "touch", "touch.tensor", "touch.planes"))


class _Draft(NamedTuple):
    """A touch, and what the store is to be told once it has run."""

    touch: Touch
    slot: int
    change: Entry | None = None  # None if it keeps no state.
    clocks: Clocks | None = None


class Route(NamedTuple):
    """What the tensors of one group and layout have in common on their way to a kernel."""

    group: int
    needed: int
    as_stock: bool  # Whether a tensor keeps one count, as under torch's sparse steps.
    drafts: list[_Draft]  # Those of its lane.


class Planned(NamedTuple):
    """What went into one launch."""

    slots: list[int]
    touches: list[Touch]
    backend: Backend
    lane: Lane


class Launches:
    """Gathers the tensors of one step, and allocates all that they need."""

    def __init__(
        self, store: StateStore, reading: Reading | None, overflow: Overflow | None
    ) -> None:
        self._store, self._table, self._rule = store, store.table, store.table.rule
        self._reading, self._overflow = reading, overflow
        self._routes: dict[tuple[int, int, bool], Route | None] = {}
        self._lanes: dict[Lane, tuple[Backend, list[_Draft]]] = {}
        self.latest: Planned | None = None

    def route(self, slot: int, *, as_stock: bool) -> Route | None:
        """None if no kernel can step its regions or, `as_stock`, its sparse gradient."""
        columns = self._table.columns
        kind = columns.group.item(slot), columns.layout.item(slot), as_stock
        if kind not in self._routes:
            self._routes[kind] = self._find_route(*kind)
        return self._routes[kind]

    def _find_route(self, group: int, layout: int, as_stock: bool) -> Route | None:
        needed = self._reading.needed.item(group) if self._reading else -1
        lane = (layouts := self._table.layouts).lanes[layouts.lane.item(layout)]
        if needed < 0 or not (lane and layouts.is_contiguous.item(layout)):
            return None
        options = self._table.groups.by_key[group].options
        if as_stock and (
            layouts[layout].dtype.is_complex or not self._rule.moves_only_rows(options)
        ):
            return None
        if not (backend := self._store.backends.get(lane, regional=True)):  # That may compile.
            return None
        return Route(group, needed, as_stock, self._lanes.setdefault(lane, (backend, []))[1])

    def add(self, route: Route, slot: int, touch: Touch) -> None:
        """Fill in its group and its state."""
        touch.group, needed, as_stock, drafts = route
        if self._overflow:
            touch.skip = self._overflow.flag_on(touch.tensor.device)
        if not needed:
            return drafts.append(_Draft(touch, slot))
        rule, entry = self._rule, self._store.loosened(slot)
        change = binding.lacking(self._table, slot, entry, needed)
        state, clocks = entry | change, None if as_stock else self._open(slot, touch)
        touch.planes = list(map(state.get, rule.plane_keys))
        scalars = list(map(state.__getitem__, rule.scalar_keys))
        wide = any(map(is_wide, scalars))
        if clocks is None:
            count = steps_in(entry) if rule.counts_steps else rule.steps_taken(entry)
            touch.clock = Clock(count, list(map(number_in, scalars)), wide)
        else:
            if change:
                clocks = clocks.reopened()
            if scalars:
                clocks = clocks.with_scalars(rule.scalar_keys, wide=wide)
            grids = [clocks.ticks, *map(clocks.scalars.__getitem__, rule.scalar_keys)]
            if depth := clocks.ticks.ndim:
                touch.grids, touch.clock, touch.by_column = grids, _BY_GRIDS[wide], clocks.rows > 0
                touch.depth = max(touch.depth, depth + touch.by_column)
            else:
                count = int(grids[0])
                touch.clock = Clock(count, list(map(float, grids[1:])), wide, fresh=count == 0)
        if self._overflow and not touch.grids:
            self._overflow.rule_out()
        return drafts.append(_Draft(touch, slot, change, clocks))

    def _open(self, slot: int, touch: Touch) -> Clocks | None:
        """The coarsest clocks that will do. None if the entry's own count will."""
        store, clocks = self._store, None
        if touch.windows == WHOLE and touch.allowed is None:
            if touch.frozen is None:
                clocks = store.open_columns(slot)
            elif touch.skip is None:
                clocks = store.open_unfrozen(slot, touch.frozen)
        if clocks is None and (touch.depth or store.has_clocks(slot)):
            clocks = store.open_cells(slot, touch.depth)
        return clocks

    def plan(self) -> Iterator[Callable[[], None]]:
        for lane, (backend, everyone) in self._lanes.items():
            for drafts in _apart(everyone):
                assert self._reading is not None
                touches, options = list(map(_TOUCH, drafts)), self._reading.options
                self.latest = Planned(slots := list(map(_SLOT, drafts)), touches, backend, lane)
                if self._table.warmups:
                    options, rows = warming.in_kernels(self._table, np.array(slots), options)
                    for touch, row in zip(touches, rows.tolist(), strict=True):
                        touch.group = row
                try:
                    launch = backend.plan_regions(touches, options, lane)
                except OutOfRange as error:
                    raise stray_index(self._table, touches[error.args[0]].tensor) from None
                yield partial(self._run, launch, drafts)

    def _run(self, launch: Callable[[], Sequence[Reached]], drafts: list[_Draft]) -> None:
        planes = chain.from_iterable(map(_PLANES, drafts))
        increment_versions([*map(_TENSOR, drafts), *(each for each in planes if each is not None)])
        for draft, reached in zip(drafts, launch(), strict=True):
            if draft.change is None or not (reached[0] if reached else self._has_begun(draft)):
                continue
            if draft.change:
                self._store.amend(draft.slot, draft.change)
                draft.change.clear()  # Or it would count as watching the entry.
            if not (reached and self._show(draft, int(reached[0]), reached[1:])):
                assert draft.clocks is not None
                self._store.set_clocks_ahead(draft.slot, draft.clocks)

    def _has_begun(self, draft: _Draft) -> bool:
        """Whether any cell has ever taken a step. Only a first step with a mask has to ask."""
        touch = draft.touch
        is_sure = touch.allowed is None and touch.frozen is None and touch.skip is None
        if not (is_sure or self._store.loosened(draft.slot)):
            with unless_out_of_memory():
                return bool(touch.grids[0].any())
        return True

    def _show(self, draft: _Draft, count: int, scalars: Sequence[float]) -> bool:
        """Note what was reached. False if that is left to whoever looks, to save launches."""
        (touch, slot, _, clocks), store, rule = draft, self._store, self._rule
        reached = dict(zip(rule.scalar_keys, scalars, strict=False), step=count)
        if clocks is not None and not touch.grids:
            clocks.assign(reached if rule.counts_steps else {"step": 1})
            if not getattr(store.loosened(slot).get("step"), "is_cpu", True):
                return False
        if rule.counts_steps and clocks is not None and "step" in clocks.shown:  # Attached already.
            clocks.show_reached(reached)
            return True
        entry = store.loosened(slot)
        if rule.counts_steps and (clocks is None or count >= steps_in(entry)):
            show(entry, reached)
        if clocks is not None:
            store.set_clocks(slot, clocks)
        return True


def _apart(drafts: list[_Draft]) -> list[list[_Draft]]:
    """Distinct parameters can share memory. Threads would race on those, and torch would not."""
    if len(drafts) > 1:
        reached, tensors = 0, list(map(_TENSOR, drafts))
        starts, sizes = map(Tensor.data_ptr, tensors), map(attrgetter("nbytes"), tensors)
        for start, size in sorted(zip(starts, sizes, strict=True)):
            if start < reached:
                return [[draft] for draft in drafts]
            reached = start + size
    return [drafts] if drafts else []
