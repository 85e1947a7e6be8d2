"""Many small copies in one call."""

from typing import Any

from optimgr._kernels.cpu.team import shared
from optimgr._native.compiler import (
    copy_bytes,
    fence,
    parallel_kernel,
    prefetch,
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
