"""Finding the gradients that a step would use, and clearing them."""

from itertools import compress
from typing import Any

import attrs
import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from optimgr._columns import Ints, Mask
from optimgr._table.reconciling import roster
from optimgr._table.table import ParamTable
from optimgr._verbs import targets
from optimgr._verbs.targets import Target

Only = list[Tensor] | None


@attrs.define(eq=False)
class Found:
    """Tensors that have a gradient."""

    slots: Ints
    tensors: list[Tensor]
    grads: list[Any]

    def __len__(self) -> int:
        return len(self.slots)

    def where(self, keep: Mask) -> "Found":
        if (count := np.count_nonzero(keep)) == len(keep):
            return self
        if count * 8 < len(keep):
            return self.at(keep.nonzero()[0])
        flags = keep.tolist()
        tensors, grads = list(compress(self.tensors, flags)), list(compress(self.grads, flags))
        return Found(self.slots[keep], tensors, grads)

    def at(self, positions: Ints) -> "Found":
        picked = positions.tolist()
        tensors, grads = [self.tensors[i] for i in picked], [self.grads[i] for i in picked]
        return Found(self.slots[positions], tensors, grads)


def listed(table: ParamTable, only: "Target | None") -> Only:
    """The managed tensors that `only` names."""
    if only is None:
        return None
    return table.tensors_at(targets.managed(table, targets.select(table, only)))


def candidates(table: ParamTable, only: Only, *, tracked: bool = True) -> Ints:
    """The slots among which to look for gradients."""
    if only is not None:
        slots = table.slots_of(only)
        return slots[slots.nonzero()]  # A closure may have removed some.
    return table.tracker.candidates() if tracked and table.tracker else roster(table)[0]


def among(table: ParamTable, slots: Ints, *, clearing: bool = True) -> Found:
    """With `clearing`, a gradient that has been given to a frozen tensor is thrown away."""
    tensors = table.tensors_at(slots)
    grads = [tensor.grad for tensor in tensors]
    keep = [grad is not None for grad in grads]
    for i in table.columns.frozen[slots].nonzero()[0].tolist() if clearing else ():
        if keep[i] and not tensors[i].requires_grad:
            tensors[i].grad, keep[i] = None, False
    found = Found(slots, tensors, grads)
    return found if all(keep) else found.where(np.array(keep))


def clear(table: ParamTable, set_to_none: bool, only: Only) -> None:
    table.end_restrictions(only)
    optimizer = table.optimizer
    if only is not None:
        slots = table.slots_of(only)
    elif table.tracker is not None:
        slots = table.tracker.reported(clear=set_to_none)
    elif (
        type(optimizer).zero_grad is Optimizer.zero_grad
        and set_to_none
        and (all_ := table.roster())
    ):
        slots = all_[0]
    else:
        return optimizer.zero_grad() if set_to_none else optimizer.zero_grad(False)
    if set_to_none and table.probe and table.probe.clear(table.tensors, slots):
        return None
    for tensor in table.tensors_at(slots):
        if (grad := tensor.grad) is not None and set_to_none:
            tensor.grad = None
        elif grad is not None:
            (grad.requires_grad_(False) if grad.grad_fn is None else grad.detach_()).zero_()
    return None
