"""Walking and copying nested state."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from optimgr._kernels.layout import is_one_stretch, require_memory
from optimgr._native.pages import on_huge_pages
from optimgr._native.tensors import encoding_of, with_encoding

_LARGE = 32 << 20  # Bytes. malloc maps such memory anew, and its page faults outlast the copying.


def mapped(change: Callable[[Any, Any], Any], value: Any, key: Any = None) -> Any:
    """Nested state, with `change(key, item)` for each item that is no dict, list or tuple."""
    if type(value) is dict:
        return {name: mapped(change, item, name) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item, key) for item in value)
    return change(key, value)


def cloned(value: Any, device: torch.device | str | None = None) -> Any:
    """A deep copy of state, in which no tensor shares or over-holds memory."""
    if type(value) in (dict, list, tuple):
        return mapped(lambda _, item: cloned(item, device), value)
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if type(value) is not Tensor and (parts := encoding_of(value)):  # Its own copies may share.
        return with_encoding(value, cloned(parts, device))
    require_memory(value)
    with torch.inference_mode(False):  # Its tensors could not be updated afterwards.
        if type(value) is Tensor and is_one_stretch(value) and value.nbytes > _LARGE:
            return on_huge_pages(torch.empty_like(value, device=device)).copy_(value.detach())
        return value.detach().to(device or value.device, copy=True)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested state, except step counts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from tensors_in([item for key, item in value.items() if key != "step"])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def bytes_of(tensor: Tensor) -> int:
    if type(tensor) is not Tensor and (parts := encoding_of(tensor)):
        return sum(map(bytes_of, parts.values()))
    return tensor.numel() * tensor.itemsize
