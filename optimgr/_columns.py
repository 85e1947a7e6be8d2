"""Working with a million things: as arrays instead of objects, and without the cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, ClassVar, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]
Rows: TypeAlias = NDArray[np.void]
T = TypeVar("T", bound=np.generic)


def column(dtype: type[T], *shape: int) -> NDArray[T]:
    """Declares a column in the body of a subclass of `Columns`."""
    return cast(NDArray[T], np.dtype((dtype, shape)))


class Columns:
    """A table with one row per id. Each column is a view of `rows`, in which a row lies together.

    Ids start at 1 and a row that is not in use is all zeros, so 0 can mean "none" everywhere.
    """

    _row: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls) -> None:
        fields = [item for item in vars(cls).items() if isinstance(item[1], np.dtype)]
        cls._row = np.dtype(fields, align=True)

    def __init__(self) -> None:
        self.end = 1
        self._spare: list[int] = []
        self._hold(np.zeros((1, self._row.itemsize), np.uint8))

    def __len__(self) -> int:
        return self.end - 1 - len(self._spare)

    def reserve(self, count: int) -> None:
        """Make sure that `take(count)` will not need memory."""
        if (needed := self.end + count - len(self._spare)) > len(self.rows):
            grown = np.zeros((needed + needed // 4, self._row.itemsize), np.uint8)
            grown[: len(self.rows)] = self._bytes
            self._hold(grown)

    def take(self, count: int) -> Ints:
        """Ids of `count` blank rows."""
        self.reserve(count)
        kept = max(len(self._spare) - count, 0)
        end = self.end + count - (len(self._spare) - kept)
        ids = np.fromiter(chain(self._spare[kept:], range(self.end, end)), np.int64, count)
        self.end = end
        del self._spare[kept:]
        return ids

    def give_back(self, ids: Ints) -> None:
        self._spare += ids.tolist()
        self._opaque[ids] = b""  # numpy pads it with zeros.

    def _hold(self, memory: NDArray[np.uint8]) -> None:
        self._bytes, self.rows = memory, memory.view(self._row)[:, 0]
        self._opaque = memory.view(f"V{self._row.itemsize}")[:, 0]  # The quickest to index.
        vars(self).update({name: self.rows[name] for name in self._row.names or ()})


def split_by(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key with the positions that hold it, both in rising order."""
    if not len(keys):
        return
    if len(keys) == 1 or not np.count_nonzero(keys != keys[0]):
        yield keys.item(0), np.arange(len(keys))
        return
    order = np.argsort(keys, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[positions[0]]), positions


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many lasting objects, where its passes would take most of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
