"""Region steps as the CPU kernel takes them: a record for each tensor, and a list of windows."""

import functools
import math
from array import array
from collections.abc import Sequence
from operator import attrgetter, mul
from struct import Struct
from typing import NamedTuple, TypeVar

import attrs
import numpy as np
import torch
from torch import Tensor

from optimgr._kernels.cpu.loops import KEPT_BYTES, TABLE_BYTES
from optimgr._kernels.tables import Feed, Ranges, Reached, Rows, Touch, cell_sizes

T = TypeVar("T")

SLAB = 1 << 15  # Numbers at most. Their sums and flags stay in the second-level cache.
# Where rows repeat the same clocks, a slab is some columns of a band of rows. Threads that share
# out columns alone are no faster than one, since each fetches ahead into the other's.
_COLUMNS, _BAND = 8192, 32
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

# A record is joined from these sections, so that what a touch lacks costs it nothing.
_SECTIONS = [
    # `unit` numbers make a cell, and `row` belong to each entry of the index. `repeats` stretches
    # of `total` numbers have the same clocks, and each `band` of them has `strips` slabs.
    "total unit row repeats band shift bucket slab parts buckets",
    "first_repeat first_slab first_entry first_bucket",  # The kernels fill these in.
    "group values dense most_ticks",
    "windows first_window window_fields work slabs strips skipped",
    "allowed allowed_repeat frozen frozen_repeat",
    "plane0 plane1 plane2",
    "ticks grid0 grid1",  # Where clocks are read.
    "new_ticks new_grid0 new_grid1",  # Where they are written.
    # From `count` on, with the scalars: the one clock of a job without `ticks`, and the result.
    "wide fresh index entries listed count",
]
_NAMES = " ".join(_SECTIONS).split()
JOB = np.dtype([*((name, "i8") for name in _NAMES), ("scalar0", "f8"), ("scalar1", "f8")])
_CUT, _FIRSTS, _HEAD, _WINDOWS, _MASKS, _THREE, *_ = (
    Struct(f"{len(each.split())}q") for each in _SECTIONS
)
_TAIL, _RESULT = Struct("6q2d"), Struct(f"{JOB.itemsize - 24}xq2d")
_SIZE, _FEED_AT, _write_feed = JOB.itemsize, 8 * _NAMES.index("index"), Struct("4q").pack_into
_NO_WINDOWS, _NO_MASKS, _NO_PLANES = (bytes(each.size) for each in (_WINDOWS, _MASKS, _THREE))
_NO_GRIDS, _NO_INDEX = 2 * _NO_PLANES, (0, 0, 0)
_START, _STEP = attrgetter("start"), attrgetter("step")


class _Cut(NamedTuple):
    """How tensors of one shape are cut. A bucket is one slab, unless a row alone takes several."""

    section: bytes
    sizes: tuple[int, ...]
    unit: int
    row: int
    repeats: int
    band: int
    bucket: int
    slab: int
    parts: int


class Jobs:
    """The tables of one launch. `windows` is the address of their fields."""

    def __init__(self, touches: Sequence[Touch], counts_steps: bool) -> None:
        self._most_ticks = 2**31 - 1 if counts_steps else 1
        self._windows = array("q")
        self._sections: list[bytes] = []
        self.copies: list[object] = []  # Made for one launch.
        for touch in touches:
            self._add(touch)
        self._bytes = bytearray().join(self._sections)
        self.records = np.frombuffer(self._bytes, JOB)
        self.windows = self._windows.buffer_info()[0]

    def feed(self, feeds: Sequence[Feed]) -> None:
        """Put other rows into the records."""
        at = _FEED_AT
        for index, values, count in feeds:
            _write_feed(self._bytes, at, index.data_ptr(), index.numel(), values.data_ptr(), count)
            at += _SIZE

    def reached(self) -> list[Reached]:
        """After the launch."""
        return list(_RESULT.iter_unpack(self._bytes))

    def _add(self, touch: Touch) -> None:
        tensor, index, depth, clock = touch.tensor, touch.index, touch.depth, touch.clock
        cut = _cut(tensor.shape, tensor.is_complex(), depth, index and index.depth, touch.by_column)
        if index and cut.row > cut.unit > SLAB:  # A slab must not reach into two such cells.
            # Clamped, or a row far out of range could overflow into range.
            rows = Rows(index.flat.clamp(-1, cut.sizes[0] // cut.row), index.depth)
            deeper = attrs.evolve(touch, index=rows.deepened(tensor.shape, depth))
            return self._add(self._keep(deeper))
        memory = tensor.data_ptr(), 0 if touch.dense is None else touch.dense.data_ptr()
        rows_at, scalars = _NO_INDEX, (*clock.scalars, 0.0, 0.0)[:2]
        if index:
            listed = touch.values[0].data_ptr() if touch.values else 0
            rows_at = index.flat.data_ptr(), index.flat.numel(), listed
        self._sections += (
            cut.section,
            _HEAD.pack(touch.group, *memory, self._most_ticks),
            _NO_WINDOWS if index else self._list(touch, cut),
            _NO_MASKS if touch.allowed is touch.frozen is None else _masks(touch, cut),
            _addresses(*touch.planes) if touch.planes else _NO_PLANES,
            self._grids(touch.grids, cut) if touch.grids else _NO_GRIDS,
            _TAIL.pack(clock.wide, clock.fresh, *rows_at, clock.count, *scalars),
        )
        return None

    def _grids(self, grids: Sequence[Tensor], cut: _Cut) -> bytes:
        """Where one clock reaches into several slabs, their threads read a copy."""
        old = new = _addresses(*grids)
        if cut.unit > SLAB or cut.repeats > cut.band:
            old = _addresses(*self._keep([grid.clone() for grid in grids]))
        return old + new

    def _list(self, touch: Touch, cut: _Cut) -> bytes:
        count, first = len(touch.windows), len(self._windows)
        listing = _windows if count > 1 else _lone_window
        words, section = listing(cut, *touch.windows)
        self._windows += words
        if touch.values:
            addresses = array("q", map(Tensor.data_ptr, touch.values))
            self._windows[first :: len(words) // count] = addresses
        return _WINDOWS.pack(count, first, len(words) // count, *section)

    def _keep(self, item: T) -> T:
        self.copies.append(item)
        return item


@functools.lru_cache(1024)
def _cut(shape: torch.Size, is_complex: bool, depth: int, indexed: int | None, alike: bool) -> _Cut:
    """For cells of `depth`, any index of depth `indexed`, and rows whose clocks may be `alike`."""
    sizes, repeats, most = cell_sizes(shape, is_complex), 1, SLAB
    if alike:
        sizes, depth, repeats, most = sizes[1:], depth - 1, shape[0], _COLUMNS
    total, unit, row = sizes[0], sizes[depth], sizes[depth if indexed is None else indexed]
    shift = max(most // row, 1).bit_length() - 1  # A bucket has `2 ** shift` rows.
    slab = min(bucket := row << shift, SLAB // unit * unit or SLAB)
    cuts, band = (bucket, slab, -(-bucket // slab)), max(SLAB // total, _BAND)
    buckets = 0 if indexed is None else -(-total // bucket)
    section = _CUT.pack(total, unit, row, repeats, band, shift, *cuts, buckets)
    section += bytes(_FIRSTS.size)
    return _Cut(section, sizes, unit, row, repeats, band, *cuts)


def _windows(cut: _Cut, *windows: Ranges) -> "tuple[array[int], tuple[int, ...]]":
    """Their fields without addresses, and the job's `work`, `slabs`, `strips` and `skipped`."""
    sizes, strides = cut.sizes[: len(windows[0]) + 1], cut.sizes[1:]
    forms = [_lines(sizes, *map(len, each), *map(_STEP, each)) for each in windows]
    words, fields, work, low, high = list[int](), max(map(len, forms)), 0, sizes[0], 0
    for ranges, form in zip(windows, forms, strict=True):
        span, size, length, *repeats = form
        corner = sum(map(mul, map(_START, ranges), strides))
        padding = [1, sizes[0]] * ((fields - len(form)) // 2)
        words += 0, corner, corner + span, length, *padding, *repeats
        work, low, high = work + size, min(low, corner), max(high, corner + span)
    first, last = (
        at // cut.bucket * cut.parts + at % cut.bucket // cut.slab for at in (low, high - 1)
    )
    strips, bands = last + 1 - first, -(-cut.repeats // cut.band)
    return array("q", words), (work * cut.repeats, strips * bands, strips, first)


_lone_window = functools.lru_cache(1024)(_windows)  # Mostly all of a tensor, step after step.


def _addresses(*tensors: Tensor | None) -> bytes:
    """Of three at most."""
    a, b, c, *_ = *tensors, None, None, None
    return _THREE.pack(
        0 if a is None else a.data_ptr(),
        0 if b is None else b.data_ptr(),
        0 if c is None else c.data_ptr(),
    )


def _masks(touch: Touch, cut: _Cut) -> bytes:
    fields: list[int] = []
    for grid in touch.allowed, touch.frozen:
        fields += (0, 0) if grid is None else (grid.data_ptr(), cut.sizes[grid.ndim] // cut.unit)
    return _MASKS.pack(*fields)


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
