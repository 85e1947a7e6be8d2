"""The parameters as they were when a block began, with state that the block cannot change."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from optimgr._copying import cloned, mapped
from optimgr._kernels.layout import PLAIN_TYPES
from optimgr._optimizers.rule import Entry
from optimgr._state import ParamState, StateStore, Stores, owner_of, stores_in_use
from optimgr._surgery.graph import Geometry, storage_of
from optimgr._table import GroupRecord, roster
from optimgr._table.warmups import Progress
from optimgr._verbs.other_managers import has_same_model


class Kept:
    """What one optimizer had. It copies no state, until the block is about to write to some."""

    def __init__(self, store: StateStore) -> None:
        self.store, table = store, store.table
        slots, self.tensors = roster(table)
        self.slots: dict[int, int] = dict(zip(map(id, self.tensors), slots.tolist(), strict=True))
        self.groups, self.records = table.columns.group.copy(), dict(table.groups.by_key)
        self.frozen = set(slots[table.frozen_now(slots)].tolist())
        self.clocks = store.all_held_clocks()
        # Packed state is out of anyone's reach, and comes here once it is lent.
        self.entries: dict[int, Entry] = {}
        for key, entry in list(store.loose.items()):
            if slot := self.slots.get(id(key)):
                self.note(slot, entry)

    def note(self, slot: int, entry: Entry) -> None:
        """It keeps aliases, since `.data` may be assigned."""
        is_flat = self.store.table.rule.stock and not self.store.table.rule.couples_tensors
        if is_flat:
            self.entries[slot] = {k: v.data if type(v) is Tensor else v for k, v in entry.items()}
        else:
            self.entries[slot] = mapped(
                lambda _, v: v.data if type(v) is Tensor else v, dict(entry)
            )
        if "_by_storage" in vars(self):
            self._index(self._by_storage, slot)

    def before_write(self, storage: torch.UntypedStorage) -> None:
        for slot in self._by_storage.pop(storage, ()):
            self.entries[slot] = mapped(
                lambda _, v: cloned(v) if storage_of(v) is storage else v, self.entries[slot]
            )

    @cached_property
    def _by_storage(self) -> dict[Any, list[int]]:
        found: dict[Any, list[int]] = defaultdict(list)
        for slot in self.entries:
            self._index(found, slot)
        return found

    def _index(self, found: dict[Any, list[int]], slot: int) -> None:
        mapped(lambda _, item: found[storage_of(item)].append(slot), self.entries[slot])


@attrs.define(eq=False)
class Source:
    """Without `kept`, it is a parameter of the model that this manager does not have."""

    tensor: Tensor
    geometry: Geometry
    dtype: torch.dtype
    kept: Kept | None = None
    slot: int = 0

    @property
    def store(self) -> StateStore | None:
        return self.kept.store if self.kept else None

    @property
    def record(self) -> GroupRecord | None:
        return self.kept.records[self.kept.groups[self.slot]] if self.kept else None

    @property
    def is_frozen(self) -> bool:
        return self.kept is not None and self.slot in self.kept.frozen

    @property
    def is_another_managers(self) -> bool:
        return self.kept is None and owner_of(self.tensor) is not None

    @property
    def warmup(self) -> Progress:
        return self.store.table.warmups.of(self.slot) if self.store else (0, 0)

    @property
    def frozen_cells(self) -> Tensor | None:
        return self.store.table.frozen_cells.get(self.slot) if self.store else None

    def state(self) -> ParamState:
        """For reading at once."""
        assert self.kept is not None
        store, slot, clocks = self.kept.store, self.slot, self.kept.clocks.get(self.slot)
        is_packed = slot not in self.kept.entries and store.table.columns.planes[slot]
        entry = store.peek(slot) if is_packed else self.kept.entries.get(slot, {})
        return ParamState(entry, clocks and clocks.by_cell(), None, store.offloaded.get(slot, ()))


class Sources:
    """It takes an alias of each tensor, and makes a `Source` only of those that are needed."""

    def __init__(self, stores: Stores) -> None:
        self.kept, table = list(map(Kept, stores)), stores[0].table
        others = (s.table for s in stores_in_use() if s not in stores)
        theirs = (p for other in others if has_same_model(table, other) for p in other.tensors)
        outside = (p for p in (*table.names.outsiders.values(), *theirs) if p is not None)
        tensors = {id(p): p for each in (outside, *(k.tensors for k in self.kept)) for p in each}
        self._tensors = {key: p for key, p in tensors.items() if not nn.parameter.is_lazy(p)}
        self._aliases = {key: p.data for key, p in self._tensors.items()}
        self._made: dict[int, Source | None] = {}
        self._by_storage: dict[torch.UntypedStorage, list[int]] = defaultdict(list)
        for key, alias in self._aliases.items():
            if type(alias) is Tensor and alias.layout is torch.strided:
                self._by_storage[alias.untyped_storage()].append(key)

    def of(self, tensor: Tensor) -> Source | None:
        """None also if its state is for a shape that it had lost before the block."""
        if (key := id(tensor)) in self._aliases and key not in self._made:
            alias, kept = self._aliases[key], next((k for k in self.kept if key in k.slots), None)
            layout = alias if kept is None else kept.store.table.layout_of(kept.slots[key])
            geometry = (
                Geometry(alias.shape, (), 0) if storage_of(alias) is None else Geometry.of(alias)
            )
            source = Source(tensor, geometry, layout.dtype, kept, kept.slots[key] if kept else 0)
            self._made[key] = source if layout.shape == alias.shape else None
        return self._made.get(key)

    def on(self, storage: torch.UntypedStorage) -> list[tuple[Source, int]]:
        """Those that lay in it, each with the size of its elements."""
        keys = (
            k for k in self._by_storage.get(storage, ()) if storage_of(self._aliases[k]) is storage
        )
        found = ((self.of(self._tensors[key]), self._aliases[key].itemsize) for key in keys)
        return [(source, itemsize) for source, itemsize in found if source is not None]

    def has_stayed(self, tensor: Tensor) -> bool:
        """Whether it lies where it did."""
        alias = self._aliases.get(id(tensor))
        is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
        if not is_plain or type(alias) is not Tensor or tensor.is_meta:
            return False
        return tensor.device == alias.device and tensor.is_set_to(alias)

    def before_write(self, storage: torch.UntypedStorage) -> None:
        for each in self.kept:
            each.before_write(storage)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        for each in self.kept:
            each.store.on_lending(each.note)
        try:
            yield
        finally:
            for each in self.kept:
                each.store.on_lending(None)
