"""Tables on their way to a device, and kept there."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_KEPT = 4  # The tables and constants of two steps that take turns.


def upload(table: NDArray[Any], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # It may be updated outside the mode it was made in.
        return _staged(table, device).to(device, non_blocking=True, copy=True)


class Mirrors:
    """The latest tables on one device, each beside the array that it was made from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: dict[Hashable, tuple[NDArray[Any], Tensor]] = {}

    def of(self, table: NDArray[Any]) -> Tensor:
        """`table` on the device, for the next launch. The caller must not change it afterwards."""
        # Only work on the same stream is sure to have read a table before it is overwritten.
        key = _current_stream(self._device), table.shape, table.dtype
        if key in self._recent:
            before, mirror = self._recent.pop(key)
            if len(changed := np.flatnonzero((table != before).any(axis=1))):
                rows = slice(int(changed[0]), int(changed[-1]) + 1)
                mirror[rows].copy_(_staged(table[rows], self._device), non_blocking=True)
        else:
            mirror = upload(table, self._device)
        self._recent[key] = table, mirror
        if len(self._recent) > _KEPT:
            del self._recent[next(iter(self._recent))]
        return mirror


def _staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A new pinned buffer each time: torch reuses one only after the copy from it has ended."""
    host = torch.from_numpy(np.ascontiguousarray(array))
    return host.pin_memory() if device.type == "cuda" else host


def _current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
