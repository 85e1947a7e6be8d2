"""The kernels for regions: one sums long repeats, one steps, and one advances the clocks.

A job is a column of a table. Its first fields are those of a span, and its `COUNT` numbers are rows
of `ROW`: those of a sorted list, in which the first of equal rows does the work, or of a window.
A block is a column with one value for each thread, which broadcasts over that thread's vector.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from optimgr._kernels import tables
from optimgr._kernels.gpu.constants import FRESH_SCALARS, WIDTH
from optimgr._kernels.gpu.listing import window_row
from optimgr._kernels.gpu.step import (
    COUNT,
    FIRST_BLOCK,
    FRESH,
    GRAD,
    GROUP,
    PARAM,
    SCALARS,
    STATE,
    STEP,
    apply,
    as_float,
    stored,
)
from optimgr._kernels.gpu.transfer import THREADS, VECTOR, find

# So many repeats of a row are summed beforehand, or one thread would add up all of a hot row.
STRETCH = tl.constexpr(64)
WIDE = tl.constexpr(tables.WIDE)
# After the span's fields and its first block. GRAD is a dense gradient.
(
    FIRST_TICKING_BLOCK,
    FIRST_SUMMING_BLOCK,
    TOGETHER,  # The numbers that a thread steps: a vector, or 1.
    SKIP,
    VALUES,  # The gradient of a lone window.
    ROW,
    UNIT,  # The numbers that share a clock.
    CLOCKS,  # After so many, they repeat.
    TICKED,  # How many are advanced.
    ALLOWED,  # Each mask is followed by the numbers that one of its values stands for.
    _,
    FROZEN,
    _,
    TICKS,  # The grids of scalars follow.
    _,
    _,
    KEYS,
    PLACES,
    SUMS,  # A row in float32 for each stretch of the list ...
    SUMMED,  # ... which makes so many numbers.
    WINDOW,  # Its fields, or the key of the tensor's first row.
) = map(tl.constexpr, range(tables.FIELDS + 1, tables.FIELDS + 22))


@triton.jit(do_not_specialize=["jobs"])
def sum_stretches(table: tensor, jobs: tl.int64, dtype: tl.constexpr) -> None:
    """Only those in which all keys are equal."""
    job, number = _thread(table, jobs, FIRST_SUMMING_BLOCK)
    keys, length = _words(job + jobs * KEYS), tl.load(job + jobs * ROW)
    live, first = number < tl.load(job + jobs * SUMMED), number // length * STRETCH
    live &= tl.load(keys + first, live) == tl.load(keys + first + STRETCH - 1, live)
    if tl.max(live.to(tl.int32)) != 0:
        places, column = _words(job + jobs * PLACES) + first, number % length
        total = tl.zeros([THREADS, 1], tl.float32)
        for entry in range(STRETCH):
            values = tl.load(places + entry, live).to(tl.pointer_type(dtype))
            total += tl.load(values + column, live).to(tl.float32)
        tl.store(tl.load(job + jobs * SUMS).to(tl.pointer_type(tl.float32)) + number, total, live)


@triton.jit(do_not_specialize=["jobs"])
def step_regions(
    table: tensor,
    jobs: tl.int64,
    constants: tensor,
    rule: tl.constexpr,
    dtype: tl.constexpr,
    late: tl.constexpr,
) -> None:
    """`late` has a bit for each plane that is fresh in an element's first step."""
    job, thread = _thread(table, jobs, FIRST_BLOCK)
    work = job, jobs, constants + tl.load(job + jobs * GROUP) * WIDTH, thread
    if tl.load(job + jobs * TOGETHER) == 1:
        _update(work, rule, dtype, late, 1)
    else:
        _update(work, rule, dtype, late, VECTOR * 8 // dtype.primitive_bitwidth)


@triton.jit(do_not_specialize=["jobs"])
def tick_regions(
    table: tensor,
    jobs: tl.int64,
    constants: tensor,
    next_scalars: tl.constexpr,
    counts_steps: tl.constexpr,
) -> None:
    """It runs apart, since the threads that share a clock must all have read it."""
    job, thread = _thread(table, jobs, FIRST_TICKING_BLOCK)
    o, unit = constants + tl.load(job + jobs * GROUP) * WIDTH, tl.load(job + jobs * UNIT)
    offset, live = _locate(job, jobs, thread * unit, thread < tl.load(job + jobs * TICKED))
    age, _, clock = _read_clock(job, jobs, o, offset, live)
    ticks, cell = tl.load(job + jobs * TICKS).to(tl.pointer_type(tl.int32)), offset // unit
    tl.store(ticks + cell, age if counts_steps else tl.minimum(age, 1), live)
    if next_scalars is not None:
        scalars, wide = next_scalars(o, clock), _is_set(tl.load(job + jobs * WIDE))
        for which in tl.static_range(2):
            grid, scalar = tl.load(job + jobs * (TICKS + 1 + which)), scalars[which]
            held = live & _is_set(grid)
            tl.store(grid.to(tl.pointer_type(tl.float64)) + cell, scalar, held & wide)
            tl.store(grid.to(tl.pointer_type(tl.float32)) + cell, scalar, held & ~wide)


@triton.jit
def _update(
    work: tensor, rule: constexpr, dtype: constexpr, late: constexpr, together: constexpr
) -> None:
    job, jobs, o, thread = work
    number = thread * together
    offset, live = _locate(job, jobs, number, number < tl.load(job + jobs * COUNT))
    _, is_first, clock = _read_clock(job, jobs, o, offset, live)
    state = job + jobs * STATE
    s0, s1, s2 = tl.load(state), tl.load(state + jobs), tl.load(state + jobs * 2)
    memory = (
        _vectors(tl.load(job + jobs * PARAM), offset, dtype, together),
        _vectors(s0, offset, dtype, together),
        _vectors(s1, offset, dtype, together),
        _vectors(s2, offset, dtype, together),
    )
    lives = live, live & _is_set(s0), live & _is_set(s1), live & _is_set(s2)
    fresh = is_first & _is_set(late & 1), is_first & _is_set(late & 2), is_first & _is_set(late & 4)
    dense, values = tl.load(job + jobs * GRAD), tl.load(job + jobs * VALUES)
    if dense != 0:
        grad = tl.load(_vectors(dense, offset, dtype, together), live)
    elif tl.load(job + jobs * KEYS) == 0:
        grad = tl.load(_vectors(values, number, dtype, together), live)
    else:  # Rounded as it would be in `p.grad`.
        grad = stored(_summed(job, jobs, number, live, dtype, together), dtype)
    apply(rule, dtype, o, clock, grad.to(tl.float32), memory, lives, fresh)


@triton.jit
def _thread(table: tensor, jobs: tensor, first_block: constexpr) -> tensor:
    """The block's job, and the numbers of its threads within that."""
    job, block = find(table + jobs * first_block, jobs)
    return table + job, block * THREADS + tl.arange(0, THREADS)[:, None]


@triton.jit
def _locate(job: tensor, jobs: tensor, number: tensor, live: tensor) -> tensor:
    """Where some of a job's numbers lie in its tensor, and which of them are to be stepped."""
    length = tl.load(job + jobs * ROW)
    entry = number // length
    if tl.load(job + jobs * KEYS) != 0:
        keys = _words(job + jobs * KEYS)
        key = tl.load(keys + entry, live)
        live &= tl.load(keys + entry - 1, live & (entry > 0), other=-1) != key
        row = key - tl.load(job + jobs * WINDOW)
    else:
        row = window_row(job + jobs * WINDOW, jobs, entry)
    offset, skip = row * length + number % length, tl.load(job + jobs * SKIP)
    if skip != 0:
        live &= ~_is_set(tl.load(skip.to(tl.pointer_type(tl.float32))))
    live &= _masked(job + jobs * ALLOWED, jobs, offset, live, 1)
    return offset, live & ~_masked(job + jobs * FROZEN, jobs, offset, live, 0)


@triton.jit
def _vectors(address: tensor, offset: tensor, dtype: constexpr, together: constexpr) -> tensor:
    at = address.to(tl.pointer_type(dtype)) + offset + tl.arange(0, together)[None, :]
    return tl.multiple_of(at, (1, 1 if together == 1 else VECTOR))


@triton.jit
def _words(field: tensor) -> tensor:
    return tl.load(field).to(tl.pointer_type(tl.int64))


@triton.jit
def _is_set(field: tensor) -> tensor:
    """For each thread, since the interpreter cannot broadcast a comparison."""
    return tl.zeros([THREADS, 1], tl.int64) != field


@triton.jit
def _masked(field: tensor, jobs: tensor, offset: tensor, live: tensor, absent: constexpr) -> tensor:
    grid = tl.load(field)
    at = grid.to(tl.pointer_type(tl.int8)) + offset // tl.load(field + jobs)
    return tl.load(at, live & _is_set(grid), other=absent) != 0


@triton.jit
def _read_clock(job: tensor, jobs: tensor, o: tensor, offset: tensor, live: tensor) -> tensor:
    """The age after this step, whether the state is new, and the clock that a rule takes."""
    ticks, cell = tl.load(job + jobs * TICKS), offset // tl.load(job + jobs * UNIT)
    cell %= tl.load(job + jobs * CLOCKS)
    own = tl.load(ticks.to(tl.pointer_type(tl.int32)) + cell, live & _is_set(ticks), other=0) + 1
    age = tl.where(ticks != 0, own, tl.load(job + jobs * STEP).to(tl.int32))
    is_first = tl.where(ticks != 0, age == 1, _is_set(tl.load(job + jobs * FRESH)))
    first = tl.where(is_first, tl.load(o + FRESH_SCALARS), _scalar(job, jobs, 0, cell, live))
    second = tl.where(is_first, tl.load(o + FRESH_SCALARS + 1), _scalar(job, jobs, 1, cell, live))
    return age, is_first, (age.to(tl.float32), first, second)


@triton.jit
def _scalar(job: tensor, jobs: tensor, which: constexpr, cell: tensor, live: tensor) -> tensor:
    grid, wide = tl.load(job + jobs * (TICKS + 1 + which)), _is_set(tl.load(job + jobs * WIDE))
    double = tl.load(grid.to(tl.pointer_type(tl.float64)) + cell, live & _is_set(grid) & wide)
    single = tl.load(grid.to(tl.pointer_type(tl.float32)) + cell, live & _is_set(grid) & ~wide)
    own = tl.where(wide, double.to(tl.float32), single)
    return tl.where(grid != 0, own, as_float(job + jobs * (SCALARS + which)))


@triton.jit
def _summed(
    job: tensor, jobs: tensor, number: tensor, live: tensor, dtype: constexpr, together: constexpr
) -> tensor:
    """The values of a row that is first among its equals, and of those that follow it."""
    keys, places = _words(job + jobs * KEYS), _words(job + jobs * PLACES)
    length, sums = tl.load(job + jobs * ROW), tl.load(job + jobs * SUMS)
    entry, column, entries = (
        number // length,
        number % length,
        tl.load(job + jobs * COUNT) // length,
    )
    key, total = tl.load(keys + entry, live), tl.zeros([THREADS, together], tl.float32)
    while tl.max(live.to(tl.int32)) != 0:
        leaps = live & (entry % STRETCH == 0) & (entry + STRETCH <= entries)
        leaps &= tl.load(keys + entry + STRETCH - 1, leaps) == key
        one = _vectors(tl.load(places + entry, live), column, dtype, together)
        many = _vectors(sums, entry // STRETCH * length + column, tl.float32, together)
        total += tl.load(one, live & ~leaps, other=0.0).to(tl.float32)
        total += tl.load(many, leaps, other=0.0)
        entry += tl.where(leaps, STRETCH, 1)
        live &= tl.load(keys + entry, live & (entry < entries), other=-1) == key
    return total
