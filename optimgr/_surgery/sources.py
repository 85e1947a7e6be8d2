"""The parameters as they were when a block began, with state that the block cannot change."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from optimgr._copying import cloned, mapped
from optimgr._optimizers.rule import Entry
from optimgr._state import Clocks, ParamState, StateStore, Stores, owner_of
from optimgr._surgery.graph import Geometry, Node, storage_of
from optimgr._table import GroupRecord, model as tree, roster
from optimgr._table.warmups import Progress


@attrs.define(eq=False)
class Source:
    """Without a `store`, it is a parameter of the model that this manager does not have."""

    tensor: Tensor
    geometry: Geometry
    dtype: torch.dtype
    name: str | None
    store: StateStore | None = None
    slot: int = 0
    record: GroupRecord | None = None
    is_frozen: bool = False
    entry: Entry | None = None  # None while its state is packed, and so out of anyone's reach.
    clocks: Clocks | None = None

    def is_within(self, node: Node) -> bool:
        """False if its storage was freed or shrunk."""
        shape, strides, offset = self.geometry
        return (
            offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) < node.size
        )

    @property
    def is_another_managers(self) -> bool:
        return self.store is None and owner_of(self.tensor) is not None

    @property
    def warmup(self) -> Progress:
        return self.store.table.warmups.of(self.slot) if self.store else (0, 0)

    @property
    def frozen_cells(self) -> Tensor | None:
        return self.store.table.frozen_cells.get(self.slot) if self.store else None

    def state(self) -> ParamState:
        """For reading at once."""
        assert self.store is not None
        entry = self.store.peek(self.slot) if self.entry is None else self.entry
        offloaded = self.store.offloaded.get(self.slot, ())
        return ParamState(entry, self.clocks and self.clocks.by_cell(), None, offloaded)


class Sources:
    """It copies no state, until the block is about to write to some."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._entries: dict[torch.UntypedStorage, list[Source]] = {}
        present = list(tree.parameters(stores[0].table.model))
        names = {tensor: name for name, tensor in reversed(present)}
        self.by_tensor: dict[Tensor, Source] = {}
        for store in stores:
            self._take(store, names)
        for tensor, name in names.items():
            if not any(store.table.slot_of(tensor) for store in stores) and _has_shape(tensor):
                self.by_tensor[tensor] = Source(tensor, _geometry(tensor), tensor.dtype, name)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Packed state is noted when someone first reaches for it."""
        for store in self._stores:
            store.on_lending(partial(self._note_lent, store))
        try:
            yield
        finally:
            for store in self._stores:
                store.on_lending(None)

    def before_write(self, storage: torch.UntypedStorage) -> None:
        for source in self._entries.pop(storage, ()):
            source.entry = mapped(
                lambda _, item: cloned(item) if storage_of(item) is storage else item, source.entry
            )

    def _take(self, store: StateStore, names: dict[Tensor, str]) -> None:
        slots, tensors = roster(table := store.table)
        facts = slots.tolist(), tensors, table.frozen_now(slots).tolist()
        for slot, tensor, is_frozen in zip(*facts, strict=True):
            if name := names.get(tensor):
                table.names.last_seen[slot] = name
            if not _has_shape(tensor) or tensor.shape != (layout := table.layout_of(slot)).shape:
                continue  # Its state is for a shape that it had before the block.
            where = store, slot, table.record_of(slot)
            source = Source(tensor, _geometry(tensor), layout.dtype, name, *where, is_frozen)
            self.by_tensor[tensor] = source
            if not table.columns.planes[slot]:
                source.clocks = store.held_clocks(slot)
                self._note(source, store.entry(slot))

    def _note_lent(self, store: StateStore, slot: int, entry: Entry) -> None:
        if source := self.by_tensor.get(store.table.tensors[slot]):
            self._note(source, entry)

    def _note(self, source: Source, entry: Entry) -> None:
        def alias(_: Any, item: Any) -> Any:
            if (storage := storage_of(item)) is None:
                return item
            self._entries.setdefault(storage, []).append(source)
            return item.detach()  # Its own `.data` may be assigned.

        source.entry = mapped(alias, dict(entry))


def _has_shape(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor)


def _geometry(tensor: Tensor) -> Geometry:
    return Geometry.of(tensor) if tensor.layout is torch.strided else Geometry(tensor.shape, (), 0)
