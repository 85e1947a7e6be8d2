"""Clipping by the norm of exactly what the next step would use."""

import torch
from torch import Tensor

from optimgr._errors import InvalidValueError
from optimgr._regions.gradient import pieces_of
from optimgr._state.conforming import conform
from optimgr._state.state_store import StateStore
from optimgr._step import gradients, touching
from optimgr._table import options
from optimgr._table.table import ParamTable


@torch.no_grad()
def clip_grad_norm(
    table: ParamTable, store: StateStore, max_norm: float, norm_type: float | str
) -> Tensor:
    if not (options.is_number(max_norm) and max_norm >= 0):
        raise InvalidValueError(f"max_norm must be a number that is at least 0, not {max_norm!r}.")
    if not (options.is_number(norm_type) or norm_type == "inf"):
        raise InvalidValueError(f"norm_type must be a number or 'inf', not {norm_type!r}.")
    found = gradients.among(table, gradients.candidates(table, None))
    found = found.at(table.in_order(found.slots))  # The order decides how the sum rounds.
    conform(store, found.slots, found.tensors, values=False)
    used: list[Tensor] = []
    regional = touching.all_regional(table, store, found).tolist()
    for slot, grad, apart in zip(found.slots.tolist(), found.grads, regional, strict=True):
        if apart or grad.is_sparse:
            pieces = touching.touched(table, slot, grad) if apart else pieces_of(grad)
            used += [piece.values for piece in pieces]
        elif grad.numel():
            used.append(grad)
    total: Tensor = torch.nn.utils.get_total_norm(used, float(norm_type))
    torch.nn.utils.clip_grads_with_norm_(found.tensors, max_norm, total)
    return total
