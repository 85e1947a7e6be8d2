"""A hash table, a heap and a generator, over the arrays of a directory.

`slots` is a table with linear probing, in which each holds 1 more than a row, or 0. `records` has
an id and a usage for each row. A usage is a count, then the tick of the last use, then a bit that
says whether that was a look-up.
"""

import math
from typing import Any

import numpy as np

from optimgr._native.compiler import kernel
from optimgr._native.subroutines import inlined

ID, USAGE = 0, 1
COUNT_SHIFT = 40
RECENCY = (1 << COUNT_SHIFT) - 1
_MOST_COUNTED = (1 << 63 - COUNT_SHIFT) - 1
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inlined
def _mixed(x: Any) -> Any:
    """The finaliser of SplitMix64: each bit flips half the others, so patterns cost nothing."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@inlined
def _first_slot(key: Any, size: Any) -> Any:
    return np.int64((_mixed(np.uint64(key)) >> np.uint64(32)) * np.uint64(size) >> np.uint64(32))


@inlined
def _slot_of(slots: Any, records: Any, key: Any) -> Any:
    """Or the empty one that it would take."""
    slot = _first_slot(key, len(slots))
    while slots[slot] and records[slots[slot] - 1, ID] != key:
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@kernel
def find(slots: Any, records: Any, ids: Any, rows: Any) -> None:
    for i in range(len(ids)):  # Loads that do not wait for each other, to have the slots cached.
        rows[i] = slots[_first_slot(ids[i], len(slots))] - 1
    for i in range(len(ids)):
        if rows[i] >= 0 and records[rows[i], ID] != ids[i]:
            rows[i] = slots[_slot_of(slots, records, ids[i])] - 1


@kernel
def enter(slots: Any, records: Any, rows: Any) -> None:
    """Have the ids of these rows lead to them."""
    for row in rows:
        slots[_slot_of(slots, records, records[row, ID])] = row + 1


@kernel
def erase(slots: Any, records: Any, rows: Any) -> None:
    """Later ones move up, so that no number of erasures makes a search longer."""
    size = len(slots)
    for row in rows:
        hole = _slot_of(slots, records, records[row, ID])
        slot = (hole + 1) % size
        while slots[slot]:
            first = _first_slot(records[slots[slot] - 1, ID], size)
            if (slot - first) % size >= (slot - hole) % size:
                slots[hole], hole = slots[slot], slot
            slot = (slot + 1) % size
        slots[hole] = 0


@kernel
def touch(records: Any, rows: Any, recency: Any) -> None:
    for row in rows:
        count = min((records[row, USAGE] >> COUNT_SHIFT) + 1, _MOST_COUNTED)
        records[row, USAGE] = count << COUNT_SHIFT | recency


@inlined
def _precedes(keys: Any, rows: Any, first: Any, second: Any) -> Any:
    return keys[first] < keys[second] or (
        keys[first] == keys[second] and rows[first] < rows[second]
    )


@inlined
def _exchange(keys: Any, rows: Any, first: Any, second: Any) -> None:
    keys[first], keys[second] = keys[second], keys[first]
    rows[first], rows[second] = rows[second], rows[first]


@inlined
def _sink(keys: Any, rows: Any, size: Any) -> None:
    at, child = 0, 1
    while child < size:
        child += child + 1 < size and _precedes(keys, rows, child + 1, child)
        if not _precedes(keys, rows, child, at):
            return
        _exchange(keys, rows, at, child)
        at, child = child, 2 * child + 1


@inlined
def _rise(keys: Any, rows: Any, at: Any) -> None:
    while at and _precedes(keys, rows, at, (at - 1) // 2):
        _exchange(keys, rows, at, (at - 1) // 2)
        at = (at - 1) // 2


@kernel
def least_used(
    heap: Any, records: Any, mask: Any, pinned_from: Any, spared: Any, found: Any
) -> Any:
    """Fill `found` with rows that are neither pinned nor among the sorted `spared`. Says how many.

    The heap's keys are usages under `mask` as they once were. Use only raises one, so a key is put
    right when it reaches the top, and a look-up does nothing here. Every row stays in the heap.
    """
    (keys, rows), count = heap, 0
    size = len(rows)
    while size and count < len(found):
        row, usage = rows[0], records[rows[0], USAGE]
        if keys[0] != usage & mask:
            keys[0] = usage & mask
        else:
            low, high = 0, len(spared)
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if spared[middle] < row else (low, middle)
            is_spared = low < len(spared) and spared[low] == row
            if not (is_spared or (usage & 1 and usage & RECENCY >= pinned_from)):
                found[count], count, keys[0] = row, count + 1, 0  # Its heir's usage may be lower.
            size -= 1
            _exchange(keys, rows, 0, size)
        _sink(keys, rows, size)
    for at in range(size, len(rows)):
        _rise(keys, rows, at)
    return count


@kernel
def standard_normal(seed: Any, ids: Any, values: Any) -> None:
    """Each row from a stream of its own, by Box and Muller's transform."""
    stream = _mixed(np.uint64(seed) + _GOLDEN)
    for i in range(len(ids)):
        state = _mixed(_mixed(np.uint64(ids[i]) + _GOLDEN) ^ stream)
        for column in range(0, values.shape[1], 2):
            state += _GOLDEN
            bits = _mixed(state)
            radius = math.sqrt(-2 * math.log(((bits >> np.uint64(32)) + 0.5) / 2**32))
            angle = (bits & np.uint64(0xFFFFFFFF)) * (2 * math.pi / 2**32)
            values[i, column] = radius * math.cos(angle)
            if column + 1 < values.shape[1]:
                values[i, column + 1] = radius * math.sin(angle)
