"""Finding or making the state that one kernel launch steps."""

from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError
from optimgr._kernels.layout import require_memory
from optimgr._kernels.tables import COUNT, FRESH, SCALARS, STATE, STEP, WIDE
from optimgr._native.tensors import increment_versions
from optimgr._optimizers.rule import Entry
from optimgr._state import entries
from optimgr._state.numbers import is_wide, number_in, show_each, steps_in, tick
from optimgr._state.state_store import StateStore
from optimgr._table import ParamTable

_NONE: Ints = np.zeros(0, np.int64)


class Binding:
    """Fills in the state and step of the spans whose slots lack the `needed` planes, packed.

    A caller that knows them all to be too large for packing passes their positions as `loose`.
    New state and step counts take effect with `commit`, after the launch. Otherwise call `cancel`.
    """

    def __init__(
        self, store: StateStore, slots: Ints, needed: Ints, spans: Ints, loose: Ints | None
    ) -> None:
        self._store, packer, fresh = store, store.packer, _NONE
        if loose is None:
            fresh, loose = _sort_out(store, slots, needed, spans)
        self._loose, self._at, self._counts = slots[loose].tolist(), loose, list[int]()
        self._planes: list[Any] = []
        self._changes: dict[int, Entry] = {}
        if self._loose:
            self._bind_loose(needed[loose].tolist(), spans)
        self._fresh, self._needed = slots[fresh], needed[fresh]
        self._blocks = packer.allocate(self._fresh, self._needed) if len(fresh) else fresh
        if len(fresh):
            spans[STATE:COUNT, fresh] = packer.addresses(self._fresh, self._blocks, self._needed)
            spans[STEP, fresh] = spans[FRESH, fresh] = 1

    def commit(self, spans: Ints) -> None:
        store, rule = self._store, self._store.table.rule
        if len(self._blocks):
            store.packer.commit(self._fresh, self._blocks, self._needed, 1)
            self._blocks = self._blocks[:0]
        for slot, change in self._changes.items():
            store.amend(slot, change)
        if self._loose:
            increment_versions(self._planes)
            held = list(map(store.entry, self._loose))
            if rule.counts_steps:
                tick(held, self._counts)
            for row, key in enumerate(rule.scalar_keys, SCALARS):
                show_each(held, key, spans.view(np.float64)[row][self._at].tolist())

    def cancel(self) -> None:
        """It does nothing after `commit`."""
        self._store.packer.arena.free(self._blocks)

    def _bind_loose(self, needed: list[int], spans: Ints) -> None:
        """Large tensors have emptied the caches by now, so lists are quicker here than numpy."""
        rule, at = self._store.table.rule, self._at
        held = list(map(self._store.entry, self._loose))
        addresses = iter(self._find_planes(held, needed))
        taken = steps_in if rule.counts_steps else rule.steps_taken
        spans[STEP][at] = self._counts = [taken(entry) + 1 for entry in held]
        bits = range(COUNT - STATE)
        listed = [next(addresses) if need >> bit & 1 else 0 for need in needed for bit in bits]
        for bit in bits:
            spans[STATE + bit][at] = listed[bit :: len(bits)]
        for row, key in enumerate(rule.scalar_keys, SCALARS):
            scalars = [entry[key] for entry in self._as_changed(held)]
            spans.view(np.float64)[row][at] = list(map(number_in, scalars))
            spans[WIDE][at] = list(map(is_wide, scalars))

    def _find_planes(self, held: list[Entry], needed: list[int]) -> list[int]:
        """Their addresses. What is missing or unfit is made, and waits among the changes."""
        table, slots = self._store.table, self._loose
        wanted = list(map(table.rule.keys_by_need.__getitem__, needed))
        places = [(i, key) for i, (keys, _) in enumerate(wanted) for key in keys]
        self._planes = [held[i].get(key) for i, key in places]
        owners = np.array([slots[i] for i, _ in places], np.int64)
        addresses: list[int] = table.locate(owners, self._planes).tolist()
        unfit = {i for i, (_, keys) in enumerate(wanted) if not keys <= held[i].keys()}
        if unfit or -1 in addresses:
            unfit.update(i for (i, _), found in zip(places, addresses, strict=True) if found < 0)
            self._changes = {slots[i]: lacking(table, slots[i], held[i], needed[i]) for i in unfit}
            changed = self._as_changed(held)
            self._planes = [changed[i][key] for i, key in places]
            return [plane.data_ptr() for plane in self._planes]
        return addresses

    def _as_changed(self, held: list[Entry]) -> list[Entry]:
        pairs = zip(self._loose, held, strict=True)
        return [entry | self._changes.get(slot, {}) for slot, entry in pairs]


def lacking(table: ParamTable, slot: int, entry: Entry, needed: int) -> Entry:
    """What loose state needs added or replaced before a kernel can step it."""
    rule, layout = table.rule, table.layout_of(slot)
    planes, everything = rule.keys_by_need[needed]
    if entry.keys() == everything and all(map(layout.holds, map(entry.get, planes))):
        return {}
    tensor = table.tensors[slot]
    change = entries.missing(entry, tensor, table.options_of(slot), rule, needed)
    for key in (plane.key for plane in rule.planes if entry.get(plane.key) is not None):
        if not isinstance(value := entry[key], Tensor) or value.shape != layout.shape:
            raise ConflictError(
                f"The state {key!r} of {table.describe(tensor)} is not a tensor of its shape, "
                f"{tuple(layout.shape)}. Assign one that is, or call reset_state()."
            )
        require_memory(value, lambda _: f"the state of {table.describe(tensor)}")
        if not layout.fits(value):
            change[key] = entries.relaid(value, layout)
    return change


def _sort_out(store: StateStore, slots: Ints, needed: Ints, spans: Ints) -> tuple[Ints, Ints]:
    """Pack what can be. Returns the positions that need a new block, and those that stay loose."""
    planes, tensors, packer = store.table.columns.planes, store.table.tensors, store.packer
    waiting = (needed & ~planes[slots]).nonzero()[0]
    fresh = packer.are_small(slots[waiting], needed[waiting])
    if store.loose and np.count_nonzero(fresh):
        small = waiting[fresh]
        store.pack(slots[small])
        packer.describe(slots[small], spans, small)
        fresh[fresh] = [tensors[slot] not in store.loose for slot in slots[small].tolist()]
    held = planes[slots[waiting]]
    fresh &= held == 0
    return waiting[fresh], waiting[~fresh & (needed[waiting] & ~held != 0)]
