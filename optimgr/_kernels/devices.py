"""What differs between devices: how to reach one without waiting, and how it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

CPU = torch.device("cpu")  # In a step, it takes microseconds to parse or spell a device's name.
# Where a storage's address is one that may be added to. On MPS it is the handle of a buffer.
ADDRESSABLE = ("cpu", "cuda")
# In the words of CUDA and Triton, of torch on a CPU, and of torch on Windows.
_NO_ROOM = "out of memory", "can't allocate memory", "not enough memory"


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """For a copy to CUDA that does not block. torch reuses the buffer only after that has ended."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor
    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return buffer.copy_(tensor)


def sent(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy on `device`. The original may be changed or freed at once."""
    order, is_cuda = torch.contiguous_format, device.type == "cuda"
    return staged(tensor, device).to(device, dtype, is_cuda, copy=True, memory_format=order)


def assert_within(index: Tensor, size: int, *, from_end: bool = False) -> None:
    """Have torch check an index as it checks its own, which on a GPU is a device-side assertion."""
    blank = torch.empty(1, dtype=torch.bool, device=index.device).expand(size)
    _ = blank[index] if from_end else blank.index_select(0, index)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_ROOM)


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """For work that can be done without."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
