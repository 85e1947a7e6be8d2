"""Putting new tensors in the places of managed ones."""

from itertools import islice

import numpy as np
from torch import Tensor, nn

from optimgr._edit.edit import Edit
from optimgr._errors import InvalidValueError
from optimgr._kernels.layout import Layout
from optimgr._native.modules import NormLayer, own_parameters
from optimgr._regions.indexing import Index
from optimgr._state.param_state import ParamState, Splice
from optimgr._state.state_store import StateStore
from optimgr._table import model as tree
from optimgr._table.names import SEARCH_LIMIT
from optimgr._table.table import ParamTable
from optimgr._verbs import membership, resizing, targets
from optimgr._verbs.placement import Placement
from optimgr._verbs.targets import Selection, Target


def replace(
    table: ParamTable,
    store: StateStore,
    edit: Edit,
    old: Target,
    new: Target,
    keep_state: bool,
    survivors: Index,
    dim: int,
) -> None:
    leaving, coming = targets.select(table, old), targets.select(table, new, naming=True)
    slots = targets.managed(table, leaving)
    staying = {*coming.found, *_tied_elsewhere(table.model, leaving)}
    arrivals = {key: p for key, p in coming.found.items() if key not in leaving.found}
    if arrivals or len(slots):
        table.rule.refuse_if_coupled("replace any")
    for tensor in filter(table.slot_of, arrivals.values()):
        raise InvalidValueError(
            f"{table.describe(tensor)} is already managed, so it cannot replace another "
            "parameter. Call remove() on the old one instead."
        )
    membership.check_trainable(table, arrivals.values())
    if table.holds:
        edit.hold(targets.covered_modules(table.model, leaving), held=False)
    for before, after in _pairs(leaving, coming):
        if (slot := table.slot_of(before)) and id(before) not in staying and id(after) in arrivals:
            del arrivals[id(after)]
            staying.add(id(before))
            # Beside a weight that is cut along its columns, a bias stays as it is.
            uncut = before.ndim <= dim and before.shape == after.shape and len(slots) > 1
            if survivors is None or uncut:
                state = inherited(table, store, slot, after, keep_state or survivors is not None)
            else:
                state = _of_survivors(table, store, slot, after, survivors, dim)
            edit.replace(slot, after, state, coming.given.get(id(after)))
    # What is put around a module that stays, such as an adapter, is there to be trained.
    whole = len(slots) > 0 and leaving.found.keys().isdisjoint(coming.found)
    all_frozen = whole and bool(table.frozen_now(slots).all())
    if rest := list(arrivals.values()):
        placement = Placement(table)
        record = table.record_of(int(slots[0])) if len(slots) else placement.for_new(None, {})
        membership.take_in(edit, placement, record, rest, coming.given, frozen=all_frozen or None)
    edit.remove(slots[np.array([id(p) not in staying for p in table.tensors_at(slots)], np.bool_)])
    edit.hold(_held_counterparts(table, leaving, coming, all_frozen))


def inherited(
    table: ParamTable, store: StateStore, slot: int, heir: Tensor, keep_state: bool
) -> ParamState:
    """What `heir` takes over with the slot. Frozen regions pass on wherever the shape stays."""
    old = table.layout_of(slot)
    if heir.shape != old.shape and keep_state:
        raise InvalidValueError(
            f"Cannot keep the state of {table.describe(table.tensors[slot])}: its shape is "
            f"{tuple(old.shape)} and the new one's is {tuple(heir.shape)}. Pass survivors=, or "
            "leave keep_state out to start fresh."
        )
    cells = table.frozen_cells.get(slot) if heir.shape == old.shape else None
    state = store.take(slot).copy() if keep_state else ParamState(frozen_cells=cells)
    return state.moved(old, Layout.of(heir), table.rule)


def _of_survivors(
    table: ParamTable, store: StateStore, slot: int, heir: Tensor, survivors: Index, dim: int
) -> ParamState:
    old = table.tensors[slot]
    dim = resizing.checked_dim(table, old, dim)
    kept = resizing.positions(table, old, dim, survivors)
    if not resizing.differ_only_along(old.shape, heir.shape, dim) or len(kept) > heir.size(dim):
        raise InvalidValueError(
            f"{len(kept)} slices along dimension {dim} of {table.describe(old)}, of shape "
            f"{tuple(old.shape)}, cannot lead a tensor of shape {tuple(heir.shape)}."
        )
    splice = Splice(dim, old.size(dim), kept, added=heir.size(dim) - len(kept))
    state = resizing.to_splice(table, store, slot, splice)
    state = state.spliced(splice, old, table.options_of(slot), table.rule)
    return state.moved(Layout.of(old)._replace(shape=heir.shape), Layout.of(heir), table.rule)


def _tied_elsewhere(model: nn.Module | None, leaving: Selection) -> set[int]:
    """The ids of the old modules' parameters that the rest of the model goes on using."""
    if model is None or not leaving.modules:
        return set()
    inside = targets.covered_modules(model, leaving)
    return leaving.found.keys() & {
        id(tensor)
        for _, module in islice(tree.modules(model), SEARCH_LIMIT)
        if module not in inside
        for tensor in islice(own_parameters(module).values(), SEARCH_LIMIT)
    }


def _sole_module(selection: Selection) -> nn.Module | None:
    if len(selection.modules) == 1:
        module = selection.modules[0][0]
        if len({id(tensor) for _, tensor in tree.parameters(module)}) == len(selection.found):
            return module
    return None


def _pairs(leaving: Selection, coming: Selection) -> list[tuple[Tensor, Tensor]]:
    """By relative name between two modules, else by position."""
    old, new = _sole_module(leaving), _sole_module(coming)
    if old is None or new is None:
        return list(zip(leaving.tensors, coming.tensors, strict=False))
    theirs = dict(tree.parameters(new))
    return [(tensor, theirs[name]) for name, tensor in tree.parameters(old) if name in theirs]


def _held_counterparts(
    table: ParamTable, leaving: Selection, coming: Selection, all_frozen: bool
) -> dict[nn.Module, nn.Module | None]:
    """The new normalisation layers that stand where held ones stood, with their parents."""
    if not table.holds:
        return {}
    parents = targets.covered_modules(table.model, coming)
    held: dict[nn.Module, nn.Module | None] = {}
    for (old, _), (new, _) in zip(leaving.modules, coming.modules, strict=False):
        paths = {path for path, layer in tree.modules(old) if layer in table.holds}
        for path, layer in tree.modules(new):
            if isinstance(layer, NormLayer) and (path in paths or (paths and all_frozen)):
                held[layer] = parents[layer]
    return held
