"""Allocating the large tensors that the manager makes."""

import ctypes
import mmap
import sys

from torch import Tensor

_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux to back a new, untouched tensor with huge pages, as numpy does for its arrays.

    Filling it then takes far fewer page faults, and random rows far fewer address translations.
    """
    if _libc is not None and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), tensor.nbytes - skip
        _libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor
