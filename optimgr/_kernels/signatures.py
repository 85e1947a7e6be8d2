"""A layout as a row of integers, in the terms in which DLPack describes a tensor."""

import torch

from optimgr._kernels.layout import Layout

MAX_DIMS = 6
DEVICE, KIND, SHAPE, STRIDES, WIDTH = 0, 1, 2, 2 + MAX_DIMS, 2 + 2 * MAX_DIMS

_DEVICE_CODES = {"cpu": 1, "cuda": 2}
_FLOAT, _BFLOAT, _COMPLEX = 2, 4, 5


def signature(layout: Layout) -> list[int]:
    """All zeros, which no tensor matches, for a layout that only Python can check."""
    shape, strides, dtype, device = layout
    if strides is None or len(shape) > MAX_DIMS or device.type not in _DEVICE_CODES:
        return [0] * WIDTH
    code = _COMPLEX if dtype.is_complex else _BFLOAT if dtype is torch.bfloat16 else _FLOAT
    padding = [0] * (MAX_DIMS - len(shape))
    return [
        _DEVICE_CODES[device.type] | (device.index or 0) << 32,
        len(shape) | code << 32 | 8 * dtype.itemsize << 40 | 1 << 48,
        *shape,
        *padding,
        *strides,
        *padding,
    ]
