"""The kernel for regions. It takes rows, windows and masks as `jobs.py` lists them.

Each tensor is cut into *slabs*, which threads share out. A thread flags the cells of a slab that
are touched, and adds up their gradients, in memory of its own that stays in its cache. Then it
steps what it has flagged: run by run, or in one sweep under the flags where there is much.

Offsets and sizes count real numbers. A cell is what has one clock, or one flag.
"""

from typing import Any

import numpy as np

from optimgr._kernels.cpu.jobs import (
    FACTORS,
    FLAGS,
    PICKED,
    RUN_OF,
    RUNS,
    SLAB,
    SUMS,
    WINDOW_FIELDS,
)
from optimgr._kernels.cpu.loops import WIDTH, add_to_sums, update_cells, update_run
from optimgr._kernels.cpu.team import shared
from optimgr._native.compiler import (
    called,
    fill_bytes,
    inlined,
    kernel,
    parallel_kernel,
    pointer,
    prefetch,
    size_of,
)

_NARROW = 16  # Numbers. Cells with fewer go through a vector together.
_MUCH = 8  # A slab is swept if more than one cell in this many is touched.
_AHEAD = 8  # Cells whose memory is on its way.
_PREFETCHED = 512  # Bytes. The processor's own prefetcher takes over on a longer stretch.
_BYTE, _TICK = np.uint8(0), np.int32(0)


@kernel
def sort(jobs: Any, order: Any, starts: Any) -> Any:
    """Order each index by bucket, keeping equal rows in turn. Returns a job out of range, or -1.

    An item of `order` has a position in the index, and its row within the bucket. `starts` is zero.
    """
    for number in range(len(jobs)):
        job = jobs[number]
        index, shift, first = pointer(job.index, 0), job.shift, job.first_bucket
        rows = job.total // job.row
        for i in range(job.entries):
            if not 0 <= index[i] < rows:
                return number
            starts[first + (index[i] >> shift) + 2] += 1
        starts[first] = starts[first + 1] = job.first_entry
        for bucket in range(first + 2, first + 2 + job.buckets):
            starts[bucket] += starts[bucket - 1]
        for i in range(job.entries):
            bucket = first + (index[i] >> shift) + 1
            order[starts[bucket]] = i * SLAB + (index[i] & (1 << shift) - 1)
            starts[bucket] += 1
    return -1


@parallel_kernel
def step(
    jobs: Any,
    order: Any,
    starts: Any,
    windows: Any,
    oldest: Any,
    options: Any,
    zero: Any,
    desks: Any,
    crew: Any,
) -> None:
    """Leaves in each job the highest count that it reached, with that cell's scalars.

    `oldest` has room for each slab.
    """
    lists = np.int64(order.ctypes.data), np.int64(starts.ctypes.data), np.int64(windows.ctypes.data)
    _share(crew, len(oldest), 1, (jobs, lists, oldest, options, zero, desks))
    for job in jobs:
        if not job.ticks:
            ages, clock = (desks[0], desks[2] + job.group), _clock(job, 0)
            nowhere = 0, 0, 0, 0, False
            advanced = update_run(options[job.group], zero, ages, nowhere, (0, False), 0, clock)
            job.count, job.scalar0, job.scalar1 = job.count + 1, advanced[0], advanced[1]
            continue
        found = job.first_slab
        for slab in range(job.first_slab, job.first_slab + job.slabs):
            found = slab if oldest[slab] > oldest[found] else found
        job.count = oldest[found]
        if job.count and job.grid0:
            cell = _extent(job, found)[1] // job.unit
            while pointer(job.new_ticks, _TICK)[cell] != job.count:
                cell += 1
            job.scalar0 = _read(job.new_grid0, cell, job.wide)
            job.scalar1 = _read(job.new_grid1, cell, job.wide)


@shared
def _share(
    thread: Any,
    low: Any,
    high: Any,
    jobs: Any,
    lists: Any,
    oldest: Any,
    options: Any,
    zero: Any,
    desks: Any,
) -> None:
    number, desk, starts = 0, desks[0] + thread * desks[1], pointer(lists[1], 0)
    for slab in range(low, high):
        while slab >= jobs[number].first_slab + jobs[number].slabs:
            number += 1
        job, oldest[slab] = jobs[number], 0
        bucket, start, stop = _extent(job, slab)
        at = job.first_bucket + (bucket if job.entries else 0)
        entries = lists[0], starts[at], starts[at + 1]
        if job.entries and entries[1] == entries[2]:
            continue
        here = desk, start, stop, (stop - start + job.unit - 1) // job.unit
        if job.entries:
            runs = _flag_rows(job, zero, here, entries, start - bucket * job.bucket)
        else:
            runs = _flag_windows(job, zero, here, lists[2])
        if runs < 0:
            _note(desk, 0, 0, here[3], 0)
        o, ages = options[job.group], (desk, desks[2] + job.group)
        oldest[slab] = _step(job, o, zero, ages, here, abs(runs), entries)


