"""Which cells of a slab are touched, and the sums of their gradients, on a thread's desk."""

from typing import Any

import numpy as np

from optimgr._kernels.cpu.fetching import AHEAD, prefetch_lines, prefetch_state
from optimgr._kernels.cpu.jobs import FLAGS, RUN_OF, RUNS, SLAB, SUMS, WINDOW_FIELDS
from optimgr._kernels.cpu.loops import WIDTH, add_to_sums
from optimgr._native.compiler import fill_bytes, kernel, pointer, size_of
from optimgr._native.subroutines import called, inlined

NARROW = 16  # Numbers. Cells with fewer go through a vector together.
_MUCH = 8  # A slab is swept if more than one cell in this many is touched.
_ROW_WORK = 32  # Numbers. A narrower row takes as long, to find and to fetch.
BYTE, TICK = np.uint8(0), np.int32(0)


@kernel
def lay_out(jobs: Any) -> Any:
    """Number the slabs and sort each index. Returns the room, and a job out of range or -1.

    It has a word for each slab, and then each job's entries and where its buckets start.
    """
    words = 0
    for job in jobs:
        if job.entries:
            job.slabs = job.strips = job.buckets * job.parts
            job.work = job.entries * max(job.row, _ROW_WORK)
        job.first_slab, words = words, words + job.slabs
    for job in jobs:
        job.first_entry, job.first_bucket = words, words + job.entries
        words += job.entries + job.buckets + 2
    room = np.empty(words, np.int64)
    for number in range(len(jobs)):
        if not _sort(jobs[number], np.int64(room.ctypes.data)):
            return room, number
    return room, -1


@inlined
def _sort(job: Any, room: Any) -> Any:
    """By bucket, keeping equal rows in turn. False if a row is out of range.

    An entry has a position in the index, and its row within the bucket.
    """
    index, shift, rows = pointer(job.index, 0), job.shift, job.total // job.row
    entries, starts = pointer(room, 0), pointer(room + 8 * job.first_bucket, 0)
    fill_bytes(room + 8 * job.first_bucket, 0, 8 * (job.buckets + 2))
    for i in range(job.entries):
        if not 0 <= index[i] < rows:
            return False
        starts[(index[i] >> shift) + 2] += 1
    starts[0] = starts[1] = job.first_entry
    for bucket in range(2, job.buckets + 2):
        starts[bucket] += starts[bucket - 1]
    for i in range(job.entries):
        bucket = (index[i] >> shift) + 1
        entries[starts[bucket]] = i * SLAB + (index[i] & (1 << shift) - 1)
        starts[bucket] += 1
    return True


@inlined
def _flag(job: Any, zero: Any, desk: Any, cell: Any, cells: Any, size: Any, values: Any) -> None:
    """Flag `cells`, and add to their sums the `size` numbers at `values`."""
    if cells == 1:
        pointer(desk + FLAGS, BYTE)[cell] = 1
    else:
        fill_bytes(desk + FLAGS + cell, 1, cells)
    if values:
        add_to_sums(zero, desk + SUMS + cell * job.unit * max(size_of(zero), 4), values, size)


@inlined
def note_run(desk: Any, count: Any, cell: Any, cells: Any, grad: Any) -> None:
    """List a run of cells, with the address of its gradient unless that is summed or dense."""
    run = pointer(desk + RUNS + 24 * count, 0)
    run[0], run[1], run[2] = cell, cells, grad


@called
def flag_rows(job: Any, zero: Any, here: Any, entries: Any, skip: Any) -> Any:
    """Returns the number of runs, or -1 for a sweep. A row that comes once needs no sum."""
    (desk, start, stop, cells), (order, first, last) = here, entries
    items, size = pointer(order, 0), size_of(zero)
    length, count, flags = min(job.row, stop - start), 0, pointer(desk + FLAGS, BYTE)
    per_row, end = (length + job.unit - 1) // job.unit, job.first_entry + job.entries - 1
    is_much = (last - first) * per_row * _MUCH > cells and job.unit < NARROW
    run_of = pointer(desk + RUN_OF, TICK)
    for entry in range(first, last):
        position, cell = items[entry] // SLAB, items[entry] % SLAB * per_row
        values = job.listed and job.listed + (position * job.row + skip) * size
        ahead = items[min(entry + 2 * AHEAD, end)] // SLAB
        if job.listed:
            prefetch_lines(job.listed + ahead * job.row * size, length * size)
        if is_much:
            _flag(job, zero, desk, cell, per_row, length, values)
        elif flags[cell]:
            own = pointer(desk + RUNS + 24 * run_of[cell] + 16, 0)
            _flag(job, zero, desk, cell, per_row, length, own[0])
            own[0] = 0
            _flag(job, zero, desk, cell, per_row, length, values)
        else:
            note_run(desk, count, cell, per_row, values)
            _flag(job, zero, desk, cell, per_row, length, 0)
            run_of[cell], count = count, count + 1
    return -1 if is_much else count


@called
def flag_windows(job: Any, zero: Any, here: Any, windows: Any) -> Any:
    """Returns the number of runs, or -1 for a sweep. A window is lines that lie at strides."""
    (desk, start, stop, cells), size, count, flagged = here, size_of(zero), 0, 0
    for number in range(job.windows):
        window = pointer(windows + 8 * (job.first_window + number * job.window_fields), 0)
        values, corner, end, length = window[0], window[1], window[2], window[3]
        if end <= start or corner >= stop:
            continue
        line, lines, rest = 0, 1, max(start - corner, 0)
        for field in range(WINDOW_FIELDS, job.window_fields, 2):  # The last line before `start`.
            along = min(rest // window[field + 1], window[field] - 1)
            line, lines = line * window[field] + along, lines * window[field]
            rest -= along * window[field + 1]
        inner, stride = window[job.window_fields - 2], window[job.window_fields - 1]
        is_direct = job.windows == 1 and length >= WIDTH * WIDTH * min(job.unit, NARROW) // 2
        is_direct |= job.repeats > 1  # Sums would hold only one of them.
        at, left = 0, 0
        while line < lines and at < stop:
            if not left:
                at, rest, left = corner, line, inner - line % inner
                for field in range(job.window_fields - 2, WINDOW_FIELDS - 1, -2):
                    at, rest = at + rest % window[field] * window[field + 1], rest // window[field]
            low, high = max(at, start), min(at + length, stop)
            if low < high:
                cell, run = (low - start) // job.unit, (high - low + job.unit - 1) // job.unit
                grad = values and values + (line * length + low - at) * size
                _flag(job, zero, desk, cell, run, high - low, 0 if is_direct else grad)
                flagged += 0 if is_direct else run
                if flagged * _MUCH <= cells:
                    prefetch_state(job, low, start // job.unit + cell, high - low, size)
                    note_run(desk, count, cell, run, grad if is_direct else 0)
                    count += 1
            line, left = line + 1, left - 1
            at += stride if left else 0
    return count if flagged * _MUCH <= cells else -1


@called
def unflag(address: Any, count: Any, mask: Any, repeat: Any, cell: Any, unwanted: Any) -> None:
    """Each value of the mask stands for `repeat` cells."""
    flags, grid = pointer(address, BYTE), pointer(mask, BYTE)
    if repeat == 1:
        for i in range(count):
            flags[i] &= (grid[cell + i] != 0) != unwanted
        return
    for coarse in range(cell // repeat, (cell + count - 1) // repeat + 1):
        if (grid[coarse] != 0) == unwanted:
            low = max(coarse * repeat - cell, 0)
            fill_bytes(address + low, 0, min((coarse + 1) * repeat - cell, count) - low)
