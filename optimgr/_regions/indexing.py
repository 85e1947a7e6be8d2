"""From what torch accepts between brackets to a region. Every index is checked here.

To refuse one that lies on a device, the host has to read it. A caller that is `eager` will not wait
for that on CUDA, and leaves the check to torch.
"""

import functools
import math
import operator
from types import EllipsisType
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from optimgr._errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from optimgr._kernels.devices import CPU, assert_within, sent
from optimgr._kernels.reference import are_within
from optimgr._regions.geometry import Cells, Masked, Region, Window

_Item: TypeAlias = int | slice | EllipsisType | Tensor | list[int] | list[bool] | None
Index: TypeAlias = _Item | tuple[_Item, ...]
_Picked = tuple[Region, tuple[int, ...]]


def pick(index: Index, shape: torch.Size, device: torch.device, eager: bool = False) -> _Picked:
    """`tensor[index]` is that region of it, in that shape. Cells may repeat."""
    if isinstance(index, Tensor) and index.dtype is torch.int64 and index.ndim and shape:
        return _rows(_within(index, shape[0], 0, device, eager), shape)
    if type(index) is tuple and len(index) <= len(shape) and set(map(type, index)) == {slice}:
        ranges = *map(_sliced, cast(Any, index), shape), *map(range, shape[len(index) :])
        return Window(shape, ranges), tuple(map(len, ranges))
    items = _by_dimension(index, shape, device, eager)
    cuts = [item for item in items if item is not None]
    if not any(isinstance(item, Tensor) for item in cuts):
        ranges = tuple(range(item, item + 1) if isinstance(item, int) else item for item in cuts)
        sizes = (1 if item is None else len(item) for item in items if not isinstance(item, int))
        return Window(shape, ranges), tuple(sizes)
    whole = [isinstance(item, range) and len(item) == shape[dim] for dim, item in enumerate(cuts)]
    depth = len(whole) - whole[::-1].index(False)
    if depth == 1 and len(items) == len(cuts):
        return _rows(cuts[0], shape)
    flat = _positions(items, shape, depth, device)
    rest = (1 if item is None else len(item) for item in items[_leading(items, depth) :])
    return Cells(shape, depth, flat.flatten()), (*flat.shape, *rest)


def region_of(index: Index, shape: torch.Size, device: torch.device, eager: bool = False) -> Region:
    """For where the order of its cells does not matter, so that a mask can stay one."""
    first, *rest = map(_converted, index if isinstance(index, tuple) and index else (index,))
    if _is_mask(first) and first.shape == shape[: first.ndim]:
        inner = shape[first.ndim :]
        is_plain = len(rest) <= len(inner) and all(x is ... or isinstance(x, slice) for x in rest)
        if not rest or (is_plain and pick(tuple(rest), inner, device)[0].depth == 0):
            return Masked(shape, sent(first, device, torch.bool))
    return pick(index, shape, device, eager)[0]


def columns_of(index: Index, shape: torch.Size, device: torch.device) -> Region | None:
    """What it picks within a row, if it picks the same from every row, and not all."""
    if not (isinstance(index, tuple) and index and isinstance(index[0], slice | EllipsisType)):
        return None
    first, *rest = [item for item in _by_dimension(index, shape, device) if item is not None] or [0]
    if not (isinstance(first, range) and len(first) == shape[0] > 0):
        return None
    items = (slice(x.start, x.stop, x.step) if isinstance(x, range) else x for x in rest)
    return region if (region := pick(tuple(items), shape[1:], device)[0]).depth else None


def positions_along(index: Any, size: int, device: torch.device) -> Tensor:
    """The positions that a mask, indices or a slice pick out of `size`, in order."""
    region, shape = pick((index,), torch.Size([size]), device)
    if len(shape) > 1:
        raise InvalidValueError(f"expected a mask or indices of one dimension, not {len(shape)}.")
    return region.cells(1, device).flat


def _rows(rows: Tensor, shape: torch.Size) -> _Picked:
    flat = rows if rows.ndim == 1 else rows.flatten()
    return Cells(shape, 1, flat), (*rows.shape, *shape[1:])


def _by_dimension(
    index: Index, shape: torch.Size, device: torch.device, eager: bool = False
) -> list[Any]:
    """One checked int, range or tensor for each dimension, and None for each new one."""
    items = [_converted(item) for item in (index if isinstance(index, tuple) else (index,))]
    spans = [x.ndim if _is_mask(x) else 1 for x in items if x is not None and x is not ...]
    if sum(spans) > len(shape):
        raise OutOfRangeError(f"the index has {sum(spans)} dimensions, the tensor {len(shape)}.")
    if (ellipses := sum(item is ... for item in items)) > 1:
        raise InvalidValueError("an index can hold only one `...`.")
    checked, dim = list[Any](), 0
    for item in items if ellipses else [*items, ...]:
        if item is None:
            checked.append(None)
            continue
        if item is ...:
            new: list[Any] = list(map(range, shape[dim : dim + len(shape) - sum(spans)]))
        elif _is_mask(item):
            if item.shape != shape[dim : dim + item.ndim]:
                raise OutOfRangeError(
                    f"the mask has shape {tuple(item.shape)}, where the tensor has "
                    f"{tuple(shape[dim : dim + item.ndim])}."
                )
            new = [
                each if each.device == device else sent(each, device) for each in torch.where(item)
            ]
        else:
            new = [_within(item, shape[dim], dim, device, eager)]
        checked += new
        dim += len(new)
    return checked


