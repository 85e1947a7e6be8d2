"""Packed state, in blocks of the arena."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from optimgr._arena import ledger
from optimgr._arena.arena import Arena
from optimgr._columns import Ints, Mask, split_by
from optimgr._kernels.layout import has_memory
from optimgr._kernels.routing import Backends
from optimgr._kernels.tables import COUNT, SCALARS, STATE, STEP, WIDE
from optimgr._native.tensors import make_resizable
from optimgr._optimizers.rule import Entry, Rule
from optimgr._state.numbers import remember
from optimgr._table import ParamTable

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
    """Owns the columns `block`, `planes` and `clock`. They are 0 unless the state is packed.

    Scalars have an array of their own, by slot, which is empty for an optimizer without any.
    """

    def __init__(self, table: ParamTable, backends: Backends) -> None:
        self.arena = Arena(backends.copy)
        self.loans: dict[int, Loan] = {}  # By slot.
        self._strays: list[Loan] = []  # Loans whose slot has let go of the block.
        self._table, self._columns = table, table.columns
        self._columns.block[:] = self._columns.planes[:] = 0
        self.scalars = np.zeros((0, len(table.rule.scalars)))

    def sizes(self, slots: Ints, planes: Ints) -> Ints:
        return cast(Ints, self._pitches(slots) * HOW_MANY[planes])

    def are_small(self, slots: Ints, planes: Ints) -> Mask:
        return self.sizes(slots, planes) <= ledger.LARGEST_BLOCK

    def keys(self, planes: int) -> list[str]:
        return [plane.key for bit, plane in enumerate(self._table.rule.planes) if planes >> bit & 1]

    def addresses(self, slots: Ints, blocks: Ints, planes: Ints) -> Ints:
        """One row per plane of the rule, with 0 where a plane is absent."""
        planes = planes[:1] if (planes == planes[:1]).all() else planes
        starts = self.arena.addresses(blocks) + RANK[:, planes] * self._pitches(slots)
        return cast(Ints, starts * HAS[:, planes])

    def describe(self, slots: Ints, spans: Ints, at: Ints | slice = slice(None)) -> None:
        """Fill in the state and step of one span per slot, as far as the state is packed."""
        columns = self._columns
        spans[STATE:COUNT, at] = self.addresses(slots, columns.block[slots], columns.planes[slots])
        spans[STEP, at] = columns.clock[slots] + 1
        self.describe_scalars(slots, spans, at)

    def describe_scalars(self, slots: Ints, spans: Ints, at: Ints | slice = slice(None)) -> None:
        if count := self.scalars.shape[1]:
            self.reserve()
            spans.view(np.float64)[SCALARS : SCALARS + count, at] = self.scalars[slots].T
            spans[WIDE, at] = torch.get_default_dtype() is torch.float64

    def set_clocks(self, slots: Ints, spans: Ints) -> None:
        """As a launch has left them."""
        self._columns.clock[slots] = spans[STEP]
        if count := self.scalars.shape[1]:
            self.scalars[slots] = spans.view(np.float64)[SCALARS : SCALARS + count].T

    def take_scalars(self, slots: Ints, entries: Sequence[Entry]) -> None:
        if keys := self._table.rule.scalar_keys:
            self.reserve()
            self.scalars[slots] = [[float(entry[key]) for key in keys] for entry in entries]

    def reserve(self) -> None:
        """Room for the scalars of every slot."""
        if (more := len(self._columns.rows) - len(self.scalars)) > 0:
            self.scalars = np.pad(self.scalars, ((0, more), (0, 0)))

    def allocate(self, slots: Ints, planes: Ints) -> Ints:
        """Uninitialised blocks, to be handed to `commit` or freed."""
        sizes, blocks = self.sizes(slots, planes), np.zeros(len(slots), np.int64)
        try:
            for _, picked in split_by(self._table.layouts.lane[self._columns.layout[slots]]):
                device = self._table.layout_of(slots[picked[0]]).device
                blocks[picked] = self.arena.allocate(sizes[picked], device)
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
        if not (rule := self._table.rule).counts_steps:
            return self.plane_views(slot)
        group, device = self._table.options_of(slot), self._table.layout_of(slot).device
        scalars = zip(rule.scalar_keys, self.scalars[slot] if rule.scalars else (), strict=True)
        with torch.inference_mode(False):
            numbers = ("step", int(self._columns.clock[slot])), *scalars
            entry = {key: remember(rule.new_count(n, group, device), n) for key, n in numbers}
        return entry | self.plane_views(slot)

    def plane_views(self, slot: int) -> Entry:
        block, planes = int(self._columns.block[slot]), int(self._columns.planes[slot])
        layout, entry = self._table.layout_of(slot), {}
        pitch, size = ledger.pitch_of(layout.nbytes, layout.device), layout.nbytes
        with torch.inference_mode(False):
            for rank, key in enumerate(self.keys(planes)):
                entry[key] = layout.over(self.arena.storage(block, rank * pitch, size))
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
        expected += rule.counts_steps + len(rule.scalars)
        return planes if len(entry) == expected and has_plain_counts(entry, rule) else 0

    def pack(self, slots: Ints, entries: list[Entry], planes: Ints) -> None:
        """Make loose state packed. The caller drops the entries."""
        clocks = np.array([int(entry.get("step", 1)) for entry in entries], np.int64)
        back = np.array(list(map(self._is_as_lent, slots.tolist(), entries, planes)), np.bool_)
        new, blocks = np.flatnonzero(~back), np.zeros(len(slots), np.int64)
        blocks[new] = self.allocate(slots[new], planes[new])
        for bit, plane in enumerate(self._table.rule.planes):
            at = new[HAS[bit, planes[new]] != 0]
            tensors = [entries[i][plane.key] for i in at.tolist()]
            self.arena.write(blocks[at], RANK[bit, planes[at]] * self._pitches(slots[at]), tensors)
        for i in np.flatnonzero(back).tolist():
            blocks[i] = block = self.loans.pop(int(slots[i])).block
            self.arena.unpin(block)
        self.commit(slots, blocks, planes, clocks)
        self.take_scalars(slots, entries)

    def _pitches(self, slots: Ints) -> Ints:
        return self._table.layouts.pitch[self._columns.layout[slots]]

    def _is_as_lent(self, slot: int, entry: Entry, planes: int) -> bool:
        if (loan := self.loans.get(slot)) is None or loan.planes != planes:
            return False
        address = int(self.arena.addresses(np.array([loan.block]))[0])
        pitch = self._pitches(np.array([slot]))[0]
        views = zip(map(entry.__getitem__, self.keys(planes)), loan.storages, strict=True)
        return all(
            view.untyped_storage() is storage() and view.data_ptr() == address + rank * pitch
            for rank, (view, storage) in enumerate(views)
        )


def has_plain_counts(entry: Entry, rule: Rule) -> bool:
    """Whether its step count and scalars can be made again from their values."""
    step, scalars = entry.get("step", None if rule.counts_steps else 0), rule.scalar_keys
    dtype = torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32
    usual = (type(v) is Tensor and v.dtype is dtype and not v.ndim for v in map(entry.get, scalars))
    return isinstance(step, Tensor | int | float) and float(step).is_integer() and all(usual)


def may_move(tensor: Tensor) -> bool:
    """False for memory that is gone, or that other processes or autograd rely on."""
    shared = tensor.requires_grad or (tensor.is_cpu and tensor.is_shared())
    return not shared and has_memory(tensor)
