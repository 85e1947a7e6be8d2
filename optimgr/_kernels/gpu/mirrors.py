"""Tables on their way to a device, and kept there."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from optimgr._kernels.devices import staged

_KEPT = 4  # The tables and constants of two steps that take turns.


def upload(table: NDArray[Any], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # It may be updated outside the mode it was made in.
        return _staged(table, device).to(device, non_blocking=True, copy=True)


class Mirror(NamedTuple):
    key: Hashable
    table: NDArray[Any]
    tensor: Tensor


class Mirrors:
    """The latest tables on one device, each beside the array that it was made from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: dict[Hashable, Mirror] = {}

    def lend(self, table: NDArray[Any]) -> Mirror:
        """`table` on the device, for one launch. The caller must not change it afterwards."""
        # Only work on the same stream is sure to have read a table before it is overwritten.
        key = _current_stream(self._device), table.shape, table.dtype
        if (before := self._recent.pop(key, None)) is None:
            return Mirror(key, table, upload(table, self._device))
        if len(changed := np.flatnonzero((table != before.table).any(axis=1))):
            rows = slice(int(changed[0]), int(changed[-1]) + 1)
            before.tensor[rows].copy_(_staged(table[rows], self._device), non_blocking=True)
        return Mirror(key, table, before.tensor)

    def take_back(self, *mirrors: Mirror) -> None:
        """After their launch."""
        self._recent.update({mirror.key: mirror for mirror in mirrors})
        while len(self._recent) > _KEPT:
            del self._recent[next(iter(self._recent))]


def _staged(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(torch.from_numpy(np.ascontiguousarray(array)), device)


def _current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
