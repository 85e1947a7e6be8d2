"""Many small copies in one call."""

from typing import Any

import numba

from optimgr._kernels.cpu.compiler import copy_bytes, kernel, threaded_kernel


@kernel
def copy(targets: Any, sources: Any, sizes: Any) -> None:
    for i in range(len(sizes)):
        copy_bytes(targets[i], sources[i], sizes[i])


@threaded_kernel
def copy_threaded(targets: Any, sources: Any, sizes: Any) -> None:
    for i in numba.prange(len(sizes)):
        copy_bytes(targets[i], sources[i], sizes[i])
