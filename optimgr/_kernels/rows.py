"""Gathering and summing the rows that an index tensor picks.

Parts have no manager at hand, so they use kernels once any manager has loaded them. With or
without, the results are the same bit for bit.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels.layout import is_one_stretch
from optimgr._native.tracing import is_dispatch_watched

tuned: dict[torch.dtype, Any] = {}  # The CPU backend, for each dtype that it has compiled them for.


def gathered(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, for rows that are within bounds."""
    if (backend := _backend_for(table, rows)) is None:
        return table.index_select(0, rows)
    values: Tensor = backend.gather_rows(table, rows)
    return values


def summed(rows: Tensor, values: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The distinct `rows`, all below `limit`, in order, and a copy of their `values`.

    The values of a repeated row are added in the order they came.
    """
    if (backend := _backend_for(values, rows)) is not None:
        result: tuple[Tensor, Tensor] = backend.sum_rows(rows, values)
        return result
    flat, order = _sorted(rows, limit)
    first = np.ones(len(flat), np.bool_)
    np.not_equal(flat[1:], flat[:-1], out=first[1:])

    def indices(array: Ints) -> Tensor:
        return torch.from_numpy(array).to(values.device)

    sums = values.index_select(0, indices(order[first]))
    if len(repeats := (~first).nonzero()[0]):
        owners = repeats - np.arange(1, len(repeats) + 1)
        sums.index_add_(0, indices(owners), values.index_select(0, indices(order[repeats])))
    return indices(flat[first]), sums


def _backend_for(values: Tensor, rows: Tensor) -> Any | None:
    fit = values.is_cpu and rows.is_cpu and rows.dtype is torch.int64
    fit = fit and not (values.requires_grad and torch.is_grad_enabled())
    fit = fit and not is_dispatch_watched() and is_one_stretch(values) and is_one_stretch(rows)
    return tuned.get(values.dtype) if fit else None


def _sorted(rows: Tensor, limit: int) -> tuple[Ints, Ints]:
    """The rows in order, and where each was. Equal ones keep their order."""
    bits = len(rows).bit_length()
    if not rows.is_cpu or limit << bits >= 1 << 63:
        flat, order = rows.sort(stable=True)
        return flat.cpu().numpy(), order.cpu().numpy()
    # numpy sorts plain integers with vector instructions, several times faster than any argsort.
    keys = rows.numpy() << bits | np.arange(len(rows))
    keys.sort()
    return keys >> bits, keys & ((1 << bits) - 1)