def _converted(item: Any) -> Any:
    if isinstance(item, list | tuple | range | np.ndarray):
        # torch reads a list of lists as a tuple in some versions and as a tensor in others.
        if isinstance(item, list) and item and isinstance(item[0], list | tuple):
            raise InvalidTypeError("a list of lists is ambiguous. Pass a tuple or a tensor.")
        try:
            array = np.ascontiguousarray(item) if len(item) else np.zeros(0, np.int64)
            item = torch.tensor(array, device="cpu")
        except (TypeError, ValueError) as error:
            raise InvalidTypeError("a list of indices must hold integers or booleans.") from error
    if isinstance(item, Tensor):
        if item.is_floating_point() or item.is_complex():
            raise InvalidTypeError(f"indices must be integers or booleans, not {item.dtype}.")
        if item.ndim:
            return item
        item = item.item()
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__"):
        raise InvalidTypeError(
            f"an index holds ints, slices, `...`, tensors, lists and masks, not {item!r:.40}."
        )
    return operator.index(item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _sliced(item: slice, size: int) -> range:
    try:
        picked = range(size)[item]
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"{item} is no valid slice: {error}.") from error
    if picked.step < 0:
        raise InvalidValueError("the step of a slice must be positive.")
    return picked if len(picked) > 1 else range(picked.start, picked.start + len(picked))


def _within(item: Any, size: int, dim: int, device: torch.device, eager: bool) -> Any:
    """`item` with no negative position. A tensor is copied, since its owner may change it."""
    if isinstance(item, slice):
        return _sliced(item, size)
    if isinstance(item, int):
        return _wrapped(item, item, item, size, dim)
    if eager and size and item.is_cuda:
        assert_within(item := item.to(device, torch.int64), size, from_end=True)
        return item % size
    if not are_within(item := item.to(CPU, torch.int64, copy=True), size):
        values = item.numpy()  # A tracer would refuse `int(item.min())`.
        item = _wrapped(item, int(values.min()), int(values.max()), size, dim)
    return item if device == CPU else sent(item, device)


def _wrapped(item: Any, low: int, high: int, size: int, dim: int) -> Any:
    if low < -size or high >= size:
        wrong = high if high >= size else low
        raise OutOfRangeError(f"index {wrong} is out of range for dimension {dim}, of size {size}.")
    return item % size


def _leading(items: list[Any], depth: int) -> int:
    """How many items it takes to reach `depth` dimensions."""
    return [place for place, item in enumerate(items) if item is not None][depth - 1] + 1


def _positions(items: list[Any], shape: torch.Size, depth: int, device: torch.device) -> Tensor:
    """The row-major position of each picked cell, arranged as torch arranges its result.

    Each dimension's share is looked up by torch itself, in an expanded stand-in that has only the
    picked positions, so nothing of the tensor's size is made.
    """
    items = items[: _leading(items, depth)]
    try:
        torch.broadcast_shapes(*(item.shape for item in items if isinstance(item, Tensor)))
    except RuntimeError as error:
        raise OutOfRangeError(f"the index tensors do not broadcast: {error}") from error
    if all(isinstance(item, Tensor) for item in items):
        shares = (item * math.prod(shape[dim + 1 : depth]) for dim, item in enumerate(items))
        return cast(Tensor, functools.reduce(torch.add, shares))
    places = [place for place, item in enumerate(items) if item is not None]
    sizes = [len(items[place]) if isinstance(items[place], range) else 1 for place in places]
    neutral = [slice(None) if isinstance(x, range) else None if x is None else x * 0 for x in items]
    flat = torch.zeros((), dtype=torch.int64, device=device)
    for dim, place in enumerate(places):
        item, index = items[place], list(neutral)
        if isinstance(item, Tensor):
            index[place] = torch.arange(item.numel(), device=device).view(item.shape)
        elif isinstance(item, range):
            item = item.start + item.step * torch.arange(len(item), device=device)
        else:
            item = torch.full((), item, device=device)
        share = item.flatten() * math.prod(shape[dim + 1 : depth])
        along = [len(share) if other == dim else 1 for other in range(depth)]
        stand_in = share.view(along).expand([*sizes[:dim], len(share), *sizes[dim + 1 :]])
        flat = flat + stand_in[tuple(index)]
    return flat
