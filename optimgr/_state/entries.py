"""Functions on one parameter's loose state."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from optimgr._kernels.layout import Layout
from optimgr._kernels.memory import on_huge_pages
from optimgr._schemas import Schema, new_step
from optimgr._state.packing import Entry


def missing(entry: Entry, tensor: Tensor, group: Mapping[str, Any], schema: Schema) -> Entry:
    """Fresh values for the step count and the listed planes that `entry` needs and lacks."""
    fresh: Entry = {}
    if schema.counts_steps and "step" not in entry:
        with torch.inference_mode(False):
            fresh["step"] = new_step(0, group, tensor.device)
    for bit, plane in enumerate(schema.planes):
        if entry.get(plane.key) is None and schema.needed(group) >> bit & 1:
            with torch.inference_mode(False):
                value = schema.fresh_value(plane.key, group, tensor.dtype)
                fresh[plane.key] = on_huge_pages(torch.empty_like(tensor)).fill_(value)
    return fresh


def relaid(value: Tensor, layout: Layout) -> Tensor:
    """A copy of `value` that lies in memory as `layout` says."""
    with torch.inference_mode(False):
        return layout.empty().copy_(value.detach().to_dense())


def followed(entry: Entry, old: Layout, new: Layout, schema: Schema) -> Entry:
    """The items that change when their parameter goes from `old` to `new`, converted.

    An item whose dtype was not the parameter's, such as a float32 master copy, keeps its own.
    """

    def convert(key: str, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(convert(key, item) for item in value)
        if not isinstance(value, Tensor):
            return value
        if schema.is_scalar(key, value, old.shape):
            # On the CPU a count may be there by choice, not because its parameter was.
            stays = value.device != old.device or value.is_cpu
            return value if stays else value.to(new.device)
        dtype = new.dtype if value.dtype == old.dtype else value.dtype
        device = new.device if value.device == old.device else value.device
        if new.lane is not None and value.shape == new.shape and not value.is_sparse:
            wanted = new._replace(dtype=dtype, device=device)
            return value if wanted.fits(value) else relaid(value, wanted)
        return value.to(device, dtype)

    with torch.inference_mode(False):
        converted = {key: convert(key, value) for key, value in entry.items()}
    return {key: value for key, value in converted.items() if value is not entry[key]}


def cloned(value: Any, device: torch.device | str | None = None) -> Any:
    """A deep copy of state, in which no tensor shares or over-holds memory."""
    if isinstance(value, Tensor):
        if torch.is_inference_mode_enabled():  # Its tensors could not be updated afterwards.
            with torch.inference_mode(False):
                return cloned(value, device)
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


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
