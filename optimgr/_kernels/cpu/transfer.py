"""Many small copies in one call: of blocks, and of rows. Tensors are passed as addresses."""

from typing import Any

import numpy as np

from optimgr._kernels.cpu.team import shared
from optimgr._native import compiler
from optimgr._native.compiler import copy_bytes, kernel, parallel_kernel, pointer, prefetch
from optimgr._native.subroutines import called

_WIDEST_DIGIT = 11  # Bits. Its counts stay in the first-level cache.
_LOOKAHEAD = 3
_GRAIN = 256 << 10  # Bytes per thread, below which waking it costs more than it saves.
_CACHED_BYTES = 2 << 20
_ROWS_AHEAD, _ROWS_PER_THREAD = 16, 512


@called
def order_of(keys: Any) -> Any:
    """A stable argsort, digit by digit. numba's own is slower, and takes seconds to compile."""
    count, digit, varying = len(keys), 4, 0
    order, spare = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        order[i] = i
        varying |= keys[i] ^ keys[0]
    while digit < _WIDEST_DIGIT and 1 << digit < count:
        digit += 1
    starts, mask, shift = np.empty(1 << digit, np.int64), (1 << digit) - 1, 0
    while shift < 63 and varying >> shift:
        if not varying >> shift & 1:
            shift += 1
            continue
        for value in range(mask + 1):
            starts[value] = 0
        for i in range(count):
            starts[keys[i] >> shift & mask] += 1
        total = 0
        for value in range(mask + 1):
            starts[value], total = total, total + starts[value]
        for i in range(count):
            value = keys[order[i]] >> shift & mask
            spare[starts[value]] = order[i]
            starts[value] += 1
        order, spare, shift = spare, order, shift + digit
    return order


@parallel_kernel
def copy(targets: Any, sources: Any, sizes: Any, crew: Any) -> None:
    total = 0
    for size in sizes:
        total += size
    args = targets, sources, sizes, total > _CACHED_BYTES
    _copy((crew[0], min(crew[1], total // _GRAIN)), len(sizes), 1, args)


@shared
def _copy(
    _: Any, low: Any, high: Any, targets: Any, sources: Any, sizes: Any, streaming: Any
) -> None:
    """`streaming` writes past the cache, which is faster where the whole would not fit in it."""
    for i in range(low, high):
        ahead = min(i + _LOOKAHEAD, high - 1)
        for offset in range(0, min(sizes[ahead], 512), 64):
            prefetch(sources[ahead] + offset)
        target, source, size = targets[i], sources[i], sizes[i]
        if streaming and (target | size) % 16 == 0:
            for offset in range(0, size, 16):
                compiler.stream_16_bytes(target + offset, source + offset)
        else:
            copy_bytes(target, source, size)
    compiler.fence()


@kernel
def are_within(address: Any, count: Any, size: Any) -> Any:
    """Whether `count` indices are all in `range(size)`."""
    indices, signs = pointer(address, 0), 0
    for i in range(count):
        signs |= indices[i] | size - 1 - indices[i]
    return signs >= 0


@parallel_kernel
def gather(into: Any, table: Any, rows: Any, n: Any, size: Any, crew: Any) -> None:
    """Copy `n` rows of `size` bytes."""
    _gather(crew, n, _ROWS_PER_THREAD, (into, table, rows, size))


@shared
def _gather(_: Any, low: Any, high: Any, target: Any, table: Any, address: Any, size: Any) -> None:
    rows = pointer(address, 0)
    for i in range(low, high):
        ahead = table + rows[min(i + _ROWS_AHEAD, high - 1)] * size
        for offset in range(0, min(size, 512), 64):
            prefetch(ahead + offset)
        written, read = target + i * size, table + rows[i] * size
        if size == 4:  # A constant size takes no call.
            copy_bytes(written, read, 4)
        elif size == 8:
            copy_bytes(written, read, 8)
        else:
            copy_bytes(written, read, size)
