"""Freezing, thawing and resetting whole tensors."""

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from optimgr._columns import Ints
from optimgr._edit import Edit
from optimgr._errors import InvalidValueError, check_choice
from optimgr._native.modules import NormLayer, peel
from optimgr._regions import Index
from optimgr._table import ParamTable, keyed, model as tree, slots_of
from optimgr._verbs import membership, regions, targets
from optimgr._verbs.placement import GroupRef, Options, Placement
from optimgr._verbs.targets import Selection, Target


class Thawing(NamedTuple):
    selection: Selection
    region: Index
    group: GroupRef | None
    options: Options


def freeze(edit: Edit, table: ParamTable, target: Target, state: str, hold_stats: bool) -> None:
    selection = targets.select(table, target)
    _freeze(edit, table, targets.managed(table, selection), state)
    covered = targets.covered_modules(table.model, selection).items()
    edit.hold({layer: up for layer, up in covered if isinstance(layer, NormLayer)}, hold_stats)


def freeze_except(edit: Edit, table: ParamTable, thawing: Thawing, state: str, hold: bool) -> None:
    thaw(edit, table, thawing, only=True)
    spared = slots_of(table, (selection := thawing.selection).tensors)
    _freeze(edit, table, np.setdiff1d(table.everything(), spared), state)
    if table.model is None:
        return
    covered, layers = targets.covered_modules(table.model, selection), dict[nn.Module, Any]()
    root: dict[nn.Module, nn.Module | None] = {peel(table.model): None}
    for layer, parent in (root | tree.parents_within(table.model)).items():
        if isinstance(layer, NormLayer) and layer not in covered:
            own = tree.direct_parameters(layer)
            # A layer without parameters goes with the module around it.
            near = own or (p for _, p in tree.parameters(layer if parent is None else parent))
            ours = any(table.slot_of(p) or id(p) in selection.found for p in near)
            if ours and not any(id(tensor) in selection.found for tensor in own):
                layers[layer] = parent
    edit.hold(layers, hold)


def thaw(edit: Edit, table: ParamTable, thawing: Thawing, *, only: bool = False) -> None:
    selection, index, group, given = thawing
    tensors, placement = selection.tensors, Placement(table)
    slots = slots_of(table, tensors)
    new, slots = list(compress(tensors, (slots == 0).tolist())), slots[slots != 0]
    if tensors:
        table.rule.refuse_if_coupled("freeze or thaw")
    membership.check_trainable(table, tensors)
    for tensor in (tensor for tensor in tensors if not membership.can_require_grad(tensor)):
        raise InvalidValueError(
            f"Cannot thaw {table.describe(tensor)}, which was made in inference mode. Put a clone "
            "in its place."
        )
    moves = placement.for_moved(slots, group, given)
    if new:
        record = placement.for_new(group, given)
        placement.take_in(edit, record, new, selection.given, frozen=False)
        edit.release_owners(new)
    else:
        edit.open_groups(placement.drafts)
    edit.thaw(slots)
    for slot in filter(table.frozen_cells.__contains__, slots.tolist()):
        edit.freeze_cells(table.tensors[slot], None)
    for record, members in moves:
        edit.move(members, record)
    edit.hold(targets.covered_modules(table.model, selection), held=False)
    if index is not None:
        regions.thaw(edit, table, tensors, index, only=only)


def thawable(table: ParamTable, target: "Target | None") -> Selection:
    """The selection to thaw. Integer tensors are refused only if they are named one by one."""
    selection = targets.select(table, target)
    inside = {id(p) for module, _ in selection.modules for _, p in tree.parameters(module)}
    for key in list(selection.found if target is None else inside):
        if not membership.can_train(selection.found[key]):
            del selection.found[key]
    if target is None:
        selection.modules += table.holds.layers().items()
    return selection


def reset_state(edit: Edit, table: ParamTable, target: "Target | None") -> None:
    slots = targets.slots_named(table, target)
    if 0 < len(slots) < len(table):
        table.rule.refuse_if_coupled("reset only some")
    edit.reset(slots)


def restart_unattended(edit: Edit, table: ParamTable) -> None:
    """The optimizer's state is not that of ids which came and went without a manager."""
    if slots := [slot for slot, each in keyed.among(table).items() if each.meet_manager()]:
        edit.reset(np.array(slots))


def _freeze(edit: Edit, table: ParamTable, slots: Ints, state: str) -> None:
    check_choice("state", state, regions.STATE_CHOICES)
    if not len(slots):
        return
    table.rule.refuse_if_coupled("freeze or thaw")
    for tensor in (tensor for tensor in table.tensors_at(slots) if not tensor.is_leaf):
        raise InvalidValueError(
            f"Cannot freeze {table.describe(tensor)}, which is not a leaf. Call remove() instead."
        )
    edit.freeze(slots, offload=state == "offload")
    if state == "drop":
        edit.reset(slots, begin=False)
