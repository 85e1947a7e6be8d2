"""Region steps as the CPU kernel takes them: a record for each tensor, and a list of windows."""

import functools
import math
import struct
from collections.abc import Sequence
from operator import attrgetter, mul
from typing import TypeVar

import numpy as np
from torch import Tensor

from optimgr._kernels.cpu.loops import KEPT_BYTES, TABLE_BYTES
from optimgr._kernels.tables import Touch, cell_sizes

T = TypeVar("T")

SLAB = 1 << 15  # Numbers at most. Their sums and flags stay in the second-level cache.
_COLUMNS = 2048  # The same where a slab is some columns, of all rows.
# A thread's own memory, its desk, starts with its table by age. Sums and flags are left at zero.
SUMS = TABLE_BYTES
FLAGS = SUMS + 8 * SLAB
RUNS = FLAGS + SLAB + 64
RUN_OF = RUNS + 3 * SLAB + 64
PICKED = RUN_OF + 4 * SLAB
FACTORS = PICKED + 16 * SLAB + 64
DESK_BYTES = FACTORS + KEPT_BYTES * _COLUMNS

# A window has the address of its values, its first and last offsets, and the length of a line.
# A count and a stride follow for each dimension along which lines repeat.
WINDOW_FIELDS = 4

_FIELDS = [
    "group total unit values plane0 plane1 plane2 dense",  # `unit` numbers make a cell.
    "repeats",  # So many stretches of `total` numbers have the same clocks.
    "allowed allowed_repeat frozen frozen_repeat",
    "ticks grid0 grid1 new_ticks new_grid0 new_grid1",  # Where clocks are read, and written.
    "most_ticks wide fresh",
    "index entries listed row first_entry",  # `row` numbers belong to each entry of the index.
    "windows first_window window_fields",
    "shift bucket slab parts buckets first_bucket first_slab slabs skipped",
    "count",  # With the scalars: the one clock of a job without `ticks`, and the result.
]
_NAMES = " ".join(_FIELDS).split()
JOB = np.dtype([*((name, "i8") for name in _NAMES), ("scalar0", "f8"), ("scalar1", "f8")])
_pack = struct.Struct(f"{len(_NAMES)}q2d").pack
_NO_CLOCKS = (0,) * 6
_START, _STEP = attrgetter("start"), attrgetter("step")


