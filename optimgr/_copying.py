"""Walking and copying nested state."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from optimgr._kernels.layout import require_memory


def cloned(value: Any, device: torch.device | str | None = None) -> Any:
    """A deep copy of state, in which no tensor shares or over-holds memory."""
    if isinstance(value, Tensor):
        if torch.is_inference_mode_enabled():  # Its tensors could not be updated afterwards.
            with torch.inference_mode(False):
                return cloned(value, device)
        require_memory(value)
        return value.detach().to(device or value.device, copy=True)
    if type(value) is dict:
        return {key: cloned(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(cloned(item, device) for item in value)
    return copy.deepcopy(value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested state, except step counts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from tensors_in([item for key, item in value.items() if key != "step"])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
