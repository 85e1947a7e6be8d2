"""Which id has which row, and how each was used. It lies on the host, wherever the weight is."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints, Mask
from optimgr._errors import InvalidValueError
from optimgr._kernels.cpu import keys
from optimgr._kernels.cpu.keys import ID, RECENCY, USAGE
from optimgr._state.capacity import with_spare

KEYS = ("ids", "usage", "clock")  # Of what is saved.
_SLOTS_PER_ROW = 1.6


class Directory:
    """Rows are numbered without gaps. After `reserve`, nothing that changes it can fail."""

    def __init__(self) -> None:
        self.size = 0
        self.era = 0  # How often ids have left or moved.
        self._tick, self._pinned_from = 0, 0  # Recencies. See `keys`.
        self._records = np.zeros((0, 2), np.int64)
        self._born = np.zeros(0, np.uint32)  # The era in which each row's id came.
        self._slots = np.zeros(1, np.int32)
        self._heap: tuple[Ints, Ints] | None = None  # Only while it is full.
        self._heap_is_for: object = None

    @property
    def ids(self) -> Ints:
        return self._records[: self.size, ID]

    @property
    def nbytes(self) -> int:
        arrays: list[Any] = [self._records, self._born, self._slots, *(self._heap or ())]
        return sum(each.nbytes for each in arrays)

    def find(self, ids: Ints) -> Ints:
        """The row of each, or -1."""
        keys.find(self._slots, self._records, ids, rows := np.empty(len(ids), np.int64))
        return rows

    def find_again(self, ids: Ints, era: int) -> Ints:
        """-1 also for one that has left since then, and come back."""
        rows = self.find(ids)
        known = (rows >= 0).nonzero()[0]
        rows[known[self._born[rows[known]] > era]] = -1
        return rows

    # Use

    def touch(self, rows: Ints) -> None:
        """They are looked up, which pins them."""
        keys.touch(self._records, rows, self._tick | 1)

    def advance(self) -> None:
        """After a call. What is used or admitted from now on is more recent."""
        self._tick += 2

    def unpin(self) -> None:
        self._pinned_from = self._tick

    def least_used(self, count: int, by_count: bool, spared: Ints, frozen: Tensor | None) -> Ints:
        """Up to so many rows that may be taken. Which they are follows from what is saved."""
        mask = -1 if by_count else RECENCY
        if self._heap is None or self._heap_is_for is not frozen:
            rows = np.arange(self.size) if frozen is None else np.flatnonzero(~self._by_row(frozen))
            order = (usage := self._records[rows, USAGE] & mask).argsort(kind="stable")
            self._heap, self._heap_is_for = (usage[order], rows[order].astype(np.int32)), frozen
        found, rest = np.empty(count, np.int64), (mask, self._pinned_from, np.sort(spared))
        return found[: keys.least_used(self._heap, self._records, *rest, found)]

    def _by_row(self, frozen: Tensor) -> Mask:
        rows = frozen.any(1) if frozen.ndim > 1 else frozen
        return np.broadcast_to(rows.cpu().numpy(), self.size)

    # Coming and going

    def reserve(self, size: int, most: int | None) -> None:
        if size > len(self._records):
            self._move_to(with_spare(size, most))

    def shrink(self) -> None:
        if self.size < len(self._records):
            self._move_to(self.size)

    def append(self, ids: Ints) -> None:
        rows, self._heap = np.arange(self.size, self.size + len(ids)), None
        self.size += len(ids)
        self._enter(rows, ids)

    def replace(self, rows: Ints, ids: Ints, *, least_used: bool) -> None:
        """Only rows that the heap gave may take a lower usage in it."""
        self.era, self._heap = self.era + 1, self._heap if least_used else None
        keys.erase(self._slots, self._records, rows)
        self._enter(rows, ids)

    def remove(self, rows: Ints, sources: Ints, destinations: Ints) -> None:
        self.era, self._heap, self.size = self.era + 1, None, self.size - len(rows)
        keys.erase(self._slots, self._records, rows)
        self._records[destinations] = self._records[sources]
        self._born[destinations] = self._born[sources]
        keys.enter(self._slots, self._records, destinations)

    def _enter(self, rows: Ints, ids: Ints) -> None:
        self._records[rows, ID] = ids
        self._records[rows, USAGE] = self._tick
        self._born[rows] = self.era
        keys.enter(self._slots, self._records, rows)

    def _move_to(self, capacity: int) -> None:
        records, born = np.zeros((capacity, 2), np.int64), np.zeros(capacity, np.uint32)
        records[: self.size] = self._records[: self.size]
        born[: self.size] = self._born[: self.size]
        slots = np.zeros(int(capacity * _SLOTS_PER_ROW) + 1, np.int32)
        keys.enter(slots, records, np.arange(self.size))
        self._records, self._born, self._slots = records, born, slots

    # Saving

    def digest(self) -> str:
        return hashlib.blake2b(self.ids.astype("<i8").data, digest_size=16).hexdigest()

    def saved(self) -> dict[str, Tensor]:
        arrays = *self._records[: self.size].T, np.array([self._tick, self._pinned_from])
        return {key: torch.from_numpy(each.copy()) for key, each in zip(KEYS, arrays, strict=True)}

    def is_same(self, saved: Mapping[str, Tensor]) -> bool:
        return np.array_equal(self.ids, saved["ids"].cpu().numpy())

    def rows_of(self, saved: Mapping[str, Tensor]) -> Tensor:
        return torch.from_numpy(self.find(saved["ids"].cpu().contiguous().numpy()))

    def following(self, saved: Mapping[str, Tensor]) -> "Directory":
        """What was saved, in a later era."""
        if not all(isinstance(saved[k], Tensor) and saved[k].dtype is torch.int64 for k in KEYS):
            raise InvalidValueError("its ids, usage and clock must be int64, as they were saved")
        ids, usage, clock = (saved[key].cpu().contiguous().numpy() for key in KEYS)
        if ids.ndim != 1 or usage.shape != ids.shape or clock.shape != (2,) or (usage < 0).any():
            raise InvalidValueError("its ids, usage and clock do not fit each other")
        other = Directory()
        other.era = self.era + 1
        other.reserve(len(ids), len(ids))
        other.append(ids)
        if (other.find(ids) != np.arange(len(ids))).any():
            raise InvalidValueError("it has an id twice")
        other._records[:, USAGE], (other._tick, other._pinned_from) = usage, clock.tolist()
        if self.is_same(saved):
            other._born[:] = self._born[: self.size]
        return other

    def become(self, other: "Directory") -> None:
        vars(self).update(vars(other))
