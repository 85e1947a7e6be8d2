"""Finding the gradients that a step would use, and clearing them."""

from itertools import compress
from typing import Any

import attrs
import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from optimgr._columns import Ints, Mask
from optimgr._operations import freezing, surgery, targets
from optimgr._operations.core import Core
from optimgr._operations.targets import Target


@attrs.frozen(eq=False)
class Found:
    """Tensors that have a gradient. `whole` if no other tensor of the optimizer has one."""

    slots: Ints
    tensors: list[Tensor]
    grads: list[Any]
    whole: bool = False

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


def candidates(core: Core, only: list[Tensor] | None) -> Ints:
    """The slots among which to look for gradients."""
    if only is not None:
        slots = core.registry.slots_of(only)
        return slots[slots.nonzero()]  # A closure may have removed some.
    return surgery.roster(core)[0] if core.tracker is None else core.tracker.candidates()


def find(core: Core, only: list[Tensor] | None) -> Found:
    return among(core, candidates(core, only), whole=only is None and core.tracker is None)


def among(core: Core, slots: Ints, *, whole: bool) -> Found:
    tensors = core.registry.tensors_at(slots)
    grads = [tensor.grad for tensor in tensors]
    keep = [grad is not None for grad in grads]
    for i in core.registry.columns.frozen[slots].nonzero()[0].tolist():
        if keep[i] and tensors[i].requires_grad:  # Switched on by hand, which acts as in torch.
            freezing.thaw_slots(core, slots[i : i + 1])
        elif keep[i]:
            tensors[i].grad, keep[i] = None, False
    if all(keep):
        return Found(slots, tensors, grads, whole)
    return attrs.evolve(Found(slots, tensors, grads).where(np.array(keep)), whole=whole)


def end_restrictions(core: Core, only: list[Tensor] | None) -> None:
    if only is None:
        core.restrictions.clear()
    elif core.restrictions:
        for tensor in only:
            core.restrictions.pop(core.registry.slot_of(tensor), None)


def listed(core: Core, only: "Target | None") -> list[Tensor] | None:
    """The managed tensors that `only` names."""
    if only is None:
        return None
    return core.registry.tensors_at(targets.managed(core, targets.select(core, only)))


def clear(core: Core, set_to_none: bool, only: list[Tensor] | None) -> None:
    end_restrictions(core, only)
    stock = type(core.optimizer).zero_grad is Optimizer.zero_grad
    if only is not None:
        slots = core.registry.slots_of(only)
    elif core.tracker is not None:
        slots = core.tracker.reported(clear=set_to_none)
    elif stock and set_to_none and (roster := core.registry.roster(core.store.probe)):
        slots, _ = roster
    else:
        return core.optimizer.zero_grad() if set_to_none else core.optimizer.zero_grad(False)
    if set_to_none and (probe := core.store.probe) and probe.clear(core.registry.tensors, slots):
        return None
    for tensor in core.registry.tensors_at(slots):
        if (grad := tensor.grad) is not None and set_to_none:
            tensor.grad = None
        elif grad is not None:
            (grad.requires_grad_(False) if grad.grad_fn is None else grad.detach_()).zero_()
    return None
