"""How a tensor lies in memory, also as a row of integers in DLPack's terms."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimgr._errors import ConflictError
from optimgr._kernels.tables import Lane

PLAIN_TYPES = (Tensor, nn.Parameter)
Facts = tuple[torch.Size, tuple[int, ...] | None, torch.dtype, torch.device]
NO_SHAPE_YET = torch.Size([0])  # That of a lazy layer's parameter.
MAX_DIMS = 6
DEVICE, KIND, SHAPE, STRIDES, WIDTH = 0, 1, 2, 2 + MAX_DIMS, 2 + 2 * MAX_DIMS
_DEVICE_CODES = {"cpu": 1, "cuda": 10 if torch.version.hip else 2}  # ROCm calls itself "cuda".
_FLOAT, _BFLOAT, _COMPLEX = 2, 4, 5
WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}  # By size, widest first.
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Layout(NamedTuple):
    """A tuple, because one is made and hashed for every tensor that is added.

    `strides` is None where raw memory does not hold the values: for a subclass, a sparse tensor
    or a lazily negated or conjugated view.
    """

    shape: torch.Size
    strides: tuple[int, ...] | None
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(*facts_of(tensor))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def lane(self) -> Lane | None:
        """None unless the values are floating-point and fill one stretch of memory."""
        if self.strides is None or not (self.dtype.is_floating_point or self.dtype.is_complex):
            return None
        filled = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != filled:
                return None
            filled *= size
        return Lane(self.device, self.dtype.to_real()) if filled else None

    @property
    def is_contiguous(self) -> bool:
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        triples = zip(self.shape, strides, self.strides or (), strict=False)
        return all(size == 1 or wanted == stride for size, wanted, stride in triples)

    def fits(self, tensor: Tensor) -> bool:
        """Whether `tensor` is laid out like this. The stride of a lone element is arbitrary."""
        if (facts := facts_of(tensor)) == self:
            return True
        if self.strides is None or (other := Layout(*facts)).strides is None:
            return False
        triples = zip(self.shape, self.strides, other.strides, strict=False)
        alike = all(size == 1 or ours == theirs for size, ours, theirs in triples)
        return alike and other._replace(strides=self.strides) == self

    def holds(self, tensor: Any) -> bool:
        """Whether that is a tensor which `fits`, and has its memory."""
        if is_raw(tensor) and (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) == self:
            return has_memory(tensor)
        return isinstance(tensor, Tensor) and self.fits(tensor) and has_memory(tensor)

    def empty(self) -> Tensor:
        """A new uninitialised tensor, for a layout that has a lane."""
        shape, strides, dtype, device = self
        return torch.empty_strided(shape, strides or (), dtype=dtype, device=device)

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        """A tensor in `storage`, for a layout that has a lane."""
        blank = torch.empty(0, dtype=self.dtype, device=self.device)
        return blank.set_(storage, 0, self.shape, self.strides or ())


def is_lazy_view(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def has_memory(tensor: Tensor) -> bool:
    """False once its storage was freed or shrunk, as offloading code does. Using it would crash."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided:
        return True
    if not (needed := tensor.nbytes):
        return True
    if not tensor.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (last + 1) * tensor.itemsize
    if skipped := tensor.storage_offset():
        needed += int(skipped) * tensor.itemsize
    return needed <= tensor.untyped_storage().nbytes()


def require_memory(tensor: Tensor, describe: Callable[[Tensor], str] | None = None) -> None:
    if not has_memory(tensor):
        what = describe(tensor) if describe else f"a tensor of shape {tuple(tensor.shape)}"
        raise ConflictError(f"The storage of {what} has been freed or shrunk. Refill it first.")


def is_raw(tensor: Tensor) -> bool:
    """Whether raw memory holds its values."""
    plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    return plain and not (tensor.is_conj() or tensor.is_neg())


def is_one_stretch(tensor: Tensor) -> bool:
    """Whether raw memory holds its values in row-major order, and it has some."""
    return is_raw(tensor) and tensor.is_contiguous() and tensor.data_ptr() != 0


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """Channels last if it lies so and in no other way, or else the contiguous format."""
    order = _CHANNELS_LAST.get(tensor.ndim, torch.contiguous_format)
    is_last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=order)
    return order if is_last else torch.contiguous_format


def facts_of(tensor: Tensor) -> Facts:
    """A layout as a plain tuple, which is quicker to make and compares the same."""
    if is_raw(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    shape = NO_SHAPE_YET if nn.parameter.is_lazy(tensor) else tensor.shape
    return shape, None, tensor.dtype, tensor.device


def signature(layout: Layout) -> list[int]:
    """All zeros, which no tensor matches, for a layout that only Python can check."""
    shape, strides, dtype, device = layout
    if strides is None or len(shape) > MAX_DIMS or device.type not in _DEVICE_CODES:
        return [0] * WIDTH
    code = _COMPLEX if dtype.is_complex else _BFLOAT if dtype is torch.bfloat16 else _FLOAT
    place, padding = _DEVICE_CODES[device.type], [0] * (MAX_DIMS - len(shape))
    kind = len(shape) | code << 32 | 8 * dtype.itemsize << 40 | 1 << 48
    return [place | (device.index or 0) << 32, kind, *shape, *padding, *strides, *padding]
