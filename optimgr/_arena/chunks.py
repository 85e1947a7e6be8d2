"""Where the memory of a chunk comes from.

On Linux a large CPU chunk is a mapping of its own. In malloc's heap, small tensors would settle
where freed chunks had been, and under churn the process would keep growing.
"""

import mmap
import sys
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

from optimgr._kernels.memory import on_huge_pages

_MAPPED_FROM = 256 << 10  # Bytes.
# One mapping that nothing uses any more. With only new pages, compaction takes thrice as long.
_spare: deque[mmap.mmap] = deque(maxlen=1)


def new_chunk(capacity: int, device: torch.device) -> Tensor:
    """A lack of memory is an `OutOfMemoryError` on the CPU too."""
    # State outlives the mode it was made in, and inference tensors cannot be updated outside it.
    with torch.inference_mode(False):
        try:
            if sys.platform == "linux" and device.type == "cpu" and capacity >= _MAPPED_FROM:
                return on_huge_pages(_mapped(capacity))
            return torch.empty(capacity, dtype=torch.uint8, device=device)
        except (OSError, RuntimeError) as error:
            if isinstance(error, OSError) or "can't allocate memory" in str(error):
                raise torch.OutOfMemoryError(f"No room for {capacity:,} bytes: {error}") from None
            raise


def _mapped(capacity: int) -> Tensor:
    try:
        pages = _spare.pop()
        pages.resize(capacity)
    except (IndexError, BufferError, OSError):
        pages = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)  # A forked child trains a copy.
    array = np.frombuffer(pages, np.uint8)  # It lives as long as any view of the chunk.
    weakref.finalize(array, _keep, pages).atexit = False
    return torch.from_numpy(array)


def _keep(pages: mmap.mmap) -> None:
    _spare.append(max([pages, *_spare], key=len))