class Jobs:
    """The tables of one launch. `work` is about how many numbers it steps."""

    def __init__(self, touches: Sequence[Touch], counts_steps: bool, threads: int) -> None:
        self.entries = self.buckets = self.slabs = self.work = 0
        self._most_ticks = 2**31 - 1 if counts_steps else 1
        self._threads, self._windows = threads, list[int]()
        self._kept: list[object] = [touches]
        self.records = np.frombuffer(bytearray().join(map(self._record, touches)), JOB)
        self.windows = np.array(self._windows, np.int64)

    def _record(self, touch: Touch) -> bytes:
        tensor, index, depth = touch.tensor, touch.index, touch.depth
        shape, repeats, most = tensor.shape, 1, SLAB
        sizes = cell_sizes(shape, tensor.is_complex())
        if touch.by_column:
            sizes, depth, repeats = sizes[1:], depth - 1, shape[0]
            most = min(max(sizes[0] // self._threads, _COLUMNS // 8), _COLUMNS)
            self.work += sizes[0] * (repeats - 1)
        total, unit, row = sizes[0], sizes[depth], sizes[depth if index is None else index.depth]
        shift, bucket, slab, parts = _cuts(unit, row, most)
        buckets = 0 if index is None else -(-total // bucket)
        if index is None:
            listed, (*windows, low, high) = (0, 0, 0, row, 0), self._list(touch, sizes)
            skipped = low // bucket * parts + low % bucket // slab
            slabs = (high - 1) // bucket * parts + (high - 1) % bucket // slab + 1 - skipped
        else:
            flat, values = index.flat, touch.values
            if row > unit > SLAB:  # A slab must not reach into two such cells.
                # Clamped, or a row far out of range could overflow into range.
                cells = index._replace(flat=flat.clamp(-1, total // row)).deepened(shape, depth)
                return self._record(self._keep(touch._replace(index=cells)))
            count, address = flat.numel(), values[0].data_ptr() if values else 0
            listed, windows = (flat.data_ptr(), count, address, row, self.entries), [0, 0, 0]
            skipped, slabs = 0, buckets * parts
            self.entries, self.work = self.entries + count, self.work + count * max(row, 32)
        planes = [0 if plane is None else plane.data_ptr() for plane in touch.planes]
        record = _pack(
            *(touch.group, total, unit, tensor.data_ptr(), *planes, *[0] * (3 - len(planes))),
            0 if touch.dense is None else touch.dense.data_ptr(),
            repeats,
            *_mask(touch.allowed, sizes, unit),
            *_mask(touch.frozen, sizes, unit),
            *(self._clocks(touch.grids, unit) if touch.grids else _NO_CLOCKS),
            *(self._most_ticks, touch.clock.wide, touch.clock.fresh, *listed, *windows),
            *(shift, bucket, slab, parts, buckets, self.buckets, self.slabs, slabs, skipped),
            *(touch.clock.count, *touch.clock.scalars, 0.0, 0.0)[:3],
        )
        self.buckets, self.slabs = self.buckets + buckets + 2, self.slabs + slabs
        return record

    def _clocks(self, grids: Sequence[Tensor], unit: int) -> list[int]:
        """Several threads step a cell that is larger than a slab, so they read a copy."""
        old = self._keep([grid.clone() for grid in grids]) if unit > SLAB else grids
        none = [0] * (3 - len(grids))
        return [*map(Tensor.data_ptr, old), *none, *map(Tensor.data_ptr, grids), *none]

    def _list(self, touch: Touch, sizes: Sequence[int]) -> tuple[int, ...]:
        """The fields for its windows, and the offsets between which they all lie."""
        count, depth = len(touch.windows), len(touch.windows[0])
        sizes, strides = tuple(sizes[: depth + 1]), sizes[1:]
        forms = [_lines(sizes, *map(len, each), *map(_STEP, each)) for each in touch.windows]
        first, fields, low, high = len(self._windows), max(map(len, forms)), sizes[0], 0
        addresses = map(Tensor.data_ptr, touch.values) if touch.values else [0] * count
        for address, ranges, form in zip(addresses, touch.windows, forms, strict=True):
            span, work, length, *repeats = form
            corner = sum(map(mul, map(_START, ranges), strides))
            padding = [1, sizes[0]] * ((fields - len(form)) // 2)
            self._windows += address, corner, corner + span, length, *padding, *repeats
            self.work, low, high = self.work + work, min(low, corner), max(high, corner + span)
        return count, first, fields + 1, low, high

    def _keep(self, item: T) -> T:
        self._kept.append(item)
        return item


@functools.lru_cache(1024)
def _cuts(unit: int, row: int, most: int) -> tuple[int, ...]:
    """A bucket has `2 ** shift` rows. It is one slab, unless a row alone takes several."""
    shift = max(most // row, 1).bit_length() - 1
    slab = min(bucket := row << shift, SLAB // unit * unit or SLAB)
    return shift, bucket, slab, -(-bucket // slab)


def _mask(grid: Tensor | None, sizes: Sequence[int], unit: int) -> tuple[int, int]:
    return (0, 1) if grid is None else (grid.data_ptr(), sizes[grid.ndim] // unit)


@functools.lru_cache(1024)
def _lines(sizes: tuple[int, ...], *form: int) -> tuple[int, ...]:
    """From a count and then a step for each dimension: a window's span, its size and its lines.

    Dimensions that follow on from each other become one.
    """
    depth, span, length, repeats = len(sizes) - 1, sizes[-1], sizes[-1], list[int]()
    for dim in reversed(range(depth)):
        count, stride = form[dim], form[depth + dim] * sizes[dim + 1]
        span += (count - 1) * stride
        if not repeats and stride == length:
            length *= count
        elif repeats and stride == repeats[0] * repeats[1]:
            repeats[0] *= count
        elif count > 1:
            repeats[:0] = count, stride
    return span, length * math.prod(repeats[::2]), length, *(repeats or (1, sizes[0]))
