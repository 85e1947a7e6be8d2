"""The kernel for regions. It takes rows, windows and masks as `jobs.py` lists them.

Each tensor is cut into *slabs*, which threads share out. A thread flags the cells of a slab that
are touched, and adds up their gradients, in memory of its own that stays in its cache. Then it
steps what it has flagged: run by run, or in one sweep under the flags where there is much.

Offsets and sizes count real numbers. A cell is what has one clock, or one flag.
"""

from typing import Any

import numpy as np

from optimgr._kernels.cpu.fetching import AHEAD, prefetch_rows, prefetch_state
from optimgr._kernels.cpu.flagging import (
    BYTE,
    NARROW,
    TICK,
    flag_rows,
    flag_windows,
    note_run,
    unflag,
)
from optimgr._kernels.cpu.jobs import FACTORS, FLAGS, PICKED, RUNS, SUMS
from optimgr._kernels.cpu.loops import WIDTH, update_cells, update_run
from optimgr._kernels.cpu.team import GRAIN, shared
from optimgr._native.compiler import fill_bytes, on_stack, parallel_kernel, pointer, size_of
from optimgr._native.subroutines import called, inlined


@parallel_kernel
def step(
    jobs: Any, room: Any, windows: Any, options: Any, zero: Any, desks: Any, crew: Any
) -> None:
    """Leaves in each job the highest count that it reached, with that cell's scalars.

    `room` is from `lay_out`. Its word for each slab takes the highest count in that.
    """
    work = slabs = 0
    for job in jobs:
        work, slabs = work + job.work, slabs + job.slabs
    team = crew[0], min(crew[1], work // GRAIN + 1)
    _share(team, slabs, 1, (jobs, np.int64(room.ctypes.data), windows, options, zero, desks))
    for job in jobs:
        if not job.ticks:
            ages, clock = (desks[0], desks[2] + job.group), _clock(job, 0)
            nowhere = 0, 0, 0, 0, False
            advanced = update_run(options[job.group], zero, ages, nowhere, (0, False), 0, clock)
            job.count, job.scalar0, job.scalar1 = job.count + 1, advanced[0], advanced[1]
            continue
        found = job.first_slab
        for slab in range(job.first_slab, job.first_slab + job.slabs):
            found = slab if room[slab] > room[found] else found
        job.count = room[found]
        if job.count and job.grid0:
            cell = _extent(job, found)[1] // job.unit
            while pointer(job.new_ticks, TICK)[cell] != job.count:
                cell += 1
            job.scalar0 = _read(job.new_grid0, cell, job.wide)
            job.scalar1 = _read(job.new_grid1, cell, job.wide)


@shared
def _share(
    thread: Any,
    low: Any,
    high: Any,
    jobs: Any,
    room: Any,
    windows: Any,
    options: Any,
    zero: Any,
    desks: Any,
) -> None:
    number, desk, words = 0, desks[0] + thread * desks[1], pointer(room, 0)
    for slab in range(low, high):
        while slab >= jobs[number].first_slab + jobs[number].slabs:
            number += 1
        job, words[slab] = jobs[number], 0
        bucket, start, stop = _extent(job, slab)
        at = job.first_bucket + (bucket if job.entries else 0)
        entries = room, words[at], words[at + 1]
        if job.entries and (slab == low or slab == job.first_slab):  # No slab has looked ahead.
            prefetch_rows(job, room, entries[1], AHEAD, size_of(zero))
        if job.entries and entries[1] == entries[2]:
            continue
        here = desk, start, stop, (stop - start + job.unit - 1) // job.unit
        if job.entries:
            runs = flag_rows(job, zero, here, entries, start - bucket * job.bucket)
        else:
            runs = flag_windows(job, zero, here, windows)
        job = on_stack(job)
        job.first_repeat = (slab - job.first_slab) // job.strips * job.band
        job.repeats = min(job.repeats, job.first_repeat + job.band)
        if runs < 0:
            note_run(desk, 0, 0, here[3], 0)
        o, ages = options[job.group], (desk, desks[2] + job.group)
        words[slab] = _step(job, o, zero, ages, here, abs(runs), entries)


@inlined
def _extent(job: Any, slab: Any) -> Any:
    """Its bucket, and its first and last offsets."""
    bucket, part = divmod((slab - job.first_slab) % job.strips + job.skipped, job.parts)
    start = bucket * job.bucket + part * job.slab
    return bucket, start, min(start + job.slab, min((bucket + 1) * job.bucket, job.total))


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
            if job.windows and job.unit < NARROW and count > WIDTH // 2:  # To whole vectors.
                count = min(count + -count % WIDTH, cells - first)
        if job.allowed:
            unflag(flags, count, job.allowed, job.allowed_repeat, base + first, False)
        if job.frozen:
            unflag(flags, count, job.frozen, job.frozen_repeat, base + first, True)
        if job.unit < NARROW and count >= WIDTH:
            done = count - count % WIDTH
            those = base + first, done, flags, desk + FACTORS
            oldest = max(oldest, update_cells(o, zero, ages, job, (grad, summed), those))
            fill_bytes(flags, 0, done)
        for i in range(done, count):
            picked[2 * found] = 2 * (base + first + i) + summed
            picked[2 * found + 1] = grad + i * length * (max(size, 4) if summed else size)
            found += pointer(flags, BYTE)[i]
            pointer(flags, BYTE)[i] = 0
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
    job, o = on_stack(job), on_stack(o)
    picked, length, oldest = pointer(desk + PICKED, 0), min(job.unit, stop - start), 0
    for repeat in range(job.first_repeat, job.repeats):
        skip = start % job.unit + repeat * job.total  # A slab may start within a very wide cell.
        for turn in range(0 if job.entries else -AHEAD, found):
            if job.entries:  # Rows are far apart, so this looks beyond the slab.
                share = (last - entry) // (found - turn)
                entry += share
                prefetch_rows(job, order, entry, min(share, AHEAD), size)
            elif turn + AHEAD < found:
                cell = picked[2 * (turn + AHEAD)] >> 1
                prefetch_state(job, skip + cell * job.unit, cell, length, size)
            if turn < 0:
                continue
            cell, summed = picked[2 * turn] >> 1, picked[2 * turn] & 1 != 0
            at, clock = (skip + cell * job.unit) * size, _clock(job, cell)
            memory = job.values + at, job.plane0 + at, job.plane1 + at, job.plane2 + at, False
            gradient = picked[2 * turn + 1] + repeat * job.total * size, summed
            advanced = update_run(o, zero, ages, memory, gradient, length, clock)
            if job.ticks and repeat == job.repeats - 1:
                pointer(job.new_ticks, TICK)[cell] = min(clock[0], job.most_ticks)
                _write(job.new_grid0, cell, job.wide, advanced[0])
                _write(job.new_grid1, cell, job.wide, advanced[1])
                oldest = max(oldest, clock[0])
    return oldest


@inlined
def _clock(job: Any, cell: Any) -> Any:
    """As `update_run` takes it."""
    if not job.ticks:
        return job.count + 1, job.fresh != 0, job.wide != 0, job.scalar0, job.scalar1
    ticks = pointer(job.ticks, TICK)[cell]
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
