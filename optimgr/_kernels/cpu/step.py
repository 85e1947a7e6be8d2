"""The update rules and the loops that run them over a table of spans.

They share a file because numba's cache notices changes only in the file of the entry point.

A rule is two functions. Its `factors` are the two numbers that depend on the step count. Its
`update` applies them to `n` consecutive numbers, and takes each as one number or as an array with
one per element. A state plane that an option switches off is passed as None, which compiles a
loop without it. `zero` carries the floating-point type.
"""

from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.extending import overload

from optimgr._kernels.cpu.team import shared
from optimgr._kernels.tables import CLOCK, COUNT, FRESH, GRAD, GROUP, PARAM, REPEAT, STATE, STEP
from optimgr._native import compiler
from optimgr._native.compiler import SETTINGS, cast, inlined, pointer, prefetch, size_of
from optimgr._optimizers import known

_GRAIN = 16_384  # Numbers per thread, below which waking it costs more than it saves.
_LINE = 64  # Bytes in a cache line.
_LOOKAHEAD = 8  # Spans. Small ones lie apart, where the processor's prefetcher cannot follow.
_TILE = 512  # Numbers whose factors are spelt out at a time; they stay in the first-level cache.
_MEMO = 2048  # Step counts whose factors are remembered.


# These resolve by the types that they are given, so the loops are compiled once per rule.
def _at(factor: Any, i: Any) -> Any: ...
def _factors(o: Any, step: Any) -> Any: ...
def _update(o: Any, p: Any, g: Any, s: Any, n: Any, a: Any, b: Any, zero: Any) -> None: ...
def _initial(o: Any) -> Any: ...


@overload(_at, strict=False, jit_options={"forceinline": True})
def _compile_at(factor: Any, i: Any) -> Any:
    return (lambda f, i: f[i]) if isinstance(factor, types.Array) else lambda f, i: f


@inlined
def _gradient(grad: Any, value: Any, sign: Any, decay: Any) -> Any:
    return sign * grad + decay * value if decay != 0 else sign * grad


@inlined
def _lerp(start: Any, end: Any, weight: Any, rest: Any) -> Any:
    """Measured from the nearer end, as in torch, so that a weight of 1 gives exactly `end`."""
    near, slope = (start, weight) if weight < rest else (end, -rest)
    return near + slope * (end - start)


@inlined
def _sign(o: Any, zero: Any) -> Any:
    return cast(-1.0 if o.maximize else 1.0, zero)


def _sgd_factors(o: Any, step: Any) -> Any:
    return o.lr, 1.0 if step == 1 else 0.0


@inlined
def _sgd(o: Any, p: Any, g: Any, velocity: Any, n: Any, rate: Any, first: Any, zero: Any) -> None:
    sign, decay, nesterov = _sign(o, zero), cast(o.weight_decay, zero), o.nesterov != 0
    momentum, share = cast(o.momentum, zero), cast(1 - o.dampening, zero)
    for i in range(n):
        grad = _gradient(g[i], p[i], sign, decay)
        if velocity is not None:
            damped = velocity[i] * momentum + share * grad
            velocity[i] = moved = grad if _at(first, i) != 0 else damped
            grad = grad + momentum * moved if nesterov else moved
        p[i] -= _at(rate, i) * grad


def _sgd_update(o: Any, p: Any, g: Any, s: Any, n: Any, a: Any, b: Any, zero: Any) -> None:
    if o.momentum:
        _sgd(o, p, g, s[0], n, a, b, zero)
    else:
        _sgd(o, p, g, None, n, a, b, zero)


def _adam_factors(o: Any, step: Any) -> Any:
    return o.lr / (1 - o.beta1 ** float(step)), 1 / np.sqrt(1 - o.beta2 ** float(step))


@inlined
def _adam(
    o: Any, p: Any, g: Any, mean: Any, square: Any, peak: Any, n: Any, a: Any, b: Any, zero: Any
) -> None:
    sign, eps = _sign(o, zero), cast(o.eps, zero)
    decay = cast(0.0 if o.decoupled_weight_decay else o.weight_decay, zero)
    shrink = cast(1 - o.lr * o.weight_decay if o.decoupled_weight_decay else 1.0, zero)
    beta1, rest1 = cast(o.beta1, zero), cast(1 - o.beta1, zero)
    beta2, rest2 = cast(o.beta2, zero), cast(1 - o.beta2, zero)
    for i in range(n):
        value = p[i]
        grad = _gradient(g[i], value, sign, decay)
        mean[i] = m = _lerp(mean[i], grad, rest1, beta1)
        square[i] = v = square[i] * beta2 + rest2 * grad * grad
        if peak is not None:
            peak[i] = v = peak[i] if peak[i] > v else v
        p[i] = value * shrink - _at(a, i) * m / (np.sqrt(v) * _at(b, i) + eps)


