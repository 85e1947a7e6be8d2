"""`grow`, `prune`, and the state that survives a `replace`."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from optimgr._edit import Edit, InPlace, check_writable, layers, resize_in_place
from optimgr._errors import (
    ConflictError,
    InvalidTypeError,
    InvalidValueError,
    OutOfRangeError,
    warn,
)
from optimgr._kernels.layout import is_raw
from optimgr._regions import positions_along
from optimgr._results import PruneResult
from optimgr._state import Splice, StateStore, Swap, conform, owner_of
from optimgr._table import ParamTable, Tables, check_initialised, keyed, model as tree, rewriting
from optimgr._verbs import regions, targets
from optimgr._verbs.targets import Selection, Target

_Changes = dict[Tensor, Splice | Swap]


class Growing(NamedTuple):
    dim: int
    state_from: Any
    reserve: bool


class Pruning(NamedTuple):
    keep: Any
    dim: int
    keep_order: bool
    companions: Any


def grow(edit: Edit, p: Any, values: Any, how: Growing) -> None:
    table, tables, selection, fills = edit.table, edit.tables, Selection(), {}
    if values is None and isinstance(p, Mapping):
        for key, each in p.items():
            if (tensor := _one(tables, key)) in fills:
                raise InvalidValueError(f"grow was given {table.describe(tensor)} twice.")
            fills[tensor] = each
    else:
        targets.managed(tables, selection := targets.select(tables, p))
        if len(selection.found) != 1:
            raise InvalidValueError(
                f"grow takes one parameter, not {len(selection.found)}. For several, pass a dict "
                "from each to its values."
            )
        fills[selection.tensors[0]] = values
    changes: _Changes = {tensor: _growth(table, tensor, fills[tensor], how) for tensor in fills}
    fills = {tensor: each.to_dense() for tensor, each in fills.items()}
    _resize(edit, selection, changes, fills, in_place=how.reserve)


def _growth(table: ParamTable, tensor: Tensor, values: Any, how: Growing) -> Splice:
    dim, name = checked_dim(table, tensor, how.dim), lambda: table.describe(tensor)
    if not isinstance(values, Tensor) or (values.is_complex() and not tensor.is_complex()):
        raise InvalidTypeError(f"The values to add to {name()} must be a tensor of {tensor.dtype}.")
    if not differ_only_along(values.shape, tensor.shape, dim):
        raise InvalidValueError(
            f"Cannot add values of shape {tuple(values.shape)} to {name()}, of shape "
            f"{tuple(tensor.shape)}: they must agree in every dimension but {dim}."
        )
    parents = None if how.state_from is None else positions(table, tensor, dim, how.state_from)
    if parents is not None and len(parents) != values.shape[dim]:
        raise InvalidValueError(
            f"state_from picks {len(parents)} slices of {name()} for {values.shape[dim]} new ones."
        )
    return Splice(dim, tensor.shape[dim], added=values.shape[dim], parents=parents)


def prune(edit: Edit, target: Target, how: Pruning) -> PruneResult | None:
    table, tables = edit.table, edit.tables
    selection, changes, by_size = targets.select(tables, target), _Changes(), dict[int, Any]()
    lone = isinstance(how.companions, Tensor | str) or not isinstance(how.companions, Iterable)
    companions = [_one(tables, each) for each in ([how.companions] if lone else how.companions)]
    parts = map(ParamTable.tensors_at, tables, targets.managed(tables, selection))
    for tensor in chain(_without_magnitudes(table, list(chain(*parts)), how.dim), companions):
        along = checked_dim(table, tensor, how.dim)
        if (size := tensor.shape[along]) not in by_size:
            if by_size and (not how.keep_order or any(tensor is each for each in companions)):
                raise InvalidValueError(
                    f"Cannot prune {table.describe(tensor)}, which has {size} slices, together "
                    f"with tensors that have {next(iter(by_size))}. Prune it in a call of its own."
                )
            by_size[size] = _cut(table, tensor, along, how)
        changes[tensor] = attrs.evolve(by_size[size], dim=along)
    owners = _resize(edit, selection, changes, {}, in_place=not how.keep_order)
    followed = {*changes, *(buffer for layer in owners for buffer in layer.buffers())}
    if skipped := [p for p in targets.unmanaged(tables, selection.tensors) if p not in followed]:
        left = f"prune() left {', '.join(map(table.describe, skipped[:5]))} as it was"
        edit.then(
            warn,
            f"{left}, since it is not managed. List it among the companions, or add() it first.",
        )
    if how.keep_order:
        return None
    cut = next(iter(by_size.values()), None) or Swap.removing(
        torch.zeros(0, dtype=torch.int64), 0, 0
    )
    return PruneResult(cut.sources, cut.destinations)


def _without_magnitudes(table: ParamTable, tensors: list[Tensor], dim: int) -> list[Tensor]:
    """Leave out that of a weight norm, where it has one value for all the slices that are cut."""
    lone = {
        p for p in tensors if isinstance(dim, int) and -p.ndim <= dim < p.ndim and p.size(dim) == 1
    }
    magnitudes = set()
    for _, layer in tree.modules(table.model if lone else None):
        parts = rewriting.standing_for(layer, "weight")
        if parts and parts[0] in lone and not lone.issuperset(parts[1:]):
            magnitudes.add(parts[0])
    return [tensor for tensor in tensors if tensor not in magnitudes]


def _cut(table: ParamTable, tensor: Tensor, dim: int, how: Pruning) -> Splice | Swap:
    keep, size = how.keep, tensor.shape[dim]
    is_mask = isinstance(keep, Tensor) and keep.dtype is torch.bool and keep.shape == (size,)
    if how.keep_order or not is_mask:
        kept = positions(table, tensor, dim, keep)
        keep = torch.zeros(size, dtype=torch.bool, device=kept.device).index_fill_(0, kept, True)
        # A count, or a mask of zeros and ones, may have been passed for indices.
        if isinstance(how.keep, int | None) or keep.count_nonzero() < len(kept):
            raise InvalidValueError(
                f"To prune {table.describe(tensor)}, keep must be a boolean mask or distinct "
                "indices. To copy slices, call grow() with state_from."
            )
        if how.keep_order:
            return Splice(dim, size, kept=kept)
    return Swap.removing((~keep).nonzero().flatten().to(tensor.device), dim, size)


def _one(tables: Tables, key: Any) -> Tensor:
    """A tensor, or the parameter or buffer that a string names."""
    if isinstance(key, Tensor):
        return key
    if not isinstance(key, str):
        raise InvalidTypeError(f"Expected a tensor or its name, not {type(key).__name__}.")
    if (buffer := dict(tree.buffers(tables[0].model)).get(key)) is not None:
        return buffer
    if len(found := targets.select(tables, key).tensors) != 1:
        raise InvalidValueError(f"{key!r} names {len(found)} tensors. Name each by itself.")
    return found[0]


def checked_dim(table: ParamTable, tensor: Tensor, dim: int) -> int:
    check_initialised(table, tensor)
    if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
        raise OutOfRangeError(
            f"There is no dimension {dim!r} in {table.describe(tensor)}, which has {tensor.ndim}. "
            "Name only the tensors that have it."
        )
    return dim % tensor.ndim


def differ_only_along(first: torch.Size, second: torch.Size, dim: int) -> bool:
    rest = [(*shape[:dim], len(shape), *shape[dim + 1 :]) for shape in (first, second)]
    return rest[0] == rest[1]


def positions(
    table: ParamTable, tensor: Tensor, dim: int, index: Any, shape: torch.Size | None = None
) -> Tensor:
    with regions.blaming(table, tensor):
        return positions_along(index, (shape or tensor.shape)[dim], tensor.device)


def check_resizable(store: StateStore, tensor: Tensor, change: Splice | Swap) -> None:
    """Refuse unless its state can follow."""
    table = store.table
    if keyed.of([tensor]):
        raise ConflictError(
            f"Cannot resize {table.describe(tensor)}: its rows belong to the ids of a "
            "KeyedEmbedding. Call that one's put() or remove()."
        )
    if not (table.rule.has_only_momentum and is_raw(tensor)):
        regions.check_supported(table, tensor, change.dim + 1 if change.adds_fresh else 0)


def _check(store: StateStore, tensor: Tensor, change: Splice | Swap) -> None:
    table, cause = store.table, None
    if (slot := table.slot_of(tensor)) or keyed.of([tensor]):
        check_resizable(store, tensor, change)
        conform(store, np.array([slot]), [tensor], values=False)
    elif owner_of(tensor):
        cause = "another manager has it. Resize it through that one"
    elif not (is_raw(tensor) and tensor.is_leaf):
        cause = "a companion must be a plain dense tensor, outside any graph. Pass a detached one"
    if cause:
        raise ConflictError(f"Cannot resize {table.describe(tensor)}: {cause}.")


@torch.inference_mode(False)
@torch.no_grad()
def _resize(
    edit: Edit,
    named: Selection,
    changes: _Changes,
    fills: dict[Tensor, Tensor],
    *,
    in_place: bool,
) -> list[nn.Module]:
    """Returns the layers that follow."""
    table, rows = edit.table, InPlace(edit.then)
    edits = {p: next((e for e in edit.each if e.table.slot_of(p)), edit) for p in changes}
    for tensor, change in changes.items():
        check_writable(tensor, table.describe, resizing=True)
        _check(edits[tensor].store, tensor, change)
    roots = (table.model, *(module for module, _ in named.modules))
    around = dict.fromkeys(layer for root in roots for _, layer in tree.modules(root))
    for layer in around:
        _follow_rewriting(edit, layer, changes, fills)
    for layer, change in (owners := _owners(around, changes)).items():
        for buffer, values in layers.spliced_statistics(layer, change):
            if buffer not in changes:
                check_writable(buffer, table.describe, resizing=True)
                edit.then(resize_in_place, buffer, values)
    for tensor, change in changes.items():
        store, fill = edits[tensor].store, fills.get(tensor, 0)
        if not (slot := store.table.slot_of(tensor)):
            rows.resize(tensor, change, fill, copy=not in_place)
            store.roomy[tensor] = None
        elif not (in_place and rows.resize_managed(store, slot, change, fill)):
            edits[tensor].splice(slot, change.as_splice(), fill)
    for layer, change in owners.items():
        edit.then(layers.refit, layer)
        edit.then(layers.move_padding, layer, change)
    return list(owners)


def _owners(around: Iterable[nn.Module], changes: _Changes) -> dict[nn.Module, Splice | Swap]:
    """The layers whose weight is being resized. A layer goes by its weight, never by its bias."""
    weights = ((layer, p) for layer in around for p in rewriting.standing_for(layer, "weight"))
    return {layer: changes[weight] for layer, weight in weights if weight in changes}


def _follow_rewriting(
    edit: Edit, layer: nn.Module, changes: _Changes, fills: dict[Tensor, Tensor]
) -> None:
    for name, tensor in layers.rewritten_in(layer, changes):
        splice = changes[tensor].as_splice()
        if (computed := vars(layer).get(name)) is not None and computed.shape == tensor.shape:
            edit.then(setattr, layer, name, splice.apply(computed, fills.get(tensor, 0)))
        for aid, values in layers.spliced_aids(layer, name, tensor, splice):
            if aid not in changes and values is not None:
                check_writable(aid, edit.table.describe, resizing=True)
                edit.then(resize_in_place, aid, values)
            elif aid not in changes:
                edit.then(
                    warn,
                    f"{edit.table.describe(aid)} belongs to the parametrization of a resized "
                    "weight, and was left as it was. To resize it too, name it in the same call.",
                )
