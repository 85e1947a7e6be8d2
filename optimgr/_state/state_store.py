"""All state of one optimizer, by slot, whichever form it is in."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from optimgr._arena import ledger
from optimgr._columns import Ints, split_by
from optimgr._copying import tensors_in
from optimgr._errors import warn
from optimgr._guard import Guard
from optimgr._kernels.devices import unless_out_of_memory
from optimgr._kernels.layout import Layout, is_one_stretch
from optimgr._kernels.routing import Backends
from optimgr._native.pages import move_to_huge_pages
from optimgr._native.tensors import is_unobserved
from optimgr._optimizers.known import rule_for
from optimgr._optimizers.rule import Entry, Group, Rule
from optimgr._regions import Region, coverage
from optimgr._state import entries
from optimgr._state.clocks import Clocks
from optimgr._state.gathering import Gatherer
from optimgr._state.joint import JointState
from optimgr._state.mapping import StateMapping
from optimgr._state.packing import Packer
from optimgr._state.param_state import ParamState, Pending
from optimgr._table import ParamTable

_PACKED_AT_ONCE = 4096  # Entries are let go batch by batch, so state is never held twice.
_LONG_ROW = 128  # Elements. Rows that share clocks are stepped one by one, which slows short ones.
Stores: TypeAlias = Sequence["StateStore"]  # One for each optimizer of a manager.
_LIVE: "weakref.WeakValueDictionary[int, StateStore]" = weakref.WeakValueDictionary()


def stores_in_use() -> "list[StateStore]":
    """Of all managers in this process."""
    stores = filter(None, (each() for each in _LIVE.valuerefs()))  # Threads may add to it.
    return [s for s in stores if not s.table.is_closed and s.table.optimizer is not None]


def owner_of(tensor: Tensor, besides: ParamTable | None = None) -> "StateStore | None":
    """That of a manager which has the tensor."""
    for store in stores_in_use():
        if store.table.slot_of(tensor) and store.table is not besides:
            return store
    return None


class StateStore:
    def __init__(
        self, table: ParamTable, backends: Backends, guard: Guard, *, auto_compact: bool
    ) -> None:
        self.table, self.backends, self.guard = table, backends, guard
        self.auto_compact = auto_compact
        self.offloaded: dict[int, tuple[str, ...]] = {}  # By slot, as in `ParamState`.
        self.dropped = 0  # Slots, since `memory.tidy` last ran.
        self.roomy = WeakTensorKeyDictionary()  # Tensors, managed or not, that may have spare rows.
        self._clocks: dict[int, Clocks] = {}
        self._take_over()
        _LIVE[id(self)] = self

    # Taking and giving up `optimizer.state`

    def _take_over(self) -> None:
        table = self.table
        self.packer, self.gatherer = Packer(table, self.backends), Gatherer()
        self.mapping: Any = table.optimizer.state
        self.loose: dict[Any, Entry] = self.mapping
        if self.backends.packs:
            self.loose = defaultdict(dict, self.mapping.items())
            self._interpose()
        elif table.nest.has_state_apart:
            self.loose = JointState(self.mapping, table.nest)  # type: ignore[assignment]

    def _interpose(self) -> None:
        self.mapping = StateMapping(self.loose, self._clocks, self.table, self.packer, self.guard)
        self.table.optimizer.state = self.mapping

    def adopt(self) -> None:
        """For when `optimizer.state` was replaced, as `load_state_dict` does."""
        if isinstance(self.mapping, StateMapping):
            if self.mapping.on_lending is not None:
                self.dissolve()
            old, self.mapping = weakref.ref(self.mapping), None
            self.mapping = old()
            self.dissolve()  # If someone still holds it.
        self.offloaded.clear()
        self._take_over()

    def dissolve(self) -> None:
        if isinstance(self.mapping, StateMapping):
            self.mapping.dissolve()

    def on_lending(self, note: Callable[[int, Entry], None] | None) -> None:
        """Have `note` see each packed entry before anyone else can."""
        if isinstance(self.mapping, StateMapping):
            self.mapping.on_lending = note

    # Reading one parameter's state. None of this changes what the state stands for.

    def entry(self, slot: int) -> Entry:
        """The live state, made loose. Without any, an empty dict that belongs to nothing."""
        if (clocks := self._clocks.get(slot)) is not None:
            clocks.catch_up()
        packed = self.table.columns.planes[slot]
        return self.mapping.lend(slot) if packed else self.loose.get(self.table.tensors[slot], {})

    def peek(self, slot: int) -> Entry:
        """The state for reading at once, left in the form it has."""
        return self.packer.views(slot) if self.table.columns.planes[slot] else self.entry(slot)

    def take(self, slot: int) -> ParamState:
        """For reading at once."""
        cells, offloaded = self.table.frozen_cells.get(slot), self.offloaded.get(slot, ())
        return ParamState(self.peek(slot), self.clocks(slot), cells, offloaded, self.pending(slot))

    def pending(self, slot: int) -> Pending:
        return Pending.of(self.table.tensors[slot], self.table.restrictions.get(slot))

    def clocks(self, slot: int, *, looking: bool = False) -> Clocks | None:
        """The slot's clocks by cell, if it has any."""
        return (held := self.held_clocks(slot, looking=looking)) and held.by_cell()

    def has_clocks(self, slot: int) -> bool:
        return self.held_clocks(slot) is not None

    def held_clocks(self, slot: int, *, looking: bool = False) -> Clocks | None:
        """As they are kept, after what the user did to the entry."""
        if (clocks := self._clocks.get(slot)) is None:
            return None
        entry = self.loose.get(tensor := self.table.tensors[slot])
        if not (entry and clocks.describes(entry)):
            if not looking:  # The entry may only be away for a moment.
                del self._clocks[slot]
            if entry and clocks.by_cell().differ:
                warn(
                    f"The state of {self.table.describe(tensor)} was replaced, so its elements, "
                    "whose step counts differed, now share one. To keep them, save and load "
                    "through the manager."
                )
            return None
        clocks.entry = entry
        clocks.take_assignments()
        return clocks

    def all_clocks(self, *, on_host: bool = False) -> dict[int, Clocks]:
        return {s: (c.on_host() if on_host else c).by_cell() for s, c in self._all_held()}

    def all_held_clocks(self) -> dict[int, Clocks]:
        """As they are kept, with entries that are up to date."""
        for clocks in (found := dict(self._all_held())).values():
            clocks.catch_up()
        return found

    def _all_held(self) -> Iterator[tuple[int, Clocks]]:
        for slot in filter(self.table.columns.group.__getitem__, list(self._clocks)):
            if held := self.held_clocks(slot, looking=True):
                yield slot, held

    def grids(self) -> Iterator[Tensor]:
        """The memory that clocks take."""
        return (grid for _, held in self._all_held() for grid in held.all_grids)

    def grids_of(self, slot: int) -> list[Tensor]:
        held = self.held_clocks(slot, looking=True)
        return held.all_grids if held else []

    def had_uneven_clocks(self, slot: int) -> bool:
        """Whatever has become of its entry since."""
        return slot in self._clocks and self._clocks[slot].by_cell().differ

    # Allocating items of state, which `amend` puts in place

    def suited(self, slot: int, group: Group) -> Entry:
        """What existing state lacks under a group's options, as after `amsgrad=True`."""
        rule, planes = self.table.rule, int(self.table.columns.planes[slot])
        if planes and not rule.needed(group) & ~planes:
            return {}
        return entries.suited(self.entry(slot), self.table.tensors[slot], group, rule)

    def on_host(self, slot: int) -> Entry:
        return {} if self.table.tensors[slot].is_cpu else entries.on_host(self.entry(slot))

    def on_device(self, slot: int) -> Entry:
        """What was offloaded."""
        keys, device = self.offloaded.get(slot, ()), self.table.tensors[slot].device
        entry = self.entry(slot) if keys else {}
        return entries.on_device({key: entry[key] for key in keys if key in entry}, device)

    # Changing. Only those that loosen, open or convert can fail, and they then lose nothing.

    def amend(self, slot: int, items: Entry, offloaded: tuple[str, ...] | None = None) -> Entry:
        """Add to loose state or replace some of it, in the dict that it has."""
        clocks, entry = self.held_clocks(slot), self.loose.setdefault(self.table.tensors[slot], {})
        entry.update(items)
        self.loose[self.table.tensors[slot]] = entry  # See `JointState`.
        if clocks is not None:
            clocks.attach(entry)
        if offloaded:
            self.offloaded[slot], self.dropped = offloaded, self.dropped + 1
        elif offloaded is not None:
            self.offloaded.pop(slot, None)
        return entry

    def set_clocks(self, slot: int, clocks: Clocks) -> None:
        """They are kept if they say more than the entry does."""
        if (clocks.ticks.ndim or clocks.resting) and (entry := self.loosened(slot)):
            clocks.attach(entry)
            clocks.behind = self._clocks.get(slot, clocks).behind
            self._clocks[slot] = clocks
            self.table.mark_regional([slot])

    def set_clocks_ahead(self, slot: int, clocks: Clocks) -> None:
        """For those that a device advances. The entry catches up when someone looks at it."""
        self.set_clocks(slot, clocks)
        clocks.behind = bool(clocks.shown)
        if not isinstance(self.mapping, StateMapping):
            self._interpose()
        if clocks.is_watched(self.loose, self.table.tensors[slot]):
            clocks.catch_up()

    def loosened(self, slot: int) -> Entry:
        """The live entry, in memory of its own. A lasting loan would pin its chunk.

        Where the slot has clocks, its counts may be behind them.
        """
        if self.table.columns.planes.item(slot):
            state = self.take(slot).copy()
            self.drop(np.array([slot]))
            self.put(slot, state)
        return self.loose.get(self.table.tensors[slot], {})

    # What the next three return goes back through `set_clocks`. It may be the store's own clocks,
    # which are attached to the entry, and have to be `reopened` before anything is added.

    def open_unfrozen(self, slot: int, frozen: Tensor) -> Clocks | None:
        """One clock for all that is not `frozen`, if one will do."""
        held = self.held_clocks(slot)
        if held and held.resting and held.resting[0] is frozen:
            return held
        if held and held.uneven_outside is frozen:
            return None
        before = held or Clocks.of(self.entry(slot), self.table.tensors[slot], self.table.rule)
        if (split := before.by_cell().split(frozen)) is None:
            before.uneven_outside = frozen
        return split

    def open_columns(self, slot: int, depth: int = 0) -> Clocks | None:
        """Clocks of one row for all, at least `depth` deep within it, if they will do."""
        held, tensor = self.held_clocks(slot), self.table.tensors[slot]
        if held and held.rows and depth <= held.ticks.ndim:
            return held
        if (held and (held.resting or held.rows_differ)) or tensor.shape[1:].numel() < _LONG_ROW:
            return None
        if held is None:
            before = Clocks.of(self.loosened(slot), tensor, self.table.rule) if depth else None
        elif (before := held if held.rows else held.by_column()) is None:
            held.rows_differ = True
        return before and attrs.evolve(before.deepened(tensor.shape[1:], depth), rows=len(tensor))

    def open_cells(self, slot: int, depth: int) -> Clocks:
        """Clocks at least `depth` deep."""
        if (before := self.clocks(slot)) and depth <= before.ticks.ndim:
            return before
        tensor, entry = self.table.tensors[slot], self.loosened(slot)
        before = before or Clocks.of(entry, tensor, self.table.rule)
        if not depth:
            return before
        clocks = before.deepened(tensor.shape, depth)
        for large in filter(is_one_stretch, (tensor, clocks.ticks, *tensors_in(entry))):
            move_to_huge_pages(large)
        return clocks

    @torch.no_grad()
    def restart_cells(self, slot: int, region: Region, clocks: Clocks, is_oldest: bool) -> None:
        """Make a region's state as newly built. Unless it `is_oldest`, no other cell is read.

        With clocks by column, it is a region of one row, and stands for that of each.
        """
        rule, group, entry = self.table.rule, self.table.options_of(slot), self.loosened(slot)
        for key, value in entry.items():
            if rule.is_plane(key, value, self.table.tensors[slot].shape):
                plane = value.movedim(0, -1) if clocks.rows else value
                region.write(plane, rule.fresh_value(key, group, value.dtype))
        for grid in clocks.grids:
            region.write(grid, 0)
        if is_oldest and not clocks.recount(entry):
            self._start_over(slot)
        else:
            self.set_clocks(slot, clocks)

    def after_cut(self, slot: int, took_oldest: bool) -> None:
        """Forget what only the cells that have gone had."""
        if (cells := self.table.frozen_cells.get(slot)) is not None and not cells.any():
            self.table.set_frozen_cells(slot, None)
        if not took_oldest:
            return
        if (clocks := self._clocks.get(slot)) is not None and clocks.recount(clocks.entry):
            clocks.attach(clocks.entry)
        else:
            self._start_over(slot)

    def _start_over(self, slot: int) -> None:
        self.drop(slots := np.array([slot]))
        self.begin(slots)

    def put(self, slot: int, state: ParamState) -> None:
        """For a slot whose state was dropped, or is this entry. Nothing else may keep `state`."""
        table, tensor = self.table, self.table.tensors[slot]
        if state.entry:
            self.loose[tensor] = state.entry
            if state.offloaded:
                self.offloaded[slot] = state.offloaded
        if state.clocks is not None:
            self.set_clocks(slot, state.clocks)
        table.set_frozen_cells(slot, state.frozen_cells)
        if state.pending is not None:
            self.put_pending(slot, state.pending)

    def put_pending(self, slot: int, pending: Pending) -> None:
        table, tensor = self.table, self.table.tensors[slot]
        tensor.grad = pending.grad
        if pending.restrictions is not None:
            table.restrict(slot, pending.restrictions, instead=True)
        if pending.covered is not None:
            coverage.limit(tensor, pending.covered)
            table.mark_regional([slot])

    def convert(self, slot: int) -> None:
        """Give state the dtype, device and strides that its parameter has now."""
        table, tensor, entry = self.table, self.table.tensors[slot], self.entry(slot)
        old, new = table.layout_of(slot), Layout.of(tensor)
        state = self.take(slot).moved(old, new, table.rule)
        moved, group = old.device != new.device, table.options_of(slot)
        items = entries.suited(state.entry, tensor, group, table.rule) if moved else {}
        if entry:
            entry.update(state.entry | items)
            self.loose[tensor] = entry
        table.note_layout(slot)
        table.set_frozen_cells(slot, state.frozen_cells)
        if state.clocks is not None:
            self.set_clocks(slot, state.clocks)

    def drop(self, slots: Ints) -> None:
        self.packer.release(slots)
        self.dropped += len(slots)
        if self.loose or self._clocks or self.offloaded:
            for slot in slots.tolist():
                self.loose.pop(self.table.tensors[slot], None)
                self._clocks.pop(slot, None)
                self.offloaded.pop(slot, None)

    def drop_strangers(self) -> None:
        """Drop the state of tensors that no group lists."""
        for key in [k for k in self.loose if isinstance(k, Tensor) and not self.table.slot_of(k)]:
            del self.loose[key]

    def begin(self, slots: Ints) -> None:
        """Give slots without state what a newly built optimizer would have for them."""
        table = self.table
        if table.rule.eager:
            self._begin(self.loose, table.rule, slots)
        for inner in table.nest.inner.values():
            if (rule := rule_for(type(inner))).eager:
                self._begin(inner.state, rule, slots)
        self.begin_outer(slots)

    def begin_outer(self, slots: Ints) -> None:
        """A wrapper may need what it makes as it adds a group even to load a checkpoint."""
        for record, members in self.table.by_group(slots) if self.table.nest else ():
            self.table.nest.begin(self.table.tensors_at(members), record.options)

    def _begin(self, state: dict[Any, Entry], rule: Rule, slots: Ints) -> None:
        table = self.table
        with suppress(RuntimeError, MemoryError):  # The next step makes whatever is missing.
            for slot, tensor in zip(slots.tolist(), table.tensors_at(slots), strict=True):
                if not state.get(tensor) and not table.columns.planes[slot]:
                    state[tensor] = entries.missing({}, tensor, table.options_of(slot), rule)

    def pack(self, slots: Ints, *, even_if_observed: bool = False) -> None:
        """Pack the small loose state among `slots`, where a kernel can step it."""
        if not (self.backends.packs and self.loose):
            return
        layouts, kinds = self.table.layouts, self.table.columns.layout[slots]
        small = layouts.nbytes[kinds] <= ledger.LARGEST_BLOCK
        for index, picked in split_by(layouts.lane[kinds] * small):
            lane = layouts.lanes[index]
            found = [s for s in slots[picked].tolist() if self.table.tensors[s] in self.loose]
            if found and lane is not None and self.backends.get(lane):
                with unless_out_of_memory():  # Loose state serves too.
                    for start in range(0, len(found), _PACKED_AT_ONCE):
                        self._pack(found[start : start + _PACKED_AT_ONCE], even_if_observed)

    def _pack(self, candidates: list[int], even_if_observed: bool) -> None:
        def planes_of(slot: int) -> int:
            tensor, group = self.table.tensors[slot], self.table.options_of(slot)
            fixed = slot in self._clocks or group.get("capturable") or group.get("differentiable")
            free = not fixed and (even_if_observed or is_unobserved(self.loose, tensor))
            return self.packer.planes_of(slot, self.loose[tensor]) if free else 0

        slots, planes = np.array(candidates), np.array(list(map(planes_of, candidates)))
        if (fit := (planes != 0) & self.packer.are_small(slots, planes)).any():
            tensors = self.table.tensors_at(slots[fit])
            self.packer.pack(slots[fit], [self.loose[tensor] for tensor in tensors], planes[fit])
            for tensor in tensors:
                del self.loose[tensor]
