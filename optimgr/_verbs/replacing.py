"""Putting new tensors in the places of managed ones."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from optimgr._edit import Edit
from optimgr._errors import InvalidValueError
from optimgr._kernels.layout import Layout
from optimgr._native.modules import NormLayer, own_parameters
from optimgr._regions import Index
from optimgr._state import ParamState, Splice
from optimgr._table import ParamTable, Tables, model as tree
from optimgr._table.holds import Layers
from optimgr._table.names import SEARCH_LIMIT
from optimgr._verbs import membership, other_managers, requests, resizing, targets
from optimgr._verbs.placement import Placement
from optimgr._verbs.targets import Selection, Target


class Replacing(NamedTuple):
    keep_state: bool
    survivors: Index
    dim: int
    warmup: Any


def replace(edit: Edit, old: Target, new: Target, how: Replacing) -> None:
    tables, model = edit.tables, edit.table.model
    leaving, coming = targets.select(tables, old), targets.select(tables, new, naming=True)
    parts, warmup = targets.managed(tables, leaving), requests.warmup_in(tables, how.warmup)
    owners = {p: each for each in edit.each for p in filter(each.table.slot_of, leaving.tensors)}
    staying, pairs = {*coming.found, *_tied_elsewhere(model, leaving)}, _pairs(leaving, coming)
    arrivals = {key: p for key, p in coming.found.items() if key not in leaving.found}
    for table in tables:
        for tensor in filter(table.slot_of, arrivals.values()):
            raise InvalidValueError(
                f"{table.describe(tensor)} is already managed, so it cannot replace another "
                "parameter. Call remove() on the old one instead."
            )
    left = _for_other_managers(tables, pairs, leaving, arrivals)
    other_managers.warn_once(edit, "replace", [arrivals.pop(key) for key in left])
    for each in set(owners.values()):
        each.table.rule.refuse_if_coupled("replace any")
    if edit.table.holds:
        edit.hold(targets.covered_modules(model, leaving), held=False)
    for before, after in pairs:
        is_passed_on = id(before) not in staying and id(after) in arrivals
        if (owner := owners.get(before)) is None or not (is_passed_on or before is after):
            continue
        membership.check_initialised(owner.table, after)
        slot, survivors = owner.table.slot_of(before), how.survivors
        is_alike = owner.table.layout_of(slot).shape == after.shape
        if before is after and is_alike and (survivors is None or len(pairs) > 1):
            continue
        membership.check_trainable(owner.table, [arrivals.pop(id(after), after)])
        staying.add(id(before))
        name = coming.given.get(id(after))
        # Beside a weight that is cut along its columns, a bias stays as it is.
        if survivors is None or (before.ndim <= how.dim and is_alike and len(owners) > 1):
            succeed(owner, slot, after, name, keep_state=how.keep_state or survivors is not None)
        else:
            owner.replace(slot, after, _of_survivors(owner, slot, after, survivors, how.dim), name)
        owner.warm_up([after], warmup)
    # What is put around a module that stays, such as an adapter, is there to be trained.
    whole = bool(owners) and leaving.found.keys().isdisjoint(coming.found)
    all_frozen = whole and all(map(np.all, map(ParamTable.frozen_now, tables, parts)))
    for to, rest in _by_optimizer(edit, owners, list(arrivals.values())).items():
        to.table.rule.refuse_if_coupled("replace any")
        membership.check_trainable(to.table, rest)
        placement, first = Placement(to), next((p for p in owners if owners[p] is to), None)
        slot = to.table.slot_of(first)
        record = to.table.record_of(slot) if slot else placement.for_new(None, {})
        placement.take_in(record, rest, coming.given, all_frozen or None)
        to.warm_up(rest, warmup)
    for each, slots in zip(edit.each, parts, strict=True):
        gone = [id(tensor) not in staying for tensor in each.table.tensors_at(slots)]
        each.remove(slots[np.array(gone, np.bool_)])
    if edit.table.holds:
        edit.hold(_held_counterparts(edit.table, leaving, coming, all_frozen))


def succeed(edit: Edit, slot: int, heir: Tensor, name: str | None, *, keep_state: bool) -> None:
    """Give `heir` the slot. Frozen regions pass on wherever the shape stays."""
    old = (table := edit.table).layout_of(slot)
    if heir.shape != old.shape and keep_state:
        raise InvalidValueError(
            f"Cannot keep the state of {table.describe(table.tensors[slot])}: its shape is "
            f"{tuple(old.shape)} and the new one's is {tuple(heir.shape)}. Pass survivors=, or "
            "leave keep_state out to start fresh."
        )
    cells = table.frozen_cells.get(slot) if heir.shape == old.shape else None
    state = edit.store.take(slot).copy() if keep_state else ParamState(frozen_cells=cells)
    edit.replace(slot, heir, state.moved(old, Layout.of(heir), table.rule), name)
    edit.warm_up([heir], None if keep_state else (0, 0))


def _of_survivors(edit: Edit, slot: int, heir: Tensor, survivors: Index, dim: int) -> ParamState:
    """It goes by the shape that the state is for, since the tensor may have been resized."""
    table, layout, tensor = edit.table, edit.table.layout_of(slot), edit.table.tensors[slot]
    old = torch.empty((), device=layout.device).expand(layout.shape)
    dim = resizing.checked_dim(table, tensor, dim)
    kept = resizing.positions(table, tensor, dim, survivors, old.shape)
    if not resizing.differ_only_along(old.shape, heir.shape, dim) or len(kept) > heir.size(dim):
        raise InvalidValueError(
            f"{len(kept)} slices along dimension {dim} of {table.describe(tensor)}, of shape "
            f"{tuple(old.shape)}, cannot lead a tensor of shape {tuple(heir.shape)}."
        )
    splice = Splice(dim, old.size(dim), kept, added=heir.size(dim) - len(kept))
    resizing.check_resizable(edit.store, tensor, splice)
    state = edit.store.take(slot).spliced(splice, old, table.options_of(slot), table.rule)
    return state.moved(layout._replace(shape=heir.shape), Layout.of(heir), table.rule)


def _for_other_managers(
    tables: Tables,
    pairs: list[tuple[Tensor, Tensor]],
    leaving: Selection,
    arrivals: dict[int, Tensor],
) -> set[int]:
    """The ids of the arrivals that another manager has, or that succeed one of its tensors."""
    if not (theirs := other_managers.theirs(tables, [*leaving.tensors, *arrivals.values()])):
        return set()
    left = theirs.keys() & arrivals.keys()
    if len(left) == len(arrivals):  # So they were meant, if they succeed one of ours.
        strangers = set(targets.unmanaged(tables, leaving.tensors))
        left -= {id(after) for before, after in pairs if before not in strangers}
        left = left if strangers else set()
    return left | {id(new) for old, new in pairs if id(old) in theirs and id(new) in arrivals}


def _by_optimizer(
    edit: Edit, owners: dict[Tensor, Edit], rest: list[Tensor]
) -> dict[Edit, list[Tensor]]:
    """A leftover goes where an old tensor with as many dimensions was, or where they all were."""
    found: dict[Edit, list[Tensor]] = {}
    for tensor in rest:
        alike = {each for old, each in owners.items() if old.ndim == tensor.ndim}
        if len(fitting := alike or set(owners.values()) or set(edit.each)) > 1:
            fitting = {each for each in fitting if each.table.rule.takes(tensor)}
        if len(fitting) != 1:
            raise InvalidValueError(
                f"{edit.table.describe(tensor)} replaces nothing, so it is ambiguous which "
                "optimizer it goes to. Leave it out, and call add() with optimizer=."
            )
        found.setdefault(fitting.pop(), []).append(tensor)
    return found


def _tied_elsewhere(model: nn.Module | None, leaving: Selection) -> set[int]:
    """The ids of the old modules' parameters that the rest of the model goes on using."""
    if model is None or not leaving.modules:
        return set()
    inside = targets.covered_modules(model, leaving)
    rest = (m for _, m in islice(tree.modules(model), SEARCH_LIMIT) if m not in inside)
    used = {id(p) for module in rest for p in islice(own_parameters(module).values(), SEARCH_LIMIT)}
    return leaving.found.keys() & used


def _pairs(leaving: Selection, coming: Selection) -> list[tuple[Tensor, Tensor]]:
    """By relative name between two modules, else by position."""
    sides = leaving, coming
    if len(leaving.modules) == len(coming.modules) == 1:
        old, new = named = [dict(tree.parameters(side.modules[0][0])) for side in sides]
        if [len(set(map(id, each.values()))) for each in named] == [len(s.found) for s in sides]:
            return [(tensor, new[name]) for name, tensor in old.items() if name in new]
    return list(zip(leaving.tensors, coming.tensors, strict=False))


def _held_counterparts(
    table: ParamTable, leaving: Selection, coming: Selection, all_frozen: bool
) -> Layers:
    """The new normalisation layers that stand where held ones stood, with their parents."""
    parents, held = targets.covered_modules(table.model, coming), dict[nn.Module, Any]()
    for (old, _), (new, _) in zip(leaving.modules, coming.modules, strict=False):
        paths = {path for path, layer in tree.modules(old) if layer in table.holds}
        for path, layer in tree.modules(new):
            if isinstance(layer, NormLayer) and (path in paths or (paths and all_frozen)):
                held[layer] = parents[layer]
    return held
