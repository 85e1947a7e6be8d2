"""What one gradient touches: as it was given, for kernels, and as pieces, for torch."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from optimgr._errors import ConflictError
from optimgr._kernels.layout import require_memory
from optimgr._kernels.tables import Ranges, Rows
from optimgr._native.tensors import sparse_entries
from optimgr._regions import (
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

_WHOLE: Sequence[Ranges] = ((),)


class Given(NamedTuple):
    """The fields are those of a `Touch`."""

    depth: int
    index: Rows | None = None  # type: ignore[assignment]
    windows: Sequence[Ranges] = ()
    values: Sequence[Tensor] = ()
    dense: Tensor | None = None
    allowed: Tensor | None = None
    frozen: Tensor | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it touches all that is not frozen."""
        return self.windows == _WHOLE and self.allowed is None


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


def as_given(table: ParamTable, slot: int, grad: Tensor) -> Given | None:
    """None if it is plain that nothing is touched. Nothing is sorted, summed or searched."""
    check_gradient(table, tensor := table.tensors[slot], grad)
    limits, allowed, frozen = _limits(table, slot, grad), None, table.frozen_cells.get(slot)
    if not all(limits) or (frozen is not None and not frozen.ndim):
        return None
    # Where regions meet, the host would have to ask a device how many cells they share.
    if len(limits) > is_dense(grad) and not tensor.is_cpu:
        allowed, limits = _as_mask(limits, tensor), []
    elif limits and any(isinstance(region, Masked) for region in limits[-1]):
        allowed = _as_mask([limits.pop()], tensor)
    if isinstance(grad, RegionGradient):
        pieces = grad.terms
    elif grad.is_sparse:
        if limits or grad.sparse_dim() > 1:  # A kernel checks only what reaches it as given.
            check_index(table, tensor, grad)
        pieces = [sparse_piece(grad)] if grad.sparse_dim() else pieces_of(grad)
    else:
        regions: list[Region] = limits.pop() if limits else [Window.whole(tensor.shape)]
        pieces = [Piece(region, grad) for region in regions]
        if not limits:
            dense = grad if grad.layout is torch.strided else grad.detach().to_dense()
            return _of(table, tensor, pieces, dense, allowed, frozen)
        limits.append(regions)
    if limits:
        pieces = reduce(within, limits, pieces_of(grad))
    return _of(table, tensor, pieces, None, allowed, frozen)


def as_stock(table: ParamTable, tensor: Tensor, grad: Tensor) -> Given | None:
    """A sparse gradient of a tensor that has no regions. None leaves it to torch."""
    indices, values = sparse_entries(grad)
    if grad.shape != tensor.shape or not (depth := indices.shape[0]) or not values.numel():
        return None
    if depth > 1:
        check_index(table, tensor, grad)
        indices = sparse_piece(grad).region.cells(depth, grad.device).flat
    return Given(depth, Rows(indices.contiguous(), depth), (), (values,))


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


def _of(
    table: ParamTable,
    tensor: Tensor,
    pieces: list[Piece],
    dense: Tensor | None,
    allowed: Tensor | None,
    frozen: Tensor | None,
) -> Given | None:
    """The values of `pieces` count only without `dense`."""
    if not (pieces := [piece for piece in pieces if not piece.region.is_empty]):
        return None
    depths = [piece.region.depth for piece in pieces]
    if len(pieces) > 1 and not min(depths):  # All is touched, so no clocks need differ.
        whole = Piece(Window.whole(tensor.shape), tensor)
        pieces, depths = merged(pieces) if dense is None else [whole], [0]
    cut, values = max(depths), [piece.values for piece in pieces] if dense is None else []
    depth = max([cut, *(mask.ndim for mask in (allowed, frozen) if mask is not None)])
    check_supported(table, tensor, depth)
    if len(windows := [r.ranges[:cut] for r, _ in pieces if isinstance(r, Window)]) == len(pieces):
        return Given(depth, None, tuple(windows), values, dense, allowed, frozen)
    listed = [region.cells(cut, tensor.device) for region, _ in pieces]
    if len(values) > 1:
        values = [torch.cat([each.reshape(-1) for each in values])]
    index = Rows(joined([cells.flat for cells in listed]).contiguous(), cut)
    return Given(depth, index, (), values, dense, allowed, frozen)
