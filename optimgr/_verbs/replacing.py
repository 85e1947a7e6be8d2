"""Putting new tensors in the places of managed ones: as told, or as the model now has them."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from optimgr._edit import Edit
from optimgr._errors import InvalidValueError
from optimgr._kernels.layout import Layout
from optimgr._native.modules import NormLayer, own_parameters
from optimgr._regions import Index
from optimgr._results import SyncResult
from optimgr._state import ParamState, Splice, StateStore
from optimgr._table import ParamTable, model as tree, roster
from optimgr._table.holds import Layers
from optimgr._table.names import SEARCH_LIMIT
from optimgr._verbs import membership, resizing, targets
from optimgr._verbs.placement import Placement
from optimgr._verbs.targets import Selection, Target

Replacing = tuple[Target, Target, bool, Index, int]  # The arguments of the manager's verb.


def replace(edit: Edit, table: ParamTable, store: StateStore, asked: Replacing) -> None:
    old, new, keep_state, survivors, dim = asked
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
        placement.take_in(edit, record, rest, coming.given, all_frozen or None)
    edit.remove(slots[np.array([id(p) not in staying for p in table.tensors_at(slots)], np.bool_)])
    edit.hold(_held_counterparts(table, leaving, coming, all_frozen) if table.holds else {})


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


def sync(edit: Edit, table: ParamTable, store: StateStore, keep_state: bool) -> SyncResult:
    """What was listed and unlisted by hand has not been settled yet, so it shows in the result."""
    names, listed = table.names, roster(table)[0].tolist()
    earlier = sorted({*listed, *table.unlisted.values()} - table.arrivals)
    present = dict(tree.parameters(table.model))
    inside, known = set(map(id, present.values())), {id(table.tensors[slot]) for slot in earlier}
    unknown = (p for p in present.values() if id(p) not in known and id(p) not in names.outsiders)
    newcomers = {id(tensor): tensor for tensor in filter(membership.can_train, unknown)}
    membership.check_trainable(table, newcomers.values())

    heirs, left = {}, []
    for slot in earlier:
        if (name := names.last_seen.get(slot)) is None or id(table.tensors[slot]) in inside:
            continue
        heir = newcomers.get(id(present.get(name)))
        if heir is not None and (table.columns.group[slot] or table.slot_of(heir)):
            heirs[slot] = newcomers.pop(id(heir))
        # The model may still hold a tensor that `replace` was told to give up for this one.
        elif id(present.get(name)) not in names.outsiders:
            left.append(slot)
    added = [tensor for tensor in newcomers.values() if not table.slot_of(tensor)]
    if heirs or left or added:
        table.rule.refuse_if_coupled("follow a change of parameters")

    for slot, heir in heirs.items():
        keep = keep_state and heir.shape == table.layout_of(slot).shape
        edit.replace(slot, heir, inherited(table, store, slot, heir, keep), None)
    edit.remove(np.array(left, np.int64))
    if added:
        placement = Placement(table)
        placement.take_in(edit, placement.for_new(None, {}), added, {})
    edit.hold(_held_successors(table, heirs) if table.holds else {})
    replaced = {*heirs, *edit.restart_reshaped(set(listed).difference(heirs, left))}
    serial = table.columns.serial
    before = {int(serial[s]): names.last_seen.get(s) or table.fallback_name(s) for s in earlier}
    edit.apply()
    store.drop_strangers()
    if table.tracker is not None:
        table.tracker.watch()  # A swap of tensors drops their hooks.

    slots = roster(table)[0]
    now = dict(zip(table.columns.serial[slots].tolist(), table.names_of(slots), strict=True))
    named = zip(slots.tolist(), now.values(), strict=True)
    return SyncResult(
        added=tuple(name for serial, name in now.items() if serial not in before),
        removed=tuple(name for serial, name in before.items() if serial not in now),
        replaced=tuple(name for slot, name in named if slot in replaced),
    )


def _held_successors(table: ParamTable, heirs: Mapping[int, Tensor]) -> dict[nn.Module, nn.Module]:
    """The normalisation layers whose parameters take over from those of held ones."""
    held = {id(p) for layer in table.holds.layers() for p in tree.direct_parameters(layer)}
    heirs_held = {id(heir) for slot, heir in heirs.items() if id(table.tensors[slot]) in held}
    return {
        layer: parent
        for layer, parent in tree.parents_within(table.model).items()
        if isinstance(layer, NormLayer) and heirs_held & set(map(id, tree.direct_parameters(layer)))
    }
