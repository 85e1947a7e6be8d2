"""Where the memory of a chunk comes from, and huge pages for it and for large tensors.

On Linux a large CPU chunk is a mapping of its own. In malloc's heap, small tensors would settle
where freed chunks had been, and under churn the process would keep growing. Huge pages are only
asked for: nothing depends on their being given.
"""

import ctypes
import functools
import mmap
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_MAPPED_FROM = 256 << 10  # Bytes.
# Mappings that nothing uses any more, smallest first. New pages make compaction thrice as slow.
_spare: list[mmap.mmap] = []
_MOST_SPARE = 2
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # The second is in Linux since 6.1.
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def new_chunk(capacity: int, device: torch.device, *, at_once: bool = False) -> Tensor:
    """A lack of memory is an `OutOfMemoryError` on the CPU too.

    The last spare mapping is kept for a chunk that is filled `at_once`, and cannot spread the cost.
    """
    # State outlives the mode it was made in, and inference tensors cannot be updated outside it.
    with torch.inference_mode(False):
        try:
            if sys.platform == "linux" and device.type == "cpu" and capacity >= _MAPPED_FROM:
                return on_huge_pages(_mapped(capacity, at_once))
            return torch.empty(capacity, dtype=torch.uint8, device=device)
        except (OSError, RuntimeError) as error:
            if isinstance(error, OSError) or "can't allocate memory" in str(error):
                raise torch.OutOfMemoryError(f"No room for {capacity:,} bytes: {error}") from None
            raise


def _mapped(capacity: int, at_once: bool) -> Tensor:
    pages = None
    with suppress(IndexError, BufferError, OSError):
        if at_once or len(_spare) > 1:
            (spare := _spare.pop()).resize(capacity)
            pages = spare
    if pages is None:
        pages = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)  # A forked child trains a copy.
    array = np.frombuffer(pages, np.uint8)  # It lives as long as any view of the chunk.
    weakref.finalize(array, _keep, pages).atexit = False
    return torch.from_numpy(array)


def _keep(pages: mmap.mmap) -> None:
    _spare.append(pages)
    _spare.sort(key=len)
    del _spare[:-_MOST_SPARE]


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
