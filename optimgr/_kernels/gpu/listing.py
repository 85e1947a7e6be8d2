"""One sorted list of the rows that all indices, and windows that may overlap, pick in one step.

Each tensor's rows are numbered after those of the one before, so one sort serves all of them.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from optimgr._columns import Ints
from optimgr._kernels.devices import assert_within
from optimgr._kernels.gpu import launching
from optimgr._kernels.gpu.mirrors import upload
from optimgr._kernels.gpu.transfer import THREADS, cut, find
from optimgr._kernels.tables import OutOfRange, Ranges, Touch

# A source is an index or a window, and a column of a table with these rows.
(
    FIRST_BLOCK,
    FIRST,  # Its place in the list.
    STRAY,  # The first column is given 1 more than an OWNER whose index is out of range.
    OWNER,
    BASE,  # The key of its tensor's first row.
    LIMIT,
    ROW_BYTES,
    ENTRIES,
    VALUES,
    INDEX,
    WINDOW,  # As `window_fields` gives it.
) = map(tl.constexpr, range(11))


class Listing(NamedTuple):
    keys: Tensor  # Sorted. Equal ones keep their order.
    places: Tensor  # For each key, the address of its values.
    bases: Ints  # For each touch, the key of its tensor's first row.


def listed(touches: Mapping[int, Touch], device: torch.device) -> Listing:
    """An index that is out of range raises on a CPU, and trips an assertion on a GPU."""
    columns, bases = [], [0]
    for owner, touch in touches.items():
        limit = math.prod(touch.tensor.shape[: cut_depth(touch)])
        shared = 0, 0, 0, owner, bases[-1], limit, touch.tensor.nbytes // limit
        columns += [(*shared, *source) for source in _sources(touch)]
        bases.append(bases[-1] + limit)
    table = as_table(columns)
    table[FIRST_BLOCK], blocks = cut(table[ENTRIES], THREADS.value)
    table[FIRST] = np.cumsum(table[ENTRIES]) - table[ENTRIES]
    sources = upload(table, device)
    keys, places = torch.empty((2, table[ENTRIES].sum()), dtype=torch.int64, device=device)
    launching.launch(list_rows, blocks, sources, keys, places)
    if (stray := sources[STRAY.value, :1]).is_cpu and stray:
        raise OutOfRange(int(stray) - 1)
    assert_within(stray, 1)
    keys, order = keys.sort(stable=True)
    return Listing(keys, places.index_select(0, order), np.array(bases[:-1]))


def cut_depth(touch: Touch) -> int:
    """The dimensions among which its rows are picked."""
    return touch.index.depth if touch.index else len(touch.windows[0])


def rows_in(ranges: Ranges) -> int:
    return math.prod(map(len, ranges))


def window_fields(ranges: Ranges, shape: torch.Size) -> list[int]:
    """Its first row, its dimensions, and then a count and a stride for each, the last first."""
    fields, rows = [0, len(ranges)], 1
    for dim in reversed(range(len(ranges))):
        fields[0] += ranges[dim].start * rows
        fields += len(ranges[dim]), ranges[dim].step * rows
        rows *= shape[dim]
    return fields


def as_table(columns: list[tuple[int, ...]]) -> Ints:
    """Short ones end in zeros."""
    height = max(map(len, columns))
    rows = [(*column, *[0] * (height - len(column))) for column in columns]
    return np.ascontiguousarray(np.array(rows, np.int64).T)


def _sources(touch: Touch) -> Iterator[tuple[int, ...]]:
    values = [each.data_ptr() for each in touch.values] or [0] * (len(touch.windows) or 1)
    if touch.index:
        yield touch.index.flat.numel(), values[0], touch.index.flat.data_ptr()
    for ranges, address in zip(touch.windows, values, strict=False):
        yield rows_in(ranges), address, 0, *window_fields(ranges, touch.tensor.shape)


@triton.jit(do_not_specialize=["sources"], do_not_specialize_on_alignment=["places"])
def list_rows(table: tensor, sources: tl.int64, keys: tensor, places: tensor) -> None:
    number, block = find(table + sources * FIRST_BLOCK, sources)
    source, entry = table + number, block * THREADS + tl.arange(0, THREADS)
    live, index = entry < tl.load(source + sources * ENTRIES), tl.load(source + sources * INDEX)
    if index != 0:
        row = tl.load(index.to(tl.pointer_type(tl.int64)) + entry, live, other=0)
    else:
        row = window_row(source + sources * WINDOW, sources, entry)
    is_stray = live & ((row < 0) | (row >= tl.load(source + sources * LIMIT)))
    tl.store(table + sources * STRAY + 0 * entry, tl.load(source + sources * OWNER) + 1, is_stray)
    at = tl.load(source + sources * FIRST) + entry
    tl.store(keys + at, tl.load(source + sources * BASE) + tl.where(is_stray, 0, row), live)
    values, size = tl.load(source + sources * VALUES), tl.load(source + sources * ROW_BYTES)
    tl.store(places + at, values + entry * size, live)


@triton.jit
def window_row(field: tensor, columns: tensor, entry: tensor) -> tensor:
    """The tensor's row that is number `entry` of the window at `field`."""
    row, left = tl.load(field) + 0 * entry, tl.load(field + columns)
    while left > 0:
        field += 2 * columns
        row += entry % tl.load(field) * tl.load(field + columns)
        entry, left = entry // tl.load(field), left - 1
    return row
