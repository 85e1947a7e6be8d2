"""The kernel for whole tensors: threads share out the numbers of a table of spans."""

from typing import Any

import numpy as np

from optimgr._kernels.cpu.loops import update_run
from optimgr._kernels.cpu.team import GRAIN, shared
from optimgr._kernels.tables import COUNT, FRESH, GRAD, GROUP, PARAM, SCALARS, STATE, STEP, WIDE
from optimgr._native.compiler import parallel_kernel, pointer, prefetch, size_of
from optimgr._native.subroutines import inlined

_STRIDE = 32  # Numbers. A share has whole ones, so that it starts on a cache line as a rule.
_LOOKAHEAD = 8  # Spans. Small ones lie apart, where the processor's prefetcher cannot follow.


@parallel_kernel
def step(spans: Any, options: Any, zero: Any, has_scalars: Any, desks: Any, crew: Any) -> None:
    ends, total = np.empty(spans.shape[1], np.int64), 0
    for span in range(len(ends)):
        ends[span] = total = total + spans[COUNT, span]
    _share(crew, -(-total // _STRIDE), GRAIN // _STRIDE, (spans, ends, options, zero, desks))
    # Afterwards, since several threads may need the old ones.
    for span in range(len(ends) if has_scalars else 0):
        group, nowhere = spans[GROUP, span], (0, 0, 0, 0, False)
        ages, clock = (desks[0], desks[2] + group), _clock(spans, span)
        advanced = update_run(options[group], zero, ages, nowhere, (0, False), 0, clock)
        _scalar(spans, span, 0)[0], _scalar(spans, span, 1)[0] = advanced


@shared
def _share(
    thread: Any, low: Any, high: Any, spans: Any, ends: Any, options: Any, zero: Any, desks: Any
) -> None:
    """Update the strides from `low` to `high`, counted over all spans."""
    low, high = low * _STRIDE, min(high * _STRIDE, ends[-1])
    span, last = 0, len(ends)
    while span < last:  # A bisection, as numba's own takes a second to compile.
        middle = (span + last) // 2
        span, last = (middle + 1, last) if ends[middle] <= low else (span, middle)
    while low < high:
        if span + _LOOKAHEAD < len(ends):
            _prefetch(spans, span + _LOOKAHEAD, size_of(zero))
        skip = (low - ends[span] + spans[COUNT, span]) * size_of(zero)
        count, group = min(high, ends[span]) - low, spans[GROUP, span]
        a, b, c = spans[STATE, span], spans[STATE + 1, span], spans[STATE + 2, span]
        memory = spans[PARAM, span] + skip, a + skip, b + skip, c + skip, spans[FRESH, span] != 0
        ages, grad = (desks[0] + thread * desks[1], desks[2] + group), spans[GRAD, span] + skip
        update_run(options[group], zero, ages, memory, (grad, False), count, _clock(spans, span))
        low, span = low + count, span + 1


@inlined
def _scalar(spans: Any, span: Any, which: Any) -> Any:
    return pointer(spans.ctypes.data + 8 * ((SCALARS + which) * spans.shape[1] + span), 0.0)


@inlined
def _clock(spans: Any, span: Any) -> Any:
    first, second = _scalar(spans, span, 0)[0], _scalar(spans, span, 1)[0]
    return spans[STEP, span], spans[FRESH, span] != 0, spans[WIDE, span] != 0, first, second


@inlined
def _prefetch(spans: Any, span: Any, size: Any) -> None:
    for row in range(PARAM, COUNT):
        for offset in range(0, min(spans[COUNT, span] * size, 256) if spans[row, span] else 0, 64):
            prefetch(spans[row, span] + offset)
