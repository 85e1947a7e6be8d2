"""Clipping by the norm of exactly what the next step would use."""

import torch
from torch import Tensor

from optimgr._errors import InvalidValueError
from optimgr._operations import options
from optimgr._operations.core import Core
from optimgr._operations.stepping import gradients, layouts, touching
from optimgr._regions.gradient import pieces_of


@torch.no_grad()
def clip_grad_norm(core: Core, max_norm: float, norm_type: float | str) -> Tensor:
    if not (options.is_number(max_norm) and max_norm >= 0):
        raise InvalidValueError(f"max_norm must be a number that is at least 0, not {max_norm!r}.")
    if not (options.is_number(norm_type) or norm_type == "inf"):
        raise InvalidValueError(f"norm_type must be a number or 'inf', not {norm_type!r}.")
    found = gradients.find(core, None)
    found = found.at(core.registry.in_order(found.slots))  # The order decides how the sum rounds.
    layouts.check(core, found.slots, found.tensors)
    used: list[Tensor] = []
    regional = touching.all_regional(core, found).tolist()
    for slot, grad, apart in zip(found.slots.tolist(), found.grads, regional, strict=True):
        if apart or grad.is_sparse:
            pieces = touching.touched(core, slot, grad) if apart else pieces_of(grad)
            used += [piece.values for piece in pieces]
        elif grad.numel():
            used.append(grad)
    total: Tensor = torch.nn.utils.get_total_norm(used, float(norm_type))
    torch.nn.utils.clip_grads_with_norm_(found.tensors, max_norm, total)
    return total
