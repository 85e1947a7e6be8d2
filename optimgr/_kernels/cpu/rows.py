"""The kernels behind `optimgr._kernels.rows`. Tensors are passed as addresses."""

from typing import Any

import numba
import numpy as np

from optimgr._kernels.cpu.sorting import order_of
from optimgr._kernels.cpu.team import shared
from optimgr._native.compiler import (
    copy_bytes,
    kernel,
    parallel_kernel,
    pointer,
    prefetch,
    size_of,
)

_LOOKAHEAD = 16  # Rows.
_GRAIN = 512  # Rows per thread.


@parallel_kernel
def gather(
    target: Any, table: Any, rows: Any, count: Any, size: Any, fork: Any, threads: Any
) -> None:
    """Copy `count` rows of `size` bytes."""
    _gather(fork, threads, count, _GRAIN, (target, table, rows, size))


@shared
def _gather(low: Any, high: Any, target: Any, table: Any, address: Any, size: Any) -> None:
    rows = pointer(address, 0)
    for i in range(low, high):
        ahead = table + rows[min(i + _LOOKAHEAD, high - 1)] * size
        for offset in range(0, min(size, 512), 64):
            prefetch(ahead + offset)
        copy_bytes(target + i * size, table + rows[i] * size, size)


@kernel
def add_up(values: Any, address: Any, count: Any, width: Any, zero: Any) -> Any:
    """The distinct rows in order, and an array that starts with `width` sums for each."""
    result = np.empty(count * width, type(zero))
    sums = np.int64(result.ctypes.data)
    rows, size = numba.carray(pointer(address, 0), count), width * size_of(zero)
    order, distinct, found = order_of(rows), np.empty(count, np.int64), 0
    for position, i in enumerate(order):
        ahead = values + order[min(position + _LOOKAHEAD, count - 1)] * size
        for offset in range(0, min(size, 512), 64):
            prefetch(ahead + offset)
        if found and distinct[found - 1] == rows[i]:
            total, more = pointer(sums + (found - 1) * size, zero), pointer(values + i * size, zero)
            for k in range(width):
                total[k] += more[k]
        else:
            copy_bytes(sums + found * size, values + i * size, size)
            distinct[found] = rows[i]
            found += 1
    return distinct[:found], result
