"""Where the memory of a chunk comes from.

On Linux a large CPU chunk is a mapping of its own. In malloc's heap, small tensors would settle
where freed chunks had been, and under churn the process would keep growing.
"""

import mmap
import sys
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from optimgr._kernels.devices import is_out_of_memory
from optimgr._native.pages import on_huge_pages

_MAPPED_FROM = 256 << 10  # Bytes.
# Mappings that nothing uses any more, smallest first. New pages make compaction thrice as slow.
_spare: list[mmap.mmap] = []
_MOST_SPARE = 2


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
            if isinstance(error, OSError) or is_out_of_memory(error):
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
