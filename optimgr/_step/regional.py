"""Regions and sparse gradients through the kernels: one launch per device and dtype."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimgr._kernels.devices import unless_out_of_memory
from optimgr._kernels.layout import is_one_stretch
from optimgr._kernels.tables import Backend, Clock, Lane, OutOfRange, Reached, Touch
from optimgr._native.tensors import increment_versions
from optimgr._optimizers.rule import Entry, Reading
from optimgr._regions import padded
from optimgr._state import Clocks, StateStore, binding, is_wide, number_in, show, steps_in
from optimgr._step import warming
from optimgr._step.overflow import Overflow
from optimgr._step.touching import Given, stray_index

_STATELESS = Clock()


class _Draft(NamedTuple):
    """A touch, and what the store is to be told once it has run."""

    touch: Touch
    slot: int
    change: Entry | None = None  # None if it keeps no state.
    clocks: Clocks | None = None


class Launches:
    """Gathers the tensors of one step, and allocates all that they need."""

    def __init__(
        self, store: StateStore, reading: Reading | None, overflow: Overflow | None
    ) -> None:
        self._overflow = overflow
        self._store, self._table, self._rule = store, store.table, store.table.rule
        self._reading, self._needed = reading, [] if reading is None else reading.needed.tolist()
        self._drafts: dict[Lane, list[_Draft]] = defaultdict(list)
        self._lanes: dict[tuple[int, int], Lane | None] = {}
        self._backends: dict[Lane, Backend] = {}

    def lane_for(self, slot: int) -> Lane | None:
        """None if no kernel can step its regions."""
        key, layout = self._table.columns.group.item(slot), self._table.columns.layout.item(slot)
        if (key, layout) not in self._lanes:
            layouts = self._table.layouts
            lane = layouts.lanes[layouts.lane[layout]]
            fit = self._needed and self._needed[key] >= 0 and layouts.is_contiguous[layout]
            self._lanes[key, layout] = None
            if fit and lane and (backend := self._store.backends.get(lane, regional=True)):
                self._lanes[key, layout], self._backends[lane] = lane, backend
        return self._lanes[key, layout]

    def add(self, lane: Lane, slot: int, given: Given, *, as_stock: bool) -> None:
        """`as_stock` keeps one count for the tensor, as torch's sparse steps do."""
        key = self._table.columns.group.item(slot)
        tensor, depth, needed = self._table.tensors[slot], given.depth, self._needed[key]
        values = [_raw(each, tensor) for each in given.values]
        dense = None if given.dense is None else _raw(given.dense, tensor)
        frozen = None if given.frozen is None else given.frozen.contiguous()
        skip = None if self._overflow is None else self._overflow.flag_on(tensor.device)
        where = given.index, given.windows, values, dense, given.allowed, frozen
        if not needed:
            touch = Touch(tensor, key, (), depth, *where, (), _STATELESS, False, skip)
            return self._drafts[lane].append(_Draft(touch, slot))
        store, rule, clocks = self._store, self._rule, None
        change = binding.lacking(self._table, slot, entry := store.loosened(slot), needed)
        state = entry | change
        if given.is_whole and given.frozen is None:
            clocks = store.open_columns(slot)
        elif given.is_whole and given.frozen is not None and skip is None:
            clocks = store.open_unfrozen(slot, given.frozen)
        if clocks is None and not as_stock and (depth or store.has_clocks(slot)):
            clocks = store.open_cells(slot, depth, to_add=bool(change or rule.scalars))[1]
        planes, grids = [state.get(plane.key) for plane in rule.planes], []
        wide = any(is_wide(state[name]) for name in rule.scalar_keys)
        if clocks is None:
            by_column = False
            count = steps_in(entry) if rule.counts_steps else rule.steps_taken(entry)
            clock = Clock(count, [number_in(state[name]) for name in rule.scalar_keys], wide)
        else:
            grids = [clocks.ticks, *(_grid(clocks, name, wide) for name in rule.scalar_keys)]
            by_column = clocks.rows > 0
            clock, depth = Clock(wide=wide), max(depth, clocks.ticks.ndim + by_column)
            if not clocks.ticks.ndim:
                count, scalars, grids = int(grids[0]), list(map(float, grids[1:])), []
                clock = Clock(count, scalars, wide, fresh=count == 0)
        if self._overflow and not grids:
            self._overflow.rule_out()
        touch = Touch(tensor, key, planes, depth, *where, grids, clock, by_column, skip)
        return self._drafts[lane].append(_Draft(touch, slot, change, clocks))

    def plan(self) -> Iterator[Callable[[], None]]:
        for lane, everyone in self._drafts.items():
            backend = self._backends[lane]
            for drafts in _apart(everyone):
                assert self._reading is not None
                touches, options = [draft.touch for draft in drafts], self._reading.options
                if self._table.warmups:
                    slots = np.array([draft.slot for draft in drafts])
                    options, rows = warming.in_kernels(self._table, slots, options)
                    touches = [
                        t._replace(group=row) for t, row in zip(touches, rows.tolist(), strict=True)
                    ]
                try:
                    launch = backend.plan_regions(touches, options, lane)
                except OutOfRange as error:
                    raise stray_index(self._table, touches[error.args[0]].tensor) from None
                yield partial(self._run, launch, drafts)

    def _run(self, launch: Callable[[], Sequence[Reached]], drafts: list[_Draft]) -> None:
        written = (each for draft in drafts for each in (draft.touch.tensor, *draft.touch.planes))
        increment_versions([each for each in written if each is not None])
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
        if clocks is not None and "step" in clocks.shown:  # They are the store's own.
            clocks.show_count(count)
            return True
        entry, reached = store.loosened(slot), dict(zip(rule.scalar_keys, scalars, strict=False))
        if clocks is not None and not touch.grids:
            clocks.assign({**reached, "step": count if rule.counts_steps else 1})
            if not getattr(entry.get("step"), "is_cpu", True):
                return False
        if rule.counts_steps and (clocks is None or count >= steps_in(entry)):
            show(entry, {**reached, "step": count})
        if clocks is not None:
            store.set_clocks(slot, clocks)
        return True


def _raw(values: Tensor, tensor: Tensor) -> Tensor:
    """The values in one stretch of memory, on the tensor's device and in its dtype."""
    if is_one_stretch(values) and values.dtype is tensor.dtype and values.device == tensor.device:
        return values
    raw = torch.empty(values.shape, dtype=tensor.dtype, device=tensor.device)
    return raw.copy_(values.detach())


def _grid(clocks: Clocks, key: str, wide: bool) -> Tensor:
    """A scalar's grid as kernels take it. Without one, no cell has taken a step."""
    ticks, dtype = clocks.ticks, torch.float64 if wide else torch.float32
    grid = clocks.scalars.get(key)
    if grid is None or (grid.dtype, grid.shape) != (dtype, ticks.shape) or not grid.is_contiguous():
        with torch.inference_mode(False):
            clocks.scalars[key] = torch.zeros_like(ticks, dtype=dtype)
        if grid is not None:
            clocks.scalars[key].copy_(padded(grid, ticks.ndim))
    return clocks.scalars[key]


def _apart(drafts: list[_Draft]) -> list[list[_Draft]]:
    """Distinct parameters can share memory. Threads would race on those, and torch would not."""
    reached, tensors = 0, (draft.touch.tensor for draft in drafts)
    for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors):
        if start < reached:
            return [[draft] for draft in drafts]
        reached = start + size
    return [drafts]
