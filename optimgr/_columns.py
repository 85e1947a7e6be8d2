"""Facts about a million things, kept as arrays instead of a million objects."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]


class Columns:
    """Parallel arrays with one row per id. A subclass makes each an attribute of length 1.

    Ids start at 1 and a row that is not in use is all zeros, so 0 can mean "none" everywhere.
    """

    def __init__(self) -> None:
        self.end = 1
        self._spare: list[int] = []

    def __len__(self) -> int:
        return self.end - 1 - len(self._spare)

    def reserve(self, count: int) -> None:
        """Make sure that `take(count)` will not need memory."""
        needed = self.end + count - len(self._spare)
        for name, column in self._arrays():
            if len(column) < needed:
                grown = np.zeros((needed + needed // 4, *column.shape[1:]), column.dtype)
                grown[: len(column)] = column
                setattr(self, name, grown)

    def take(self, count: int) -> Ints:
        """Ids of `count` blank rows."""
        self.reserve(count)
        kept = max(len(self._spare) - count, 0)
        ids = np.array(self._spare[kept:], np.int64)
        if count > len(ids):
            ids = np.concatenate([ids, np.arange(self.end, self.end + count - len(ids))])
            self.end = int(ids[-1]) + 1
        del self._spare[kept:]
        return ids

    def give_back(self, ids: Ints) -> None:
        self._spare += ids.tolist()
        for _, column in self._arrays():
            column[ids] = 0

    def _arrays(self) -> list[tuple[str, NDArray[Any]]]:
        return [(name, held) for name, held in vars(self).items() if isinstance(held, np.ndarray)]


def identities(objects: Sequence[object]) -> Ints:
    """The `id` of each object. An object array holds just that, and fills faster than `map`."""
    return np.frombuffer(np.fromiter(objects, object, len(objects)).tobytes(), np.intp)


def split_by(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key with the positions that hold it, both in rising order."""
    if not len(keys):
        return
    if (keys == keys[0]).all():
        yield int(keys[0]), np.arange(len(keys))
        return
    order = np.argsort(keys, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[positions[0]]), positions
