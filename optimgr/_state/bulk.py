"""Copying the state of many parameters out of the store and into it, in a few transfers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimgr._arena import ledger
from optimgr._columns import Ints, split_by
from optimgr._copying import cloned
from optimgr._kernels.devices import CPU
from optimgr._kernels.layout import Layout
from optimgr._optimizers.rule import Entry
from optimgr._state.entries import conforming, is_small
from optimgr._state.packing import HAS, HOW_MANY, RANK, has_plain_counts
from optimgr._state.state_store import StateStore


def copies_of(store: StateStore, slots: Ints, *, on_host: bool = False) -> list[Entry]:
    """Each slot's state, copied, with the store left as it is. `on_host` takes no device memory.

    Small tensors that are alike are views of one allocation, which a file holds as one record.
    `step` is a number or a tensor by the rule, whichever form the state is in now.
    """
    columns, copies = store.table.columns, list[Entry]({} for _ in range(len(slots)))
    planes = columns.planes[slots].astype(np.int64)
    packed, loose = np.flatnonzero(planes), np.flatnonzero(planes == 0)
    kinds = columns.layout[slots[packed]].astype(np.int64) * len(HOW_MANY) + planes[packed]
    for _, picked in split_by(kinds):
        alike = packed[picked]
        _read_packed(store, slots[alike], [copies[i] for i in alike.tolist()], on_host)
    originals = [store.peek(slot) for slot in slots[loose].tolist()]
    for i, copy in zip(loose.tolist(), _copy_loose(store, originals, on_host), strict=True):
        copies[i] = copy
    return copies


def _read_packed(store: StateStore, slots: Ints, into: list[Entry], on_host: bool) -> None:
    """For slots that have the same layout and planes."""
    columns, layout = store.table.columns, store.table.layout_of(slots[0])
    keys = store.packer.keys(int(columns.planes[slots[0]]))
    pitch, count = ledger.pitch_of(layout.nbytes, layout.device), len(slots) * len(keys)
    device = CPU if on_host else layout.device
    flat = torch.empty(count * pitch, dtype=torch.uint8, device=device)
    strides = pitch // layout.dtype.itemsize, *(layout.strides or ())
    planes = iter(flat.view(layout.dtype).as_strided((count, *layout.shape), strides).unbind())
    for key, values in _counts(store, slots, device).items():
        for entry, value in zip(into, values, strict=True):
            entry[key] = value
    for entry in into:
        entry.update(zip(keys, planes, strict=False))
    if device == layout.device:
        sizes = np.full(len(slots), len(keys) * pitch, np.int64)
        store.packer.arena.read(columns.block[slots], sizes, flat)
        return
    for slot, entry in zip(slots.tolist(), into, strict=True):
        for key, view in store.packer.plane_views(slot).items():
            entry[key].copy_(view)


def _counts(store: StateStore, slots: Ints, device: torch.device) -> dict[str, Sequence[Any]]:
    """The step counts and scalars of packed state, by key."""
    rule, steps = store.table.rule, store.table.columns.clock[slots]
    if rule.saves_numbers or not rule.counts_steps:
        return {"step": steps.tolist()} if rule.counts_steps else {}
    scalars = {key: store.packer.scalars[slots, i] for i, key in enumerate(rule.scalar_keys)}
    like, counts = rule.new_count(0, {}, device), {"step": steps, **scalars}
    return {key: torch.from_numpy(values).to(like).unbind() for key, values in counts.items()}


def _copy_loose(store: StateStore, originals: list[Entry], on_host: bool) -> list[Entry]:
    rule = store.table.rule
    device = "cpu" if on_host else None
    if not rule.stock:  # Another class may rely on each tensor having a storage to itself.
        return [cloned(entry, device) for entry in originals]
    copies, alike = [dict(entry) for entry in originals], defaultdict(list)
    for entry in copies:
        for key, value in entry.items():
            if key == "step" and rule.saves_numbers:
                entry[key] = int(count) if (count := float(value)).is_integer() else count
            elif (
                not on_host and type(value) is Tensor and is_small(value) and value.is_contiguous()
            ):
                alike[value.shape, value.dtype, value.device].append((entry, key))
            else:
                entry[key] = cloned(value, device)
    for places in alike.values():
        stacked = torch.stack([entry[key].detach() for entry, key in places])
        for (entry, key), view in zip(places, stacked.unbind(), strict=True):
            entry[key] = view
    return copies


class Delivery:
    """State that goes straight into new blocks of the arena, before it is any slot's."""

    def __init__(self, store: StateStore) -> None:
        self._store, self._backends, self._rule = store, store.backends, store.table.rule
        self._bits = {plane.key: 1 << bit for bit, plane in enumerate(self._rule.planes)}
        self._accepted: dict[tuple[Layout, int], list[tuple[Tensor, Entry]]] = defaultdict(list)
        self._written: list[tuple[Sequence[Tensor], Ints, int, Ints, Sequence[Entry]]] = []

    def offer(self, tensor: Tensor, entry: Entry, group: Mapping[str, Any]) -> bool:
        """Accept `entry` for `tensor` if packing it loses nothing. It is only ever read."""
        if not self._backends.packs or group.get("capturable") or group.get("differentiable"):
            return False
        layout, planes = Layout.of(tensor), 0
        for key, value in entry.items():
            if key in self._bits and type(value) is Tensor and value.dtype == layout.dtype:
                planes |= self._bits[key]
            elif not (self._rule.counts_steps and key in ("step", *self._rule.scalar_keys)):
                return False
        if not has_plain_counts(entry, self._rule):
            return False
        if (layout, planes) not in self._accepted:
            size = ledger.pitch_of(layout.nbytes, layout.device) * HOW_MANY[planes]
            small = 0 < size <= ledger.LARGEST_BLOCK
            if not (small and (lane := layout.lane) and self._backends.get(lane)):
                return False
        self._accepted[layout, planes].append((tensor, entry))
        return True

    def write(self) -> None:
        """Allocate and fill the blocks. After this, call `commit` or `cancel`."""
        arena = self._store.packer.arena
        for (layout, planes), accepted in self._accepted.items():
            tensors, entries = zip(*accepted, strict=True)
            clocks = np.array([int(entry.get("step", 1)) for entry in entries], np.int64)
            pitch = ledger.pitch_of(layout.nbytes, layout.device)
            sizes = np.full(len(entries), pitch * HOW_MANY[planes], np.int64)
            blocks = arena.allocate(sizes, layout.device)
            self._written.append((tensors, blocks, planes, clocks, entries))
            for bit, plane in enumerate(self._rule.planes):
                if HAS[bit, planes]:
                    sources = [conforming(entry[plane.key], layout) for entry in entries]
                    starts = np.full(len(blocks), RANK[bit, planes] * pitch, np.int64)
                    arena.write(blocks, starts, sources)

    def cancel(self) -> None:
        for _, blocks, *_ in self._written:
            self._store.packer.arena.free(blocks)

    def commit(self) -> None:
        """For when every accepted tensor has a slot, with its present layout and no state."""
        for tensors, blocks, planes, clocks, entries in self._written:
            slots = self._store.table.slots_of(tensors)
            self._store.packer.commit(slots, blocks, np.full(len(slots), planes), clocks)
            self._store.packer.take_scalars(slots, entries)
