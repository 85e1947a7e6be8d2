"""The kernels for regions: one steps what is touched, and the next advances its clocks.

A job is a column of a table. Its first fields are those of a span, and its `COUNT` numbers are rows
of `ROW`: those of a sorted index, in which the first of equal rows does the work, or of a window.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from optimgr._kernels import tables
from optimgr._kernels.gpu.constants import FRESH_SCALARS, WIDTH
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
from optimgr._kernels.gpu.transfer import THREADS, find

BLOCK = THREADS * 2  # Numbers.
WIDE = tl.constexpr(tables.WIDE)
# After the span's fields and its first block. GRAD is a dense gradient, and LISTED any other.
(
    LISTED,
    ROW,
    UNIT,  # The numbers that share a clock.
    CLOCKS,  # After so many, they repeat.
    ALLOWED,  # Each mask is followed by the numbers that one of its values stands for.
    _,
    FROZEN,
    _,
    TICKS,  # The grids of scalars follow.
    _,
    _,
    KEYS,  # The sorted index, in which CORNER stands for the first row of the tensor.
    ORDER,  # Where each key's values are.
    CORNER,  # The window's first row.
    DIMENSIONS,  # A count and a stride follow for each, the last first.
) = map(tl.constexpr, range(tables.FIELDS + 1, tables.FIELDS + 16))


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
    pointer: tl.constexpr = tl.pointer_type(dtype)
    job, o, i, offset, live = _locate(table, jobs, constants)
    _, is_first, clock = _read_clock(job, jobs, o, offset, live)
    state = job + jobs * STATE
    s0, s1, s2 = tl.load(state), tl.load(state + jobs), tl.load(state + jobs * 2)
    values = tl.load(job + jobs * PARAM).to(pointer) + offset
    memory = values, s0.to(pointer) + offset, s1.to(pointer) + offset, s2.to(pointer) + offset
    lives = live, live & _is_set(s0), live & _is_set(s1), live & _is_set(s2)
    fresh = is_first & _is_set(late & 1), is_first & _is_set(late & 2), is_first & _is_set(late & 4)
    apply(rule, dtype, o, clock, _gradient(job, jobs, i, offset, live, dtype), memory, lives, fresh)


@triton.jit(do_not_specialize=["jobs"])
def tick_regions(
    table: tensor,
    jobs: tl.int64,
    constants: tensor,
    reached: tensor,
    next_scalars: tl.constexpr,
    counts_steps: tl.constexpr,
) -> None:
    """Each block leaves in `reached` its highest count, and the scalars of a cell that has it."""
    job, o, _, offset, live = _locate(table, jobs, constants)
    ticks, unit = tl.load(job + jobs * TICKS), tl.load(job + jobs * UNIT)
    live &= (offset % unit == 0) & (offset < unit * tl.load(job + jobs * CLOCKS)) & _is_set(ticks)
    age, _, clock = _read_clock(job, jobs, o, offset, live)
    counted = age if counts_steps else tl.minimum(age, 1)
    tl.store(ticks.to(tl.pointer_type(tl.int32)) + offset // unit, counted, live)
    highest, place = tl.max(tl.where(live, age, 0), 0, return_indices=True)
    reached += tl.program_id(0).to(tl.int64) * 3
    tl.store(reached, highest)
    if next_scalars is not None:
        scalars, wide = next_scalars(o, clock), _is_set(tl.load(job + jobs * WIDE))
        for which in tl.static_range(2):
            grid, scalar = tl.load(job + jobs * (TICKS + 1 + which)), scalars[which]
            cell, held = offset // unit, live & _is_set(grid)
            tl.store(grid.to(tl.pointer_type(tl.float64)) + cell, scalar, held & wide)
            tl.store(grid.to(tl.pointer_type(tl.float32)) + cell, scalar, held & ~wide)
            oldest = tl.where(tl.arange(0, BLOCK) == place, scalar, 0.0)
            tl.store(reached + 1 + which, tl.sum(oldest, 0))


@triton.jit
def _locate(table: tensor, jobs: tensor, constants: tensor) -> tensor:
    """The block's job and constants, its numbers, their offsets, and which are to be stepped."""
    number, block = find(table + jobs * FIRST_BLOCK, jobs)
    job, i = table + number, block * BLOCK + tl.arange(0, BLOCK)
    length, corner = tl.load(job + jobs * ROW), tl.load(job + jobs * CORNER)
    live, entry = i < tl.load(job + jobs * COUNT), i // length
    if tl.load(job + jobs * KEYS) != 0:
        keys = tl.load(job + jobs * KEYS).to(tl.pointer_type(tl.int64))
        key = tl.load(keys + entry, live)
        live &= tl.load(keys + entry - 1, live & (entry > 0), other=-1) != key
        row = key - corner
    else:
        row, field = corner + 0 * entry, job + jobs * (DIMENSIONS + 1)
        left = tl.load(job + jobs * DIMENSIONS)
        while left > 0:
            row += entry % tl.load(field) * tl.load(field + jobs)
            entry, field, left = entry // tl.load(field), field + 2 * jobs, left - 1
    offset = row * length + i % length
    live &= _masked(job + jobs * ALLOWED, jobs, offset, live, 1)
    live &= ~_masked(job + jobs * FROZEN, jobs, offset, live, 0)
    return job, constants + tl.load(job + jobs * GROUP) * WIDTH, i, offset, live


@triton.jit
def _is_set(field: tensor) -> tensor:
    """For each number of a block, since the interpreter cannot broadcast a comparison."""
    return tl.zeros([BLOCK], tl.int64) != field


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
def _gradient(
    job: tensor, jobs: tensor, i: tensor, offset: tensor, live: tensor, dtype: constexpr
) -> tensor:
    dense, length = tl.load(job + jobs * GRAD), tl.load(job + jobs * ROW)
    listed = tl.load(job + jobs * LISTED).to(tl.pointer_type(dtype))
    if dense != 0:
        total = tl.load(dense.to(tl.pointer_type(dtype)) + offset, live).to(tl.float32)
    elif tl.load(job + jobs * KEYS) == 0:
        total = tl.load(listed + i, live).to(tl.float32)
    else:
        keys = tl.load(job + jobs * KEYS).to(tl.pointer_type(tl.int64))
        order = tl.load(job + jobs * ORDER).to(tl.pointer_type(tl.int64))
        entry, entries = i // length, tl.load(job + jobs * COUNT) // length
        key, total = tl.load(keys + entry, live), tl.zeros([BLOCK], tl.float32)
        while tl.max(live.to(tl.int32), 0) != 0:
            at = listed + tl.load(order + entry, live) * length + i % length
            total += tl.load(at, live, other=0.0).to(tl.float32)
            entry += 1
            live &= tl.load(keys + entry, live & (entry < entries), other=-1) == key
        total = stored(total, dtype).to(tl.float32)  # As it would be in `p.grad`.
    return total
