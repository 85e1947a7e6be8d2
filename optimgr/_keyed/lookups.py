"""A look-up in the autograd graph. Its gradient goes by id, wherever the rows are by then."""

from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError, warn
from optimgr._kernels import reference
from optimgr._keyed.weights import on_device
from optimgr._native.tensors import (
    is_backward_partial,
    lazy_copy,
    never_compiled,
    run_own_gradient_hooks,
)
from optimgr._regions import Cells, Piece, RegionGradient
from optimgr._regions.gradient import UNSHARED

if TYPE_CHECKING:
    from optimgr._keyed.embedding import KeyedEmbedding


class Found(NamedTuple):
    ids: Ints
    rows: Ints  # -1 for an id that has none.
    era: int
    absent: Tensor | None = None  # The values of those, in order.
    is_unshared: bool = False  # Whether the ranks have yet to admit them.


def read(table: "KeyedEmbedding", found: Found) -> Tensor:
    """One row for each id."""
    return cast(Tensor, _Read.apply(table.weight, table, found))


def rows_now(table: "KeyedEmbedding", ids: Ints, era: int) -> Ints:
    if len(gone := ids[(rows := table.directory.find_again(ids, era)) < 0]):
        raise ConflictError(
            f"The id {gone[0]} has left its KeyedEmbedding since it was looked up, so its gradient "
            "has nowhere to go. Call backward() before the next step, remove() or put()."
        )
    return rows


def piece_of(weight: Tensor, rows: Ints, values: Tensor) -> Piece:
    return Piece(Cells(weight.shape, 1, on_device(rows, weight.device)), values)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, table: "KeyedEmbedding", found: Found) -> Tensor:
        ctx.table, ctx.found, ctx.shape = table, found._replace(absent=None), weight.shape
        ctx.has_absent = found.absent is not None
        table.awaiting.add(ctx)
        if found.absent is None:
            return reference.gathered(weight, on_device(found.rows, weight.device))
        if not len(weight):
            return found.absent.clone()
        values = reference.gathered(weight, on_device(np.maximum(found.rows, 0), weight.device))
        places = on_device(np.flatnonzero(found.rows < 0), weight.device)
        return values.index_copy_(0, places, found.absent)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        """Autograd expects the shape that the weight had. `resize_in_place` sees to the rest."""
        table, (ids, rows, era, _, is_unshared), weight = ctx.table, ctx.found, ctx.table.weight
        table.awaiting.discard(ctx)
        if not weight.requires_grad:
            return None, None, None
        if is_backward_partial():
            _warn_of_unreachable(ctx)
        if gradient.requires_grad or gradient.layout is not torch.strided:
            gradient = gradient.detach().to_dense()
        values, known = lazy_copy(gradient), rows >= 0
        if ctx.has_absent and not is_unshared:
            values = values.index_select(0, on_device(np.flatnonzero(known), values.device))
            ids, rows, known = ids[known], rows[known], known[known]
        if era != table.directory.era:
            rows = rows_now(table, ids[known], era)
        if is_unshared:
            weight.grad = RegionGradient.of(weight, []) if weight.grad is None else weight.grad
            vars(weight.grad).setdefault(UNSHARED, []).append((ids, values))
            run_own_gradient_hooks(weight)
            return None, None, None
        like = weight if weight.shape == ctx.shape else weight.new_empty(()).expand(ctx.shape)
        return RegionGradient.of(like, [piece_of(like, rows, values)], is_merged=False), None, None


def _warn_of_unreachable(ctx: Any) -> None:
    """A resize gives the weight another node, and autograd looks only for the present one."""
    if any(
        each.next_functions[:1] != ctx.next_functions[:1]
        for each in list(ctx.table.awaiting)
        if each.next_functions
    ):
        warn(
            "A KeyedEmbedding was resized after a look-up whose backward is still due. "
            "torch.autograd.grad and backward(inputs=...) leave that look-up out. Call plain "
            "backward(), or look all ids up at once."
        )
