"""The gradients that a step would use, and which need a region step; clipping and clearing."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr._columns import Ints, Mask
from optimgr._errors import ConflictError, InvalidValueError
from optimgr._regions import RegionGradient, coverage, is_dense, pieces_of
from optimgr._state import StateStore, Stores, conform
from optimgr._step.touching import as_pieces, check_gradient, check_index, used_values
from optimgr._table import ParamTable, Tables, options, roster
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
        return self if np.count_nonzero(keep) == len(keep) else self.at(keep.nonzero()[0])

    def at(self, positions: Ints) -> "Found":
        picked = positions.tolist()
        tensors, grads = [self.tensors[i] for i in picked], [self.grads[i] for i in picked]
        return Found(self.slots[positions], tensors, grads)


def listed(tables: Tables, only: "Target | None") -> list[Only]:
    """For each table, its tensors that `only` names."""
    if only is None:
        return [None] * len(tables)
    return list(map(ParamTable.tensors_at, tables, targets.slots_named(tables, only)))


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
    for i in table.frozen_among(slots) if clearing else ():
        if keep[i] and not tensors[i].requires_grad:
            tensors[i].grad, keep[i] = None, False
    found = Found(slots, tensors, grads)
    return found if all(keep) else found.where(np.array(keep))


def clear(table: ParamTable, set_to_none: bool, only: Only) -> None:
    table.end_restrictions(only)
    is_torchs = type(optimizer := table.optimizer).zero_grad is Optimizer.zero_grad
    if only is not None:
        slots = table.slots_of(only)
    elif table.tracker is not None:
        slots = table.tracker.reported(clear=set_to_none)
    elif is_torchs and set_to_none and (everyone := table.roster()):
        slots = everyone[0]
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


def sort_out(table: ParamTable, store: StateStore, found: Found) -> tuple[list[int], list[int]]:
    """The positions of those that need a region step, and of those with a stock sparse step."""
    regional: list[int] = []
    sparse: list[int] = []
    by_group: dict[int, list[int]] = {}  # Where its sparse gradients go.
    columns = table.columns
    for i, (slot, grad) in enumerate(zip(found.slots.tolist(), found.grads, strict=True)):
        is_flagged = columns.regional.item(slot)
        if type(grad) is RegionGradient or (is_flagged and _has_regions(table, store, slot, grad)):
            regional.append(i)
        elif grad.is_sparse:
            if (key := columns.group.item(slot)) not in by_group:
                is_torchs = table.rule.steps_sparse(table.options_of(slot))
                by_group[key] = sparse if is_torchs else regional
            by_group[key].append(i)
    return regional, sparse


def _has_regions(table: ParamTable, store: StateStore, slot: int, grad: Tensor) -> bool:
    return slot in table.frozen_cells or _is_partial(table, slot, grad) or store.has_clocks(slot)


def check(table: ParamTable, found: Found) -> None:
    """Refuse gradients that the optimizer's own code would crash on."""
    for i in table.doubtful(found.slots, found.grads):
        check_gradient(table, found.tensors[i], grad := found.grads[i])
        check_index(table, found.tensors[i], grad)


def refuse_extras(
    table: ParamTable, store: StateStore, consequence: str, *, is_paced: bool = False
) -> None:
    """Refuse what a plain optimizer has no place for. `is_paced` if the caller sees to warm-ups."""
    uneven = [slot for slot, clocks in store.all_clocks().items() if clocks.differ]
    found = {"differing step counts": uneven, "a frozen region": list(table.frozen_cells)}
    if table.warmups and not is_paced:
        found["a warm-up under way"] = table.warmups.slots().tolist()
    for what, slots in found.items():
        for slot in slots:
            name = table.describe(table.tensors[slot])
            raise ConflictError(f"{name} has {what}, and {consequence}")


def refuse_for_own_step(
    table: ParamTable, store: StateStore, found: Found, *, is_paced: bool
) -> None:
    remedy = "the wrapped optimizer's own step() would get that wrong. Call the manager's step()."
    refuse_extras(table, store, remedy, is_paced=is_paced)
    flagged = table.columns.regional[found.slots].tolist()
    for i, (grad, regional) in enumerate(zip(found.grads, flagged, strict=True)):
        if _is_partial(table, found.slots[i], grad) if regional else type(grad) is RegionGradient:
            name = table.describe(found.tensors[i])
            raise ConflictError(f"The gradient of {name} covers only a region, and {remedy}")


def _is_partial(table: ParamTable, slot: int, grad: Tensor) -> bool:
    """Whether the gradient itself stands for only some elements."""
    return not is_dense(grad) or slot in table.restrictions or coverage.of(grad) is not None


@torch.no_grad()
def clip_grad_norm(stores: Stores, max_norm: Any, norm_type: Any) -> Tensor:
    if not (options.is_number(max_norm) and max_norm >= 0):
        raise InvalidValueError(f"max_norm must be a number that is at least 0, not {max_norm!r}.")
    if not (options.is_number(norm_type) or norm_type == "inf"):
        raise InvalidValueError(f"norm_type must be a number or 'inf', not {norm_type!r}.")
    tensors, used = list[Tensor](), list[Tensor]()
    for store in stores:
        found = _in_order(store.table, store)
        tensors += found.tensors
        used += _used(store.table, store, found, float(norm_type))
    total: Tensor = torch.nn.utils.get_total_norm(used, float(norm_type))
    torch.nn.utils.clip_grads_with_norm_(tensors, max_norm, total)
    return total


def _in_order(table: ParamTable, store: StateStore) -> Found:
    found = among(table, candidates(table, None))
    found = found.at(table.in_order(found.slots))  # The order decides how the sum rounds.
    conform(store, found.slots, found.tensors, values=False)
    check(table, found)
    return found


def _used(table: ParamTable, store: StateStore, found: Found, norm_type: float) -> list[Tensor]:
    used: list[Tensor] = []
    regional = set(sort_out(table, store, found)[0])
    for i, (slot, grad) in enumerate(zip(found.slots.tolist(), found.grads, strict=True)):
        if (i in regional or grad.is_sparse) and not grad.is_cpu and norm_type >= 0:
            used += used_values(table, slot, grad)
        elif i in regional or grad.is_sparse:
            pieces = as_pieces(table, slot, grad) if i in regional else pieces_of(grad)
            used += [piece.values for piece in pieces]
        elif grad.numel():
            used.append(grad)
    return used
