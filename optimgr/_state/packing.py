"""Packed state: a parameter's planes, one after another in one block of the arena."""

import weakref
from typing import Any, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor

from optimgr._arena import ledger
from optimgr._arena.arena import Arena
from optimgr._columns import Ints, Mask, split_by
from optimgr._kernels.backends import Backends
from optimgr._kernels.tables import COUNT, STATE, STEP
from optimgr._registry.registry import Registry
from optimgr._schemas import Schema, new_step

Entry: TypeAlias = dict[str, Any]

# A set of planes is a bit mask over the schema's planes. These tables are indexed by it.
HAS = (np.arange(8) >> np.arange(3)[:, None]) & 1
RANK = np.cumsum(HAS, axis=0) - HAS
HOW_MANY = HAS.sum(axis=0)


@attrs.frozen
class Loan:
    """A pinned block. Each view of it has its own storage, which lives as long as any alias."""

    block: int
    planes: int
    storages: tuple[weakref.ref[torch.UntypedStorage], ...]

    @property
    def is_over(self) -> bool:
        return all(storage() is None for storage in self.storages)


class Packer:
    """Owns the columns `block`, `planes` and `clock`. `planes` is 0 unless the state is packed."""

    def __init__(self, registry: Registry, schema: Schema, backends: Backends) -> None:
        self.arena = Arena(backends.copy)
        self.loans: dict[int, Loan] = {}  # By slot.
        self._strays: list[Loan] = []  # Loans whose slot has let go of the block.
        self._registry, self._schema, self._columns = registry, schema, registry.columns
        self._columns.block[:] = self._columns.planes[:] = 0

    def sizes(self, slots: Ints, planes: Ints) -> Ints:
        sizes: Ints = self._registry.layouts.nbytes[self._columns.layout[slots]] * HOW_MANY[planes]
        return sizes

    def are_small(self, slots: Ints, planes: Ints) -> Mask:
        return self.sizes(slots, planes) <= ledger.LARGEST_BLOCK

    def addresses(self, slots: Ints, blocks: Ints, planes: Ints) -> Ints:
        """One row per plane of the schema, with 0 where a plane is absent."""
        nbytes = self._registry.layouts.nbytes[self._columns.layout[slots]]
        if len(planes) and (planes == planes[0]).all():
            planes = planes[:1]
        addresses: Ints = (self.arena.addresses(blocks) + RANK[:, planes] * nbytes) * HAS[:, planes]
        return addresses

    def describe(self, slots: Ints, spans: Ints, at: Ints | slice = slice(None)) -> None:
        """Fill in the state and step of one span per slot, as far as the state is packed."""
        columns = self._columns
        spans[STATE:COUNT, at] = self.addresses(slots, columns.block[slots], columns.planes[slots])
        spans[STEP, at] = columns.clock[slots] + 1

    def allocate(self, slots: Ints, planes: Ints) -> Ints:
        """Uninitialised blocks, to be handed to `commit` or freed."""
        layouts = self._registry.layouts
        sizes, blocks = self.sizes(slots, planes), np.zeros(len(slots), np.int64)
        try:
            for index, picked in split_by(layouts.lane[self._columns.layout[slots]]):
                lane = layouts.lanes[index]
                assert lane is not None
                blocks[picked] = self.arena.allocate(sizes[picked], lane.device)
        except BaseException:
            self.arena.free(blocks[blocks != 0])
            raise
        return blocks

    def commit(self, slots: Ints, blocks: Ints, planes: Ints, clocks: Ints | int) -> None:
        self.release(slots)
        self._columns.block[slots], self._columns.planes[slots] = blocks, planes
        self._columns.clock[slots] = clocks

    def release(self, slots: Ints) -> None:
        """Give up the slots' blocks. One that is on loan is freed when its views are gone."""
        slots = slots[self._columns.block[slots].nonzero()]
        if not len(slots):
            return
        packed = slots
        if self.loans:
            lent = self._columns.planes[slots] == 0
            self._strays += map(self.loans.pop, slots[lent].tolist())
            packed = slots[~lent]
        self.arena.free(self._columns.block[packed])
        self._columns.block[slots] = self._columns.planes[slots] = 0

    def collect_strays(self) -> None:
        over = {loan.block for loan in self._strays if loan.is_over}
        if over:
            self._strays = [loan for loan in self._strays if loan.block not in over]
            for block in over:
                self.arena.unpin(block)
            self.arena.free(np.fromiter(over, np.int64))

    def views(self, slot: int) -> Entry:
        """Packed state as torch would keep it. The views are valid until the arena next changes."""
        block, planes = int(self._columns.block[slot]), int(self._columns.planes[slot])
        layout, entry = self._registry.layout_of(slot), {}
        with torch.inference_mode(False):
            if self._schema.counts_steps:
                group = self._registry.record_of(slot).options
                entry["step"] = new_step(int(self._columns.clock[slot]), group, layout.device)
            for rank, key in enumerate(self.keys(planes)):
                storage = self.arena.storage(block, rank * layout.nbytes, layout.nbytes)
                entry[key] = layout.over(storage)
        return entry

    def lend(self, slot: int) -> Entry:
        """Make packed state loose. The caller keeps the entry, which is now the state."""
        entry = self.views(slot)
        block, planes = int(self._columns.block[slot]), int(self._columns.planes[slot])
        storages = tuple(weakref.ref(entry[key].untyped_storage()) for key in self.keys(planes))
        self.loans[slot] = Loan(block, planes, storages)
        self.arena.pin(block)
        self._columns.planes[slot] = 0
        return entry

    def planes_of(self, slot: int, entry: Entry) -> int:
        """The entry's planes, or 0 if packing it would lose anything."""
        layout, planes, expected = self._registry.layout_of(slot), 0, 0
        for bit, plane in enumerate(self._schema.planes):
            if (value := entry.get(plane.key)) is not None:
                if not (isinstance(value, Tensor) and layout.fits(value) and _is_private(value)):
                    return 0
                planes, expected = planes | 1 << bit, expected + 1
        if self._schema.counts_steps:
            step, expected = entry.get("step"), expected + 1
            if not isinstance(step, Tensor | int | float) or not float(step).is_integer():
                return 0
        return planes if len(entry) == expected else 0

    def absorb(self, slots: Ints, entries: list[Entry], planes: Ints) -> None:
        """Make loose state packed. The caller drops the entries."""
        clocks = np.array([int(entry.get("step", 1)) for entry in entries], np.int64)
        returned = np.array(list(map(self._is_loan, slots.tolist(), entries, planes)), np.bool_)
        new = np.flatnonzero(~returned)
        blocks = self.allocate(slots[new], planes[new])
        nbytes = self._registry.layouts.nbytes[self._columns.layout[slots[new]]]
        for bit, plane in enumerate(self._schema.planes):
            has = HAS[bit, planes[new]] != 0
            tensors = [entries[i][plane.key] for i in new[has].tolist()]
            self.arena.write(blocks[has], (RANK[bit, planes[new]] * nbytes)[has], tensors)
        self.commit(slots[new], blocks, planes[new], 0)
        for slot in slots[returned].tolist():
            self.arena.unpin(self.loans.pop(slot).block)
        self._columns.planes[slots], self._columns.clock[slots] = planes, clocks

    def keys(self, planes: int) -> list[str]:
        return [plane.key for bit, plane in enumerate(self._schema.planes) if planes >> bit & 1]

    def _is_loan(self, slot: int, entry: Entry, planes: int) -> bool:
        """Whether the entry still holds exactly the views that were lent."""
        loan = self.loans.get(slot)
        if loan is None or loan.planes != planes:
            return False
        address = int(self.arena.addresses(np.array([loan.block]))[0])
        return all(
            entry[key].untyped_storage() is storage()
            and entry[key].data_ptr() == address + rank * entry[key].nbytes
            for rank, (key, storage) in enumerate(
                zip(self.keys(planes), loan.storages, strict=True)
            )
        )


def _is_private(tensor: Tensor) -> bool:
    """False for memory that other processes, or autograd, rely on staying where it is."""
    return not tensor.requires_grad and not (tensor.is_cpu and tensor.is_shared())