def _adam_update(o: Any, p: Any, g: Any, s: Any, n: Any, a: Any, b: Any, zero: Any) -> None:
    if o.amsgrad:
        _adam(o, p, g, s[0], s[1], s[2], n, a, b, zero)
    else:
        _adam(o, p, g, s[0], s[1], None, n, a, b, zero)


def _adagrad_factors(o: Any, step: Any) -> Any:
    return o.lr / (1 + (step - 1) * o.lr_decay), 0.0


def _adagrad_update(o: Any, p: Any, g: Any, s: Any, n: Any, a: Any, b: Any, zero: Any) -> None:
    sign, decay, eps = _sign(o, zero), cast(o.weight_decay, zero), cast(o.eps, zero)
    for i in range(n):
        grad = _gradient(g[i], p[i], sign, decay)
        s[0][i] = total = s[0][i] + grad * grad
        p[i] -= _at(a, i) * grad / (np.sqrt(total) + eps)


def _rmsprop_factors(o: Any, step: Any) -> Any:
    return o.lr, 0.0


@inlined
def _rmsprop(
    o: Any, p: Any, g: Any, square: Any, velocity: Any, mean: Any, n: Any, rate: Any, zero: Any
) -> None:
    sign, decay, eps = _sign(o, zero), cast(o.weight_decay, zero), cast(o.eps, zero)
    alpha, rest, momentum = cast(o.alpha, zero), cast(1 - o.alpha, zero), cast(o.momentum, zero)
    for i in range(n):
        grad = _gradient(g[i], p[i], sign, decay)
        square[i] = v = square[i] * alpha + rest * grad * grad
        if mean is not None:
            mean[i] = m = _lerp(mean[i], grad, rest, alpha)
            v -= m * m
        change = grad / (np.sqrt(v) + eps)
        if velocity is not None:
            velocity[i] = change = velocity[i] * momentum + change
        p[i] -= _at(rate, i) * change


def _rmsprop_update(o: Any, p: Any, g: Any, s: Any, n: Any, a: Any, b: Any, zero: Any) -> None:
    if o.momentum and o.centered:
        _rmsprop(o, p, g, s[0], s[1], s[2], n, a, zero)
    elif o.momentum:
        _rmsprop(o, p, g, s[0], s[1], None, n, a, zero)
    elif o.centered:
        _rmsprop(o, p, g, s[0], None, s[2], n, a, zero)
    else:
        _rmsprop(o, p, g, s[0], None, None, n, a, zero)


_RULES = {
    from_dtype(known.SGD.record): (_sgd_factors, _sgd_update),
    from_dtype(known.ADAM.record): (_adam_factors, _adam_update),
    from_dtype(known.ADAGRAD.record): (_adagrad_factors, _adagrad_update),
    from_dtype(known.RMSPROP.record): (_rmsprop_factors, _rmsprop_update),
}


@overload(_factors, jit_options=SETTINGS)
def _compile_factors(o: Any, step: Any) -> Any:
    return _RULES[o][0]


@overload(_update, jit_options={**SETTINGS, "forceinline": True})
def _compile_update(o: Any, p: Any, g: Any, s: Any, n: Any, a: Any, b: Any, zero: Any) -> Any:
    return _RULES[o][1]


@overload(_initial, strict=False)
def _compile_initial(o: Any) -> Any:
    has_one = "initial_accumulator_value" in o.fields
    return (lambda o: o.initial_accumulator_value) if has_one else lambda o: 0.0


@inlined
def _pointers(spans: Any, span: Any, skip: Any, zero: Any) -> Any:
    shift = skip * size_of(zero)
    a, b, c = spans[STATE, span], spans[STATE + 1, span], spans[STATE + 2, span]
    state = pointer(a + shift, zero), pointer(b + shift, zero), pointer(c + shift, zero)
    value, grad = spans[PARAM, span] + shift, spans[GRAD, span] + shift
    return pointer(value, zero), pointer(grad, zero), state


@inlined
def _share(spans: Any, ends: Any, span: Any, low: Any, high: Any) -> Any:
    """Which numbers of a span lie between `low` and `high`, counted over all spans."""
    start = ends[span] - spans[COUNT, span]
    return max(low - start, 0), min(high, ends[span]) - start


