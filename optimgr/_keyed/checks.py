"""What a keyed table refuses, before it changes anything."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimgr._errors import ConflictError, InvalidTypeError, InvalidValueError
from optimgr._kernels.devices import CPU, sent
from optimgr._kernels.layout import is_raw
from optimgr._native.tensors import is_transformed


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r:.40}.")
    if not least <= value <= most:
        raise InvalidValueError(f"{name} must be from {least:,} to {most:,}, not {value:,}.")
    return int(value)


def weight(tensor: Tensor, size: int, width: int) -> None:
    if not (is_raw(tensor) and tensor.is_leaf) or tensor.is_meta or is_transformed():
        raise ConflictError(
            "A KeyedEmbedding needs its weight as a plain parameter with memory. It cannot be "
            "sharded, parametrized, or used inside torch.func's transforms."
        )
    if tensor.shape != (size, width):
        raise ConflictError(
            f"The weight of a KeyedEmbedding has shape {tuple(tensor.shape)}, for {size:,} ids of "
            f"{width} values. Change its rows only through put(), remove() and load_state_dict()."
        )


def ids(given: Any, device: torch.device) -> Tensor:
    """A contiguous int64 copy on the host. That is a look-up's one wait for a device."""
    if isinstance(given, Tensor) and given.device != device:
        raise InvalidValueError(
            f"The ids are on {given.device}, and the KeyedEmbedding on {device}. Move them there."
        )
    if not isinstance(given, Tensor):
        try:
            array = np.array(given)
            given = torch.from_numpy(array if array.size else array.astype(np.int64))
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"ids must be 64-bit integers, not {given!r:.40}.") from error
    if given.is_floating_point() or given.is_complex() or given.dtype is torch.bool:
        raise InvalidTypeError(
            f"ids must be integers, not {given.dtype}, which cannot tell large ones apart. Keep "
            "them as int64 from the start."
        )
    given = given if given.layout is torch.strided else given.to_dense()
    return sent(given, CPU, torch.int64)


def values(given: Any, shape: tuple[int, ...], what: str) -> Tensor:
    if not isinstance(given, Tensor) or given.shape != shape:
        found = (
            f"one of shape {tuple(given.shape)}"
            if isinstance(given, Tensor)
            else type(given).__name__
        )
        raise InvalidValueError(
            f"{what} a tensor of shape {shape}, a row for each id, not {found}."
        )
    return given.detach().to_dense()


def bags(table: Any, shape: torch.Size, offsets: Any, weights: Any) -> None:
    """The values of offsets on a device are left to torch, as reading them would wait."""
    like, cause = table.weight, None
    if table.mode is None:
        if offsets is not None or weights is not None:
            cause = "the table needs mode='sum' or mode='mean'"
    elif len(shape) != (2 if offsets is None else 1):
        cause = "ids must have one dimension and offsets, or two dimensions and none"
    elif offsets is not None and not _are_offsets(offsets, shape[0], like.device):
        cause = "offsets must be integers on the ids' device that rise from 0, within their number"
    elif weights is not None and table.mode != "sum":
        cause = "per_sample_weights need mode='sum'"
    elif weights is not None:
        facts = isinstance(weights, Tensor) and (weights.shape, weights.dtype, weights.device)
        if facts != (shape, like.dtype, like.device):
            cause = "per_sample_weights must have the ids' shape, and the table's dtype and device"
    if cause:
        raise InvalidValueError(f"Cannot make these bags: {cause}.")


def _are_offsets(offsets: Any, count: int, device: torch.device) -> bool:
    if not (isinstance(offsets, Tensor) and offsets.dtype in (torch.int32, torch.int64)):
        return False
    if offsets.ndim != 1 or offsets.device != device:
        return False
    if not (offsets.is_cpu and len(offsets)):
        return True
    return bool(offsets[0] == 0 and offsets[-1] <= count and (offsets.diff() >= 0).all())
