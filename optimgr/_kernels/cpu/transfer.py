"""Many small copies in one call."""

from typing import Any

import numba
import numpy as np

from optimgr._kernels.cpu.compiler import copy_bytes, inlined, kernel, prefetch, threaded_kernel

_LOOKAHEAD = 3


@inlined
def _copy_one(targets: Any, sources: Any, sizes: Any, i: Any) -> None:
    ahead = min(i + _LOOKAHEAD, len(sizes) - 1)
    for offset in range(0, min(sizes[ahead], 512), 64):
        prefetch(sources[ahead] + offset)
    copy_bytes(targets[i], sources[i], sizes[i])


@kernel
def copy(targets: Any, sources: Any, sizes: Any) -> None:
    for i in range(len(sizes)):
        _copy_one(targets, sources, sizes, i)


@threaded_kernel
def copy_threaded(targets: Any, sources: Any, sizes: Any) -> None:
    for i in numba.prange(len(sizes)):
        _copy_one(targets, sources, sizes, np.int64(i))
