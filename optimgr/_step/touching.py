"""What one gradient touches: as it was given, for kernels, and as pieces, for torch."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from optimgr._errors import ConflictError
from optimgr._kernels.layout import is_one_stretch, require_memory
from optimgr._kernels.tables import WHOLE, Ranges, Rows, Touch
from optimgr._native.tensors import sparse_entries
from optimgr._regions import (
    Cells,
    Masked,
    Piece,
    Region,
    RegionGradient,
    Window,
    as_mask,
    coverage,
    deepened,
    has_stray_index,
    is_dense,
    joined,
    merged,
    outside,
    padded,
    pieces_of,
    sparse_piece,
    within,
)
from optimgr._table import ParamTable
from optimgr._verbs.regions import check_supported

_Where = tuple[int, Rows | None, Sequence[Ranges], Sequence[Tensor]]  # As in a `Touch`.
_EVERYWHERE: _Where = 0, None, WHOLE, ()


def as_pieces(table: ParamTable, slot: int, grad: Tensor) -> list[Piece]:
    """The gradient of each touched element, once."""
    check_gradient(table, table.tensors[slot], grad)
    check_index(table, table.tensors[slot], grad)
    pieces = [piece for piece in pieces_of(grad) if not piece.region.is_empty]
    pieces = reduce(within, _limits(table, slot, grad), pieces)
    if slot in table.frozen_cells:
        pieces = outside(pieces, table.frozen_cells[slot])
    depth = max((piece.region.depth for piece in pieces), default=0)
    check_supported(table, table.tensors[slot], depth)
    return pieces


def used_values(table: ParamTable, slot: int, grad: Tensor) -> list[Tensor]:
    """The values of `as_pieces` among zeros, whose number the host need not ask a device for."""
    check_gradient(table, tensor := table.tensors[slot], grad)
    limits, frozen = _limits(table, slot, grad), table.frozen_cells.get(slot)
    masks = [as_mask(regions, tensor.shape, tensor.device) for regions in limits]
    masks += [] if frozen is None else [~frozen]
    used = []
    for region, values in pieces_of(grad, eager=True):
        for mask in masks:
            values = values.where(region.read(padded(mask, tensor.ndim).expand(tensor.shape)), 0)
        used += [values] if values.numel() else []
    return used


def as_given(table: ParamTable, slot: int, grad: Tensor) -> Touch | None:
    """None if it is plain that nothing is touched. Nothing is sorted, summed or searched."""
    check_gradient(table, tensor := table.tensors[slot], grad)
    limits, allowed, frozen = _limits(table, slot, grad), None, table.frozen_cells.get(slot)
    if not all(limits) or (frozen is not None and not frozen.ndim):
        return None
    # Where regions meet, the host would have to ask a device how many cells they share.
    if not tensor.is_cpu and len(limits) > is_dense(grad):
        allowed, limits = _as_mask(limits, tensor), []
    elif limits and any(isinstance(region, Masked) for region in limits[-1]):
        allowed = as_mask(limits.pop(), tensor.shape, tensor.device)
    dense = None
    if isinstance(grad, RegionGradient):
        pieces = reduce(within, limits, pieces_of(grad)) if limits else grad.terms
    elif grad.is_sparse:
        if limits or grad.sparse_dim() > 1:  # A kernel checks only what reaches it as given.
            check_index(table, tensor, grad)
        is_plain = grad.sparse_dim() and not limits
        pieces = [sparse_piece(grad)] if is_plain else reduce(within, limits, pieces_of(grad))
    elif len(limits) > 1:
        pieces = reduce(within, limits, pieces_of(grad))
    else:
        dense = _raw(grad if grad.layout is torch.strided else grad.detach().to_dense(), tensor)
        pieces = [Piece(region, grad) for region in limits[0]] if limits else []
    with_values = dense is None
    where = _where(tensor, pieces, with_values) if limits or with_values else _EVERYWHERE
    if where is None:
        return None
    depth, index, windows, values = where
    if allowed is not None:
        depth = max(depth, allowed.ndim)
    if frozen is not None:
        depth, frozen = max(depth, frozen.ndim), frozen.contiguous()
    check_supported(table, tensor, depth)
    return Touch(tensor, depth, index, windows, values, dense, allowed, frozen)


def as_stock(table: ParamTable, tensor: Tensor, grad: Tensor) -> Touch | None:
    """A sparse gradient of a tensor that has no regions. None leaves it to torch."""
    if (rows := as_rows(table, tensor, grad)) is None:
        return None
    depth, index, values = rows
    return Touch(tensor, depth, Rows(index, depth), (), (values,))


def as_rows(table: ParamTable, tensor: Tensor, grad: Tensor) -> tuple[int, Tensor, Tensor] | None:
    """The depth, index and values of a gradient that lists some cells. None for any other."""
    if grad.shape != tensor.shape:
        return None
    if type(grad) is RegionGradient:
        if (where := _where(tensor, grad.terms, True)) is None or (rows := where[1]) is None:
            return None
        return rows.depth, rows.flat, where[3][0]
    if not grad.is_sparse:
        return None
    indices, values = sparse_entries(grad)
    if not (depth := indices.shape[0]) or not values.numel():
        return None
    if depth > 1:
        check_index(table, tensor, grad)
        indices = sparse_piece(grad).region.cells(depth, grad.device).flat
    return depth, indices.contiguous(), _raw(values, tensor)


def check_gradient(table: ParamTable, tensor: Tensor, grad: Tensor) -> None:
    if grad.shape != tensor.shape:
        raise ConflictError(
            f"The gradient of {table.describe(tensor)} has shape {tuple(grad.shape)}, not "
            f"{tuple(tensor.shape)}: it is from before the shape changed. Call zero_grad(), and "
            "compute the loss again."
        )
    require_memory(grad, lambda _: f"the gradient of {table.describe(tensor)}")


def check_index(table: ParamTable, tensor: Tensor, grad: Tensor) -> None:
    if grad.is_sparse and has_stray_index(grad):
        raise stray_index(table, tensor)


def stray_index(table: ParamTable, tensor: Tensor) -> ConflictError:
    return ConflictError(
        f"The sparse gradient of {table.describe(tensor)} has an index outside its shape, "
        f"{tuple(tensor.shape)}. Build it with check_invariants=True to find where."
    )


def _limits(table: ParamTable, slot: int, grad: Tensor) -> list[list[Region]]:
    """What is touched lies in a region of each list."""
    covered, restrictions = coverage.of(grad), table.restrictions.get(slot)
    limits = [] if covered is None else [[covered]]
    return limits if restrictions is None else [*limits, restrictions]


def _as_mask(limits: list[list[Region]], tensor: Tensor) -> Tensor:
    """What lies in a region of each list."""
    masks = [as_mask(regions, tensor.shape, tensor.device) for regions in limits]
    depth = max(mask.ndim for mask in masks)
    return reduce(torch.logical_and, (deepened(mask, tensor.shape, depth) for mask in masks))


def _where(tensor: Tensor, pieces: list[Piece], with_values: bool) -> _Where | None:
    if len(pieces) == 1 and isinstance(cells := pieces[0].region, Cells):  # One look-up.
        flat, depth = cells.cells(cells.depth, tensor.device).flat.contiguous(), cells.depth
        values = [_raw(pieces[0].values, tensor)] if with_values else []
        return (depth, Rows(flat, depth), (), values) if flat.numel() else None
    if not (pieces := [piece for piece in pieces if not piece.region.is_empty]):
        return None
    depths = [piece.region.depth for piece in pieces]
    if len(pieces) > 1 and not min(depths):  # All is touched, so no clocks need differ.
        if not with_values:
            return _EVERYWHERE
        pieces, depths = merged(pieces), [0]
    depth, values = max(depths), [piece.values for piece in pieces] if with_values else []
    windows = [region.ranges[:depth] for region, _ in pieces if isinstance(region, Window)]
    if len(windows) == len(pieces):
        return depth, None, tuple(windows), [_raw(each, tensor) for each in values]
    flat = joined([region.cells(depth, tensor.device).flat for region, _ in pieces]).contiguous()
    values = [_raw(joined([each.reshape(-1) for each in values]), tensor)] if values else []
    return depth, Rows(flat, depth), (), values


def _raw(values: Tensor, tensor: Tensor) -> Tensor:
    """The values in one stretch of memory, on the tensor's device and in its dtype."""
    if is_one_stretch(values) and values.dtype is tensor.dtype and values.device == tensor.device:
        return values
    raw = torch.empty(values.shape, dtype=tensor.dtype, device=tensor.device)
    return raw.copy_(values.detach())
