"""Tensors with room for more rows.

Such a tensor's storage is the front of a larger one, its *home*. So to torch, and in any file,
it is exactly as large as its shape says.
"""

import math
from typing import Any

import torch
from torch import Tensor

from optimgr._kernels.devices import ADDRESSABLE
from optimgr._kernels.layout import is_raw, memory_format_of
from optimgr._native.pages import on_huge_pages
from optimgr._native.tensors import has_aliases, make_resizable

_HOME = "_optimgr_home"


def can_have_room(tensor: Tensor) -> bool:
    """Whether its rows lie one after another, in memory that can be sliced."""
    if not (is_raw(tensor) and tensor.ndim):
        return False
    if not (tensor.is_cpu or tensor.device.type in ADDRESSABLE):  # The first is quicker to ask.
        return False
    is_dense = tensor.is_contiguous(memory_format=memory_format_of(tensor))
    return is_dense and 0 not in tensor.shape[1:]


def spare_bytes(tensor: Tensor) -> int:
    return _home(tensor).nbytes() - tensor.untyped_storage().nbytes() if is_raw(tensor) else 0


def has_room(tensor: Tensor, rows: int) -> bool:
    """Whether it can have so many where it lies, and be rearranged there without anyone seeing."""
    if has_aliases(tensor):
        return False
    storage, home = tensor.untyped_storage(), _home(tensor)
    # Memory that torch cannot resize is someone else's, such as numpy's or a file's.
    is_own = home is not storage or (
        storage.resizable() and not (tensor.is_cpu and tensor.is_shared())
    )
    return (
        is_own and storage.nbytes() == tensor.nbytes and rows * _row_bytes(tensor) <= home.nbytes()
    )


def with_spare(rows: int, most: int | None) -> int:
    """How many to make room for: a quarter more, up to `most`."""
    return min(rows + rows // 4, most or 2 * rows)


def rehomed(tensor: Tensor, rows: int, most: int | None) -> Tensor:
    """A copy that has room for so many, and for spare ones if it is growing."""
    rows = with_spare(rows, most) if rows > len(tensor) else len(tensor)
    home = torch.empty(rows * _row_bytes(tensor), dtype=torch.uint8, device=tensor.device)
    return _over(on_huge_pages(home).untyped_storage(), tensor, len(tensor)).copy_(tensor.detach())


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """A new tensor over the same memory, for one that has the room."""
    return _over(_home(tensor), tensor, rows)


def _over(home: Any, like: Tensor, rows: int) -> Tensor:
    storage = make_resizable(home[: rows * _row_bytes(like)])
    vars(storage)[_HOME] = home
    inner = like.shape[1:]
    strides = () if like.is_contiguous() else (inner.numel(), *like.stride()[1:])
    return like.new_empty(0).set_(storage, 0, (rows, *inner), strides)


def _home(tensor: Tensor) -> Any:
    """Its own storage if it has none, or has left it."""
    home = vars(storage := tensor.untyped_storage()).get(_HOME)
    return home if home is not None and home.data_ptr() == storage.data_ptr() else storage


def _row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize
