"""Many small copies in one call."""

from typing import Any

import numba

from optimgr._kernels.cpu.compiler import (
    copy_bytes,
    fence,
    kernel,
    prefetch,
    stream_16_bytes,
    threaded_kernel,
)

_LOOKAHEAD = 3


@kernel
def copy(targets: Any, sources: Any, sizes: Any, streaming: Any) -> None:
    """`streaming` writes past the cache, which is faster where the whole would not fit in it."""
    for i in range(len(sizes)):
        ahead = min(i + _LOOKAHEAD, len(sizes) - 1)
        for offset in range(0, min(sizes[ahead], 512), 64):
            prefetch(sources[ahead] + offset)
        target, source, size = targets[i], sources[i], sizes[i]
        if streaming and (target | size) % 16 == 0:
            for offset in range(0, size, 16):
                stream_16_bytes(target + offset, source + offset)
        else:
            copy_bytes(target, source, size)
    fence()


@threaded_kernel
def copy_threaded(targets: Any, sources: Any, sizes: Any, streaming: Any, cuts: Any) -> None:
    for part in numba.prange(len(cuts) - 1):
        low, high = cuts[part], cuts[part + 1]
        copy(targets[low:high], sources[low:high], sizes[low:high], streaming)