@inlined
def _extent(job: Any, slab: Any) -> Any:
    """Its bucket, and its first and last offsets."""
    bucket, part = divmod(slab - job.first_slab + job.skipped, job.parts)
    start = bucket * job.bucket + part * job.slab
    return bucket, start, min(start + job.slab, min((bucket + 1) * job.bucket, job.total))


@inlined
def _flag(job: Any, zero: Any, desk: Any, cell: Any, cells: Any, size: Any, values: Any) -> None:
    """Flag `cells`, and add to their sums the `size` numbers at `values`."""
    if cells == 1:
        pointer(desk + FLAGS, _BYTE)[cell] = 1
    else:
        fill_bytes(desk + FLAGS + cell, 1, cells)
    if values:
        add_to_sums(zero, desk + SUMS + cell * job.unit * max(size_of(zero), 4), values, size)


@inlined
def _note(desk: Any, count: Any, cell: Any, cells: Any, grad: Any) -> None:
    """List a run of cells, with the address of its gradient unless that is summed or dense."""
    run = pointer(desk + RUNS + 24 * count, 0)
    run[0], run[1], run[2] = cell, cells, grad


@called
def _flag_rows(job: Any, zero: Any, here: Any, entries: Any, skip: Any) -> Any:
    """Returns the number of runs, or -1 for a sweep. A row that comes once needs no sum."""
    (desk, start, stop, cells), (order, first, last) = here, entries
    items, size = pointer(order, 0), size_of(zero)
    length, count, flags = min(job.row, stop - start), 0, pointer(desk + FLAGS, _BYTE)
    per_row, end = (length + job.unit - 1) // job.unit, job.first_entry + job.entries - 1
    is_much = (last - first) * per_row * _MUCH > cells and job.unit < _NARROW
    run_of = pointer(desk + RUN_OF, _TICK)
    for entry in range(first, last):
        position, cell = items[entry] // SLAB, items[entry] % SLAB * per_row
        values = job.listed and job.listed + (position * job.row + skip) * size
        ahead = items[min(entry + 2 * _AHEAD, end)] // SLAB
        if job.listed:
            _prefetch(job.listed + ahead * job.row * size, length * size)
        if is_much:
            _flag(job, zero, desk, cell, per_row, length, values)
        elif flags[cell]:
            own = pointer(desk + RUNS + 24 * run_of[cell] + 16, 0)
            _flag(job, zero, desk, cell, per_row, length, own[0])
            own[0] = 0
            _flag(job, zero, desk, cell, per_row, length, values)
        else:
            _note(desk, count, cell, per_row, values)
            _flag(job, zero, desk, cell, per_row, length, 0)
            run_of[cell], count = count, count + 1
    return -1 if is_much else count


