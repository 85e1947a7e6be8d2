"""The kernel that runs a rule over a table of spans."""

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from optimgr._columns import Ints
from optimgr._kernels import tables
from optimgr._kernels.gpu.constants import FRESH_PLANES, WIDTH
from optimgr._kernels.gpu.transfer import THREADS, VECTOR, cut, find

INTERPRETED = tl.constexpr(not isinstance(find, triton.JITFunction))

# A kernel can read only the globals that are marked as constant.
PARAM, GRAD, STATE = map(tl.constexpr, (tables.PARAM, tables.GRAD, tables.STATE))
COUNT, GROUP, STEP = map(tl.constexpr, (tables.COUNT, tables.GROUP, tables.STEP))
FRESH, SCALARS = map(tl.constexpr, (tables.FRESH, tables.SCALARS))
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
        _update((fields, spans, base_step, o, start, stop), rule, dtype, together)
    else:
        while start < stop:
            _update((fields, spans, base_step, o, start, stop), rule, dtype, 1)
            start += THREADS


@triton.jit
def _update(work: tensor, rule: constexpr, dtype: constexpr, together: constexpr) -> None:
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

    step = (tl.load(fields + spans * STEP) + base_step).to(tl.float32)
    scalars = fields + spans * SCALARS
    clock, fresh = (step, as_float(scalars), as_float(scalars + spans)), fields + spans * FRESH
    is_blank, grad = tl.load(fresh) != 0, tl.load(grads, live).to(tl.float32)
    memory, lives = (values, plane0, plane1, plane2), (live, live0, live1, live2)
    apply(rule, dtype, o, clock, grad, memory, lives, (is_blank, is_blank, is_blank))


@triton.jit
def apply(
    rule: constexpr,
    dtype: constexpr,
    o: tensor,
    clock: tensor,
    grad: tensor,
    memory: tensor,
    lives: tensor,
    fresh: tensor,
) -> None:
    """Step the values and three planes in `memory`, each where it lives. A plane may be `fresh`."""
    value, new0, new1, new2 = rule(
        o,
        clock,
        tl.load(memory[0], lives[0]).to(tl.float32),
        grad,
        _state(o + FRESH_PLANES, fresh[0], memory[1], lives[1], dtype),
        _state(o + FRESH_PLANES + 1, fresh[1], memory[2], lives[2], dtype),
        _state(o + FRESH_PLANES + 2, fresh[2], memory[3], lives[3], dtype),
    )
    tl.store(memory[0], stored(value, dtype), lives[0])
    tl.store(memory[1], stored(new0, dtype), lives[1])
    tl.store(memory[2], stored(new1, dtype), lives[2])
    tl.store(memory[3], stored(new2, dtype), lives[3])


@triton.jit
def _state(first: tensor, is_fresh: tensor, at: tensor, live: tensor, dtype: constexpr) -> tensor:
    fresh = stored(tl.load(first), dtype).to(tl.float32)
    return tl.where(is_fresh, fresh, tl.load(at, live).to(tl.float32))


@triton.jit
def as_float(bits: tensor) -> tensor:
    """A float64 that a table of integers holds."""
    return tl.load(bits).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def stored(x: tensor, dtype: constexpr) -> tensor:
    """To the nearest, as a GPU converts. The interpreter would cut a bfloat16's digits off."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        x = tl.where(x == x, nearest, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)