@inlined
def _prefetch_span(spans: Any, span: Any, zero: Any) -> None:
    size = min(spans[COUNT, span] * size_of(zero), 4 * _LINE)
    for row in range(PARAM, COUNT):
        if spans[row, span]:
            for offset in range(0, size, _LINE):
                prefetch(spans[row, span] + offset)


@inlined
def _ends(spans: Any) -> Any:
    ends, total = np.empty(spans.shape[1], np.int64), 0
    for span in range(len(ends)):
        ends[span] = total = total + spans[COUNT, span]
    return ends


@inlined
def _span_of(number: Any, ends: Any) -> Any:
    """A bisection, as numba's own takes a second to compile."""
    low, high = 0, len(ends)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ends[middle] <= number else (low, middle)
    return low


@shared
def _plain(low: Any, high: Any, spans: Any, ends: Any, options: Any, zero: Any) -> None:
    """Update the numbers from `low` to `high`, where each span has one step count."""
    group, step, a, b = -1, -1, zero, zero
    span = _span_of(low, ends)
    while span < len(ends) and ends[span] - spans[COUNT, span] < high:
        if span + _LOOKAHEAD < len(ends):
            _prefetch_span(spans, span + _LOOKAHEAD, zero)
        o = options[spans[GROUP, span]]
        if spans[GROUP, span] != group or spans[STEP, span] != step:
            group, step = spans[GROUP, span], spans[STEP, span]
            exact = _factors(o, step)
            a, b = cast(exact[0], zero), cast(exact[1], zero)
        first, last = _share(spans, ends, span, low, high)
        p, g, state = _pointers(spans, span, first, zero)
        if spans[FRESH, span]:
            for plane in range(len(state)):
                if spans[STATE + plane, span]:
                    for i in range(last - first):
                        state[plane][i] = cast(_initial(o), zero)
        _update(o, p, g, state, last - first, a, b, zero)
        span += 1


@shared
def _clocked(low: Any, high: Any, spans: Any, ends: Any, options: Any, zero: Any) -> None:
    """Update the numbers from `low` to `high`, where spans share a group and each has clocks."""
    o = options[spans[GROUP, 0]]
    counts, memo = np.full(_MEMO, -1, np.int32), np.full((_MEMO, 2), zero)
    a, b = np.full(_TILE, zero), np.full(_TILE, zero)
    span = _span_of(low, ends)
    while span < len(ends) and ends[span] - spans[COUNT, span] < high:
        if span + _LOOKAHEAD < len(ends):
            _prefetch_span(spans, span + _LOOKAHEAD, zero)
        clock, repeat = pointer(spans[CLOCK, span], counts[0]), spans[REPEAT, span]
        first, last = _share(spans, ends, span, low, high)
        for start in range(first, last, _TILE):
            n, cell, done = min(_TILE, last - start), start // repeat, 0
            cells = (start + n - 1) // repeat + 1
            while done < n:
                step = clock[cell]
                while cell < cells and clock[cell] == step:
                    cell += 1
                key = step & (_MEMO - 1)
                if counts[key] != step:
                    counts[key] = step
                    memo[key, 0], memo[key, 1] = _factors(o, step)
                until, run_a, run_b = min(cell * repeat - start, n), memo[key, 0], memo[key, 1]
                for i in range(np.uint64(done), np.uint64(until)):
                    a[i], b[i] = run_a, run_b
                done = until
            p, g, state = _pointers(spans, span, start, zero)
            _update(o, p, g, state, n, a, b, zero)
        span += 1


@compiler.parallel_kernel
def step_plain(spans: Any, options: Any, zero: Any, fork: Any, threads: Any) -> None:
    ends = _ends(spans)
    _plain(fork, threads, ends[-1], _GRAIN, (spans, ends, options, zero))


@compiler.parallel_kernel
def step_clocked(spans: Any, options: Any, zero: Any, fork: Any, threads: Any) -> None:
    ends = _ends(spans)
    _clocked(fork, threads, ends[-1], _GRAIN, (spans, ends, options, zero))


@compiler.kernel
def tick(spans: Any) -> Any:
    """Count one more step for the cells of a clocked table, and return the highest count."""
    highest = np.int32(0)
    for span in range(spans.shape[1]):
        prefetch(spans[CLOCK, min(span + 2 * _LOOKAHEAD, spans.shape[1] - 1)])
        clock = pointer(spans[CLOCK, span], highest)
        count, repeat = spans[COUNT, span], spans[REPEAT, span]
        for cell in range(1 if count == repeat else count // repeat):
            clock[cell] = ticked = cast(clock[cell] + 1, highest)
            highest = max(highest, ticked)
    return highest
