"""Warm-ups: in the k-th of its `n` steps, a tensor moves `k / n` as far as it otherwise would."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from optimgr._columns import Ints

Progress = tuple[int, int]  # The steps taken, and `n`. Both are 0 without a warm-up.


class Warmups:
    """By slot. It is false, and costs a step nothing, while none is under way."""

    def __init__(self) -> None:
        self._rows = np.zeros((0, 2), np.int64)
        self._running = 0

    def __bool__(self) -> bool:
        return self._running > 0

    def slots(self) -> Ints:
        return np.flatnonzero(self._rows[:, 1])

    def of(self, slot: int) -> Progress:
        taken, steps = self._rows[slot].tolist() if slot < len(self._rows) else (0, 0)
        return taken, steps

    def paces(self, slots: Ints) -> NDArray[np.float64]:
        """The share of its next step that each takes."""
        self.reserve(int(slots.max(initial=0)))
        taken, steps = self._rows[slots].T
        return (taken + 1) / np.maximum(steps, 1)  # type: ignore[no-any-return]

    def reserve(self, last_slot: int) -> None:
        if (more := last_slot + 1 - len(self._rows)) > 0:
            self._rows = np.pad(self._rows, ((0, more + last_slot // 4), (0, 0)))

    def set(self, slots: Ints, progress: Any) -> None:
        """One `Progress` for all, or one for each."""
        if self or np.any(progress):
            self.reserve(int(slots.max(initial=0)))
            self._running -= int(np.count_nonzero(self._rows[slots, 1]))
            self._rows[slots] = progress
            self._running += int(np.count_nonzero(self._rows[slots, 1]))

    def advance(self, slots: Ints) -> None:
        """These have taken a step."""
        self.reserve(int(slots.max(initial=0)))
        rows = self._rows[slots] + (1, 0)
        self.set(slots, rows * (rows[:, :1] < rows[:, 1:]))
