"""Many small copies in one call: of blocks, and of rows. Tensors are passed as addresses."""

from typing import Any

import numba
import numpy as np

from optimgr._kernels.cpu.sorting import order_of
from optimgr._kernels.cpu.team import shared
from optimgr._native.compiler import (
    copy_bytes,
    fence,
    kernel,
    parallel_kernel,
    pointer,
    prefetch,
    size_of,
    stream_16_bytes,
)

_LOOKAHEAD = 3
_GRAIN = 256 << 10  # Bytes per thread, below which waking it costs more than it saves.
_CACHED_BYTES = 2 << 20


@parallel_kernel
def copy(targets: Any, sources: Any, sizes: Any, fork: Any, threads: Any) -> None:
    total = 0
    for size in sizes:
        total += size
    args = targets, sources, sizes, total > _CACHED_BYTES
    _copy(fork, min(threads, total // _GRAIN), len(sizes), 1, args)


@shared
def _copy(low: Any, high: Any, targets: Any, sources: Any, sizes: Any, streaming: Any) -> None:
    """`streaming` writes past the cache, which is faster where the whole would not fit in it."""
    for i in range(low, high):
        ahead = min(i + _LOOKAHEAD, high - 1)
        for offset in range(0, min(sizes[ahead], 512), 64):
            prefetch(sources[ahead] + offset)
        target, source, size = targets[i], sources[i], sizes[i]
        if streaming and (target | size) % 16 == 0:
            for offset in range(0, size, 16):
                stream_16_bytes(target + offset, source + offset)
        else:
            copy_bytes(target, source, size)
    fence()


_ROWS_AHEAD = 16
_ROWS_PER_THREAD = 512


@parallel_kernel
def gather(
    target: Any, table: Any, rows: Any, count: Any, size: Any, fork: Any, threads: Any
) -> None:
    """Copy `count` rows of `size` bytes."""
    _gather(fork, threads, count, _ROWS_PER_THREAD, (target, table, rows, size))


@shared
def _gather(low: Any, high: Any, target: Any, table: Any, address: Any, size: Any) -> None:
    rows = pointer(address, 0)
    for i in range(low, high):
        ahead = table + rows[min(i + _ROWS_AHEAD, high - 1)] * size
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
        ahead = values + order[min(position + _ROWS_AHEAD, count - 1)] * size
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
