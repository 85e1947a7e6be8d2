"""Huge pages for large CPU tensors. They are only asked for: nothing depends on getting them."""

import ctypes
import functools
import mmap
import sys
from pathlib import Path

from torch import Tensor

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # The second is in Linux since 6.1.
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for them for a new, untouched tensor, as numpy does. It takes far fewer page faults."""
    _advise(tensor, _MADV_HUGEPAGE)
    return tensor


def move_to_huge_pages(tensor: Tensor) -> None:
    """Put a tensor that is in use on them, at its address, which makes random rows quicker."""
    if _are_allowed():
        _advise(tensor, _MADV_COLLAPSE)


def _advise(tensor: Tensor, advice: int) -> None:
    if _libc is not None and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), tensor.nbytes - skip
        _libc.madvise(start, ctypes.c_size_t(size), advice)


@functools.cache
def _are_allowed() -> bool:
    """Linux would move memory even where the machine's owner has switched them off."""
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False