@called
def _flag_windows(job: Any, zero: Any, here: Any, windows: Any) -> Any:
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
        is_direct = job.windows == 1 and length >= WIDTH * WIDTH * min(job.unit, _NARROW) // 2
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
                    _prefetch_state(job, low, start // job.unit + cell, high - low, size)
                    _note(desk, count, cell, run, grad if is_direct else 0)
                    count += 1
            line, left = line + 1, left - 1
            at += stride if left else 0
    return count if flagged * _MUCH <= cells else -1


@called
def _step(job: Any, o: Any, zero: Any, ages: Any, here: Any, runs: Any, entries: Any) -> Any:
    """Step the flagged cells of some runs, and clear them. Returns the highest age.

    Narrow cells go by the vector. The others are picked out, and then stepped one by one.
    """
    (desk, start, stop, cells), size, found, oldest = here, size_of(zero), 0, 0
    base, length, picked = start // job.unit, min(job.unit, stop - start), pointer(desk + PICKED, 0)
    for number in range(runs):
        run = pointer(desk + RUNS + 24 * number, 0)
        first, count, grad, done = run[0], run[1], run[2], 0
        summed, flags = not (grad or job.dense), desk + FLAGS + first
        if not grad:
            grad = job.dense + (start + first * job.unit) * size
            grad = desk + SUMS + first * job.unit * max(size, 4) if summed else grad
            if job.windows and job.unit < _NARROW and count > WIDTH // 2:  # To whole vectors.
                count = min(count + -count % WIDTH, cells - first)
        if job.allowed:
            _unflag(flags, count, job.allowed, job.allowed_repeat, base + first, False)
        if job.frozen:
            _unflag(flags, count, job.frozen, job.frozen_repeat, base + first, True)
        if job.unit < _NARROW and count >= WIDTH:
            done = count - count % WIDTH
            those = base + first, done, flags, desk + FACTORS
            oldest = max(oldest, update_cells(o, zero, ages, job, (grad, summed), those))
            fill_bytes(flags, 0, done)
        for i in range(done, count):
            picked[2 * found] = 2 * (base + first + i) + summed
            picked[2 * found + 1] = grad + i * length * (max(size, 4) if summed else size)
            found += pointer(flags, _BYTE)[i]
            pointer(flags, _BYTE)[i] = 0
    oldest = max(oldest, _step_picked(job, o, zero, ages, here, found, entries))
    for number in range(0 if job.dense else runs):
        run, cell = pointer(desk + RUNS + 24 * number, 0), length * max(size, 4)
        if not run[2]:
            fill_bytes(desk + SUMS + run[0] * cell, 0, run[1] * cell)
    return oldest


@called
def _step_picked(
    job: Any, o: Any, zero: Any, ages: Any, here: Any, found: Any, entries: Any
) -> Any:
    """Each has a cell's number with a bit that is set for a sum, and its gradient's address."""
    (desk, start, stop, _), (order, entry, last), size = here, entries, size_of(zero)
    picked, length, oldest = pointer(desk + PICKED, 0), min(job.unit, stop - start), 0
    for repeat in range(job.repeats):
        skip = start % job.unit + repeat * job.total  # A slab may start within a very wide cell.
        for turn in range(found):
            if job.entries:  # Rows are far apart, so this looks beyond the slab.
                for _ in range(min((last - entry) // (found - turn), _AHEAD)):
                    _prefetch_row(job, order, entry, size)
                    entry += 1
            elif turn + _AHEAD < found:
                cell = picked[2 * (turn + _AHEAD)] >> 1
                _prefetch_state(job, skip + cell * job.unit, cell, length, size)
            cell, summed = picked[2 * turn] >> 1, picked[2 * turn] & 1 != 0
            at, clock = (skip + cell * job.unit) * size, _clock(job, cell)
            memory = job.values + at, job.plane0 + at, job.plane1 + at, job.plane2 + at, False
            gradient = picked[2 * turn + 1] + repeat * job.total * size, summed
            advanced = update_run(o, zero, ages, memory, gradient, length, clock)
            if job.ticks and repeat == job.repeats - 1:
                pointer(job.new_ticks, _TICK)[cell] = min(clock[0], job.most_ticks)
                _write(job.new_grid0, cell, job.wide, advanced[0])
                _write(job.new_grid1, cell, job.wide, advanced[1])
                oldest = max(oldest, clock[0])
    return oldest


@called
def _unflag(address: Any, count: Any, mask: Any, repeat: Any, cell: Any, unwanted: Any) -> None:
    """Each value of the mask stands for `repeat` cells."""
    flags, grid = pointer(address, _BYTE), pointer(mask, _BYTE)
    if repeat == 1:
        for i in range(count):
            flags[i] &= (grid[cell + i] != 0) != unwanted
        return
    for coarse in range(cell // repeat, (cell + count - 1) // repeat + 1):
        if (grid[coarse] != 0) == unwanted:
            low = max(coarse * repeat - cell, 0)
            fill_bytes(address + low, 0, min((coarse + 1) * repeat - cell, count) - low)


@inlined
def _clock(job: Any, cell: Any) -> Any:
    """As `update_run` takes it."""
    if not job.ticks:
        return job.count + 1, job.fresh != 0, job.wide != 0, job.scalar0, job.scalar1
    ticks = pointer(job.ticks, _TICK)[cell]
    first, second = _read(job.grid0, cell, job.wide), _read(job.grid1, cell, job.wide)
    return ticks + 1, ticks == 0, job.wide != 0, first, second


@inlined
def _read(grid: Any, cell: Any, wide: Any) -> Any:
    if not grid:
        return 0.0
    return pointer(grid, 0.0)[cell] if wide else np.float64(pointer(grid, np.float32(0))[cell])


@inlined
def _write(grid: Any, cell: Any, wide: Any, value: Any) -> None:
    if grid and wide:
        pointer(grid, 0.0)[cell] = value
    elif grid:
        pointer(grid, np.float32(0))[cell] = value


@inlined
def _prefetch(address: Any, size: Any) -> None:
    for line in range(address & -64, address + min(size, _PREFETCHED), 64):
        prefetch(line)


@inlined
def _prefetch_row(job: Any, order: Any, entry: Any, size: Any) -> None:
    """One that is some way ahead of `entry`, and its place in the index further on."""
    items, end = pointer(order, 0), job.first_entry + job.entries - 1
    prefetch(job.index + 8 * (items[min(entry + 2 * _AHEAD, end)] // SLAB))
    row = pointer(job.index, 0)[items[min(entry + _AHEAD, end)] // SLAB]
    cell = row if job.row == job.unit else row * job.row // job.unit
    _prefetch_state(job, row * job.row, cell, job.row, size)


@inlined
def _prefetch_state(job: Any, offset: Any, cell: Any, length: Any, size: Any) -> None:
    if job.ticks:
        prefetch(job.ticks + 4 * cell)
    at, end = offset * size, offset * size + min(length * size, _PREFETCHED)
    while at < end:
        for address in (job.values, job.plane0, job.plane1, job.plane2, job.dense):
            if address:
                prefetch(address + at)
        at = (at | 63) + 1
