"""Packed state: a parameter's planes, one after another in one block of the arena."""

import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimgr._arena import ledger
from optimgr._arena.arena import Arena
from optimgr._columns import Ints, Mask, split_by
from optimgr._kernels.layout import has_memory
from optimgr._kernels.routing import Backends
from optimgr._kernels.tables import COUNT, STATE, STEP
from optimgr._native.tensors import make_resizable
from optimgr._optimizers.rule import Entry, new_step
from optimgr._table.table import ParamTable

# A set of planes is a bit mask over the rule's planes. These tables are indexed by it.
HAS = (np.arange(8) >> np.arange(3)[:, None]) & 1
RANK = np.cumsum(HAS, axis=0) - HAS
HOW_MANY = HAS.sum(axis=0)


class Loan(NamedTuple):
    """A pinned block. Each view of it has its own storage, which lives as long as any alias."""

    block: int
    planes: int
    storages: list[weakref.ref[torch.UntypedStorage]]

    @property
    def is_over(self) -> bool:
        return all(storage() is None for storage in self.storages)


class Packer:
    """Owns the columns `block`, `planes` and `clock`. They are 0 unless the state is packed."""

    def __init__(self, table: ParamTable, backends: Backends) -> None:
        self.arena = Arena(backends.copy)
        self.loans: dict[int, Loan] = {}  # By slot.
        self._strays: list[Loan] = []  # Loans whose slot has let go of the block.
        self._table, self._columns = table, table.columns
        self._columns.block[:] = self._columns.planes[:] = 0

    def sizes(self, slots: Ints, planes: Ints) -> Ints:
        sizes: Ints = self._table.layouts.nbytes[self._columns.layout[slots]] * HOW_MANY[planes]
        return sizes

    def are_small(self, slots: Ints, planes: Ints) -> Mask:
        return self.sizes(slots, planes) <= ledger.LARGEST_BLOCK

    def keys(self, planes: int) -> list[str]:
        return [plane.key for bit, plane in enumerate(self._table.rule.planes) if planes >> bit & 1]

    def addresses(self, slots: Ints, blocks: Ints, planes: Ints) -> Ints:
        """One row per plane of the rule, with 0 where a plane is absent."""
        nbytes = self._table.layouts.nbytes[self._columns.layout[slots]]
        if len(planes) and (planes == planes[0]).all():
            planes = planes[:1]
        addresses: Ints = (self.arena.addresses(blocks) + RANK[:, planes] * nbytes) * HAS[:, planes]
        return addresses

    def describe(self, slots: Ints, spans: Ints, at: Ints | slice = slice(None)) -> None:
        """Fill in the state and step of one span per slot, as far as the state is packed."""
        columns = self._columns
        spans[STATE:COUNT, at] = self.addresses(slots, columns.block[slots], columns.planes[slots])
        spans[STEP, at] = columns.clock[slots] + 1

    def set_clocks(self, slots: Ints, counts: Ints) -> None:
        self._columns.clock[slots] = counts

    def allocate(self, slots: Ints, planes: Ints) -> Ints:
        """Uninitialised blocks, to be handed to `commit` or freed."""
        layouts = self._table.layouts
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
        if self.loans:
            self._strays += [self.loans.pop(slot) for slot in slots.tolist() if slot in self.loans]
        if len(slots := slots[self._columns.block[slots].nonzero()]):
            self.arena.free(self._columns.block[slots])
            self._columns.block[slots] = self._columns.planes[slots] = 0

    def collect_strays(self) -> None:
        if over := {loan.block for loan in self._strays if loan.is_over}:
            self._strays = [loan for loan in self._strays if loan.block not in over]
            for block in over:
                self.arena.unpin(block)
            self.arena.free(np.fromiter(over, np.int64))

    # Between the two forms

    def views(self, slot: int) -> Entry:
        """Packed state as torch would keep it. The views are valid until the arena next changes."""
        block, planes = int(self._columns.block[slot]), int(self._columns.planes[slot])
        layout, entry = self._table.layout_of(slot), {}
        with torch.inference_mode(False):
            if self._table.rule.counts_steps:
                group = self._table.options_of(slot)
                entry["step"] = new_step(int(self._columns.clock[slot]), group, layout.device)
            for rank, key in enumerate(self.keys(planes)):
                storage = self.arena.storage(block, rank * layout.nbytes, layout.nbytes)
                entry[key] = layout.over(storage)
        return entry

    def lend(self, slot: int) -> Entry:
        """Make packed state loose. The caller keeps the entry, which is now the state."""
        entry, columns = self.views(slot), self._columns
        block, planes = int(columns.block[slot]), int(columns.planes[slot])
        storages = [make_resizable(entry[key].untyped_storage()) for key in self.keys(planes)]
        self.loans[slot] = Loan(block, planes, list(map(weakref.ref, storages)))
        self.arena.pin(block)
        columns.block[slot] = columns.planes[slot] = 0
        return entry

    def planes_of(self, slot: int, entry: Entry) -> int:
        """The entry's planes, or 0 if packing it would lose anything."""
        rule, layout, planes, expected = self._table.rule, self._table.layout_of(slot), 0, 0
        for bit, plane in enumerate(rule.planes):
            if (value := entry.get(plane.key)) is not None:
                if not (isinstance(value, Tensor) and layout.fits(value) and may_move(value)):
                    return 0
                planes, expected = planes | 1 << bit, expected + 1
        if rule.counts_steps:
            step, expected = entry.get("step"), expected + 1
            if not isinstance(step, Tensor | int | float) or not float(step).is_integer():
                return 0
        return planes if len(entry) == expected else 0

    def pack(self, slots: Ints, entries: list[Entry], planes: Ints) -> None:
        """Make loose state packed. The caller drops the entries."""
        clocks = np.array([int(entry.get("step", 1)) for entry in entries], np.int64)
        back = np.array(list(map(self._is_as_lent, slots.tolist(), entries, planes)), np.bool_)
        new, blocks = np.flatnonzero(~back), np.zeros(len(slots), np.int64)
        blocks[new] = self.allocate(slots[new], planes[new])
        nbytes = self._table.layouts.nbytes[self._columns.layout[slots]]
        for bit, plane in enumerate(self._table.rule.planes):
            at = new[HAS[bit, planes[new]] != 0]
            tensors = [entries[i][plane.key] for i in at.tolist()]
            self.arena.write(blocks[at], RANK[bit, planes[at]] * nbytes[at], tensors)
        for i in np.flatnonzero(back).tolist():
            blocks[i] = block = self.loans.pop(int(slots[i])).block
            self.arena.unpin(block)
        self.commit(slots, blocks, planes, clocks)

    def _is_as_lent(self, slot: int, entry: Entry, planes: int) -> bool:
        if (loan := self.loans.get(slot)) is None or loan.planes != planes:
            return False
        address = int(self.arena.addresses(np.array([loan.block]))[0])
        views = zip(map(entry.__getitem__, self.keys(planes)), loan.storages, strict=True)
        return all(
            view.untyped_storage() is storage() and view.data_ptr() == address + rank * view.nbytes
            for rank, (view, storage) in enumerate(views)
        )


def may_move(tensor: Tensor) -> bool:
    """False for memory that is gone, or that other processes or autograd rely on."""
    shared = tensor.requires_grad or (tensor.is_cpu and tensor.is_shared())
    return not shared and has_memory(tensor)
