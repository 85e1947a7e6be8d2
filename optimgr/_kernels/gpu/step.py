"""The kernel that runs a rule over a table of spans."""

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from optimgr._columns import Ints
from optimgr._kernels import tables
from optimgr._kernels.gpu.rules import INITIAL, WIDTH
from optimgr._kernels.gpu.transfer import THREADS, VECTOR, cut, find

INTERPRETED = tl.constexpr(not isinstance(find, triton.JITFunction))

# A kernel can read only the globals that are marked as constant.
PARAM, GRAD, STATE = map(tl.constexpr, (tables.PARAM, tables.GRAD, tables.STATE))
COUNT, GROUP, STEP = map(tl.constexpr, (tables.COUNT, tables.GROUP, tables.STEP))
FRESH, CLOCK, REPEAT = map(tl.constexpr, (tables.FRESH, tables.CLOCK, tables.REPEAT))
FIRST_BLOCK = tl.constexpr(tables.FIELDS)


def tabulate(spans: Ints, size: int) -> tuple[Ints, int, int]:
    """For numbers of `size` bytes: the table for `step_spans`, its blocks, and its base step.

    Step counts are stored less the base, so a step that ages every span alike changes no entry.
    """
    firsts, blocks = cut(spans[tables.COUNT], THREADS.value * VECTOR.value // size)
    table, base_step = np.concatenate([spans, firsts[None]]), int(spans[tables.STEP, 0])
    table[tables.STEP] -= base_step
    return table, blocks, base_step


@triton.jit(do_not_specialize=["spans", "base_step"])
def step_spans(
    table: tensor,
    spans: tl.int64,
    base_step: tl.int64,
    constants: tensor,
    rule: tl.constexpr,
    dtype: tl.constexpr,
    clocked: tl.constexpr,
) -> None:
    """A block is one vector for each thread. One that is not aligned goes number by number."""
    size: tl.constexpr = dtype.primitive_bitwidth // 8
    together: tl.constexpr = VECTOR // size
    span, block = find(table + spans * FIRST_BLOCK, spans)
    fields, start = table + span, block * (THREADS * together)
    stop = tl.minimum(tl.load(fields + spans * COUNT), start + THREADS * together)
    o = constants + tl.load(fields + spans * GROUP) * WIDTH
    bits = stop * size
    for row in tl.static_range(PARAM, COUNT):
        bits |= tl.load(fields + spans * row)
    if bits % VECTOR == 0:
        _update((fields, spans, base_step, o, start, stop), rule, dtype, clocked, together)
    else:
        while start < stop:
            _update((fields, spans, base_step, o, start, stop), rule, dtype, clocked, 1)
            start += THREADS


@triton.jit
def _update(
    work: tensor, rule: constexpr, dtype: constexpr, clocked: constexpr, together: constexpr
) -> None:
    """Update a span from `start` on. Each thread takes `together` numbers, which are aligned."""
    fields, spans, base_step, o, start, stop = work
    pointer: tl.constexpr = tl.pointer_type(dtype)
    alignment: tl.constexpr = together * dtype.primitive_bitwidth // 8
    p, g = tl.load(fields + spans * PARAM), tl.load(fields + spans * GRAD)
    state = fields + spans * STATE
    s0, s1, s2 = tl.load(state), tl.load(state + spans), tl.load(state + spans * 2)

    i = tl.arange(0, THREADS * together)
    # A hint sticks to the value that it is given, so it must be one that no other path shares.
    values = tl.multiple_of(p.to(pointer), alignment) + start + i
    grads = tl.multiple_of(g.to(pointer), alignment) + start + i
    plane0 = tl.multiple_of(s0.to(pointer), alignment) + start + i
    plane1 = tl.multiple_of(s1.to(pointer), alignment) + start + i
    plane2 = tl.multiple_of(s2.to(pointer), alignment) + start + i
    n = (stop - start).to(tl.int32) // together * together  # Shows that no mask splits a vector.
    live, live0 = i < n, i < tl.where(s0 != 0, n, 0)
    live1, live2 = i < tl.where(s1 != 0, n, 0), i < tl.where(s2 != 0, n, 0)

    if clocked:
        clock = tl.load(fields + spans * CLOCK).to(tl.pointer_type(tl.int32))
        step = tl.load(clock + (start + i) // tl.load(fields + spans * REPEAT), live, other=1)
    else:
        step = tl.load(fields + spans * STEP) + base_step
    fresh = tl.load(fields + spans * FRESH) != 0
    value, new0, new1, new2 = rule(
        o,
        step.to(tl.float32),
        tl.load(values, live).to(tl.float32),
        tl.load(grads, live).to(tl.float32),
        tl.where(fresh, tl.load(o + INITIAL), tl.load(plane0, live0).to(tl.float32)),
        tl.where(fresh, 0.0, tl.load(plane1, live1).to(tl.float32)),
        tl.where(fresh, 0.0, tl.load(plane2, live2).to(tl.float32)),
    )
    if INTERPRETED and dtype == tl.bfloat16:
        value, new0, new1, new2 = _round(value), _round(new0), _round(new1), _round(new2)
    tl.store(values, value, live)
    tl.store(plane0, new0, live0)
    tl.store(plane1, new1, live1)
    tl.store(plane2, new2, live2)


@triton.jit
def _round(x: tensor) -> tensor:
    """To the nearest bfloat16, as a GPU converts. The interpreter would cut the digits off."""
    bits = x.to(tl.uint32, bitcast=True)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return tl.where(x == x, nearest, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
