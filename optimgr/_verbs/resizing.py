"""`grow`, `prune`, and the state that survives a `replace`."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from optimgr._edit import Edit, check_writable, resize_in_place, storage
from optimgr._errors import InvalidTypeError, InvalidValueError, OutOfRangeError, warn
from optimgr._native.modules import own_parameters
from optimgr._regions import positions_along
from optimgr._state import ParamState, Splice, StateStore, conform
from optimgr._table import ParamTable, model as tree
from optimgr._verbs import regions, targets
from optimgr._verbs.targets import Selection, Target

_Splices = dict[int, Splice]  # By slot.


def grow(
    edit: Edit, table: ParamTable, store: StateStore, p: Any, values: Any, dim: int, state_from: Any
) -> None:
    selection = targets.select(table, p)
    slots = targets.managed(table, selection).tolist()
    if len(selection.found) != 1:
        raise InvalidValueError(f"grow takes one parameter, not {len(selection.found)}.")
    (tensor,) = selection.tensors
    dim, name = checked_dim(table, tensor, dim), lambda: table.describe(tensor)
    if not isinstance(values, Tensor) or (values.is_complex() and not tensor.is_complex()):
        raise InvalidTypeError(f"The values to add to {name()} must be a tensor of {tensor.dtype}.")
    if not differ_only_along(values.shape, tensor.shape, dim):
        raise InvalidValueError(
            f"Cannot add values of shape {tuple(values.shape)} to {name()}, of shape "
            f"{tuple(tensor.shape)}: they must agree in every dimension but {dim}."
        )
    parents = None if state_from is None else positions(table, tensor, dim, state_from)
    if parents is not None and len(parents) != values.shape[dim]:
        raise InvalidValueError(
            f"state_from picks {len(parents)} slices of {name()} for {values.shape[dim]} new ones."
        )
    splice = Splice(dim, tensor.shape[dim], added=values.shape[dim], parents=parents)
    _resize(edit, table, store, selection, {slots[0]: splice}, values.to_dense())


def prune(
    edit: Edit, table: ParamTable, store: StateStore, target: Target, keep: Any, dim: int
) -> None:
    selection = targets.select(table, target)
    slots, splices, picked = targets.managed(table, selection), {}, {}
    for slot in slots.tolist():
        tensor = table.tensors[slot]
        along = checked_dim(table, tensor, dim)
        if (size := tensor.shape[along]) not in picked:
            picked[size] = kept = positions(table, tensor, along, keep)
            # A count, or a mask of zeros and ones, may have been passed for indices.
            if isinstance(keep, int | None) or (len(kept) and kept.bincount().max() > 1):
                raise InvalidValueError(
                    f"To prune {table.describe(tensor)}, keep must be a boolean mask or distinct "
                    "indices. To copy slices, call grow() with state_from."
                )
        splices[slot] = Splice(along, size, kept=picked[size])
    owners = _resize(edit, table, store, selection, splices, 0)
    statistics = {buffer for layer in owners for buffer in layer.buffers(False)}
    if skipped := [p for p in selection.tensors if not (table.slot_of(p) or p in statistics)]:
        left = f"prune() left {', '.join(map(table.describe, skipped[:5]))} as it was"
        edit.then(warn, f"{left}, since it is not managed. Cut it yourself, or add() it first.")


def checked_dim(table: ParamTable, tensor: Tensor, dim: int) -> int:
    if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
        raise OutOfRangeError(
            f"There is no dimension {dim!r} in {table.describe(tensor)}, which has {tensor.ndim}. "
            "Name only the tensors that have it."
        )
    return dim % tensor.ndim


def differ_only_along(first: torch.Size, second: torch.Size, dim: int) -> bool:
    rest = [(*shape[:dim], len(shape), *shape[dim + 1 :]) for shape in (first, second)]
    return rest[0] == rest[1]


def positions(table: ParamTable, tensor: Tensor, dim: int, index: Any) -> Tensor:
    with regions.blaming(table, tensor):
        return positions_along(index, tensor.shape[dim], tensor.device)


def to_splice(table: ParamTable, store: StateStore, slot: int, splice: Splice) -> ParamState:
    """The slot's state, if its optimizer allows for the splice."""
    tensor, fresh = table.tensors[slot], splice.added > 0 and splice.parents is None
    regions.check_supported(table, tensor, splice.dim + 1 if fresh else 0)
    conform(store, np.array([slot]), [tensor], values=False)
    return store.take(slot)


@torch.inference_mode(False)
@torch.no_grad()
def _resize(
    edit: Edit, table: ParamTable, store: StateStore, named: Selection, splices: _Splices, fill: Any
) -> list[nn.Module]:
    """Returns the layers that follow."""
    for slot, splice in splices.items():
        check_writable(tensor := table.tensors[slot], table.describe, resizing=True)
        before, values = to_splice(table, store, slot, splice), splice.apply(tensor, fill)
        state = before.spliced(splice, tensor, table.options_of(slot), table.rule)
        pending = before.pending and before.pending.spliced(splice, tensor, values)
        edit.put(slot, attrs.evolve(state, pending=pending), values)
    for layer, splice in (owners := _owners(table, named, splices)).items():
        for buffer, values in storage.spliced_statistics(layer, splice):
            check_writable(buffer, table.describe, resizing=True)
            edit.then(resize_in_place, buffer, values)
        edit.then(storage.refit, layer)
        edit.then(storage.move_padding, layer, splice)
    return list(owners)


def _owners(table: ParamTable, selection: Selection, splices: _Splices) -> dict[nn.Module, Splice]:
    """The layers whose weight is being resized. A layer goes by its weight, never by its bias."""
    roots = (table.model, *(module for module, _ in selection.modules))
    layers = (layer for root in roots for _, layer in tree.modules(root))
    slots = {layer: table.slot_of(own_parameters(layer).get("weight")) for layer in layers}
    return {layer: splices[slot] for layer, slot in slots.items() if slot in splices}
