"""Freezing, thawing and resetting whole tensors."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._edit import Edit
from optimgr._errors import InvalidValueError, check_choice
from optimgr._native.modules import NormLayer, peel
from optimgr._regions import Index
from optimgr._table import keyed, model as tree
from optimgr._verbs import membership, other_managers, regions, requests, targets
from optimgr._verbs.requests import Request
from optimgr._verbs.targets import Selection, Target


class Freezing(NamedTuple):
    state: str
    hold_stats: bool


def freeze(edit: Edit, target: Target, how: Freezing) -> None:
    selection = targets.select(edit.tables, target)
    for each, slots in zip(edit.each, targets.managed(edit.tables, selection), strict=True):
        _freeze(each, slots, how.state)
    covered = targets.covered_modules(edit.table.model, selection).items()
    edit.hold({layer: up for layer, up in covered if isinstance(layer, NormLayer)}, how.hold_stats)


def freeze_except(edit: Edit, target: Target, index: Index, asked: Request, how: Freezing) -> None:
    tables, selection = edit.tables, thaw(edit, target, index, asked, only=True)
    for each, spared in zip(edit.each, targets.slots_in(tables, selection.tensors), strict=True):
        _freeze(each, np.setdiff1d(each.table.everything(), spared), how.state)
    if (model := edit.table.model) is None:
        return

    def is_ours(tensor: Tensor) -> bool:
        return id(tensor) in selection.found or any(table.slot_of(tensor) for table in tables)

    covered, layers = targets.covered_modules(model, selection), dict[nn.Module, Any]()
    root: dict[nn.Module, nn.Module | None] = {peel(model): None}
    for layer, parent in (root | tree.parents_within(model)).items():
        if isinstance(layer, NormLayer) and layer not in covered:
            own = tree.direct_parameters(layer)
            # A layer without parameters goes with the module around it.
            near = own or (p for _, p in tree.parameters(layer if parent is None else parent))
            if any(map(is_ours, near)) and not any(id(p) in selection.found for p in own):
                layers[layer] = parent
    edit.hold(layers, how.hold_stats)


def thaw(
    edit: Edit, target: "Target | None", index: Index, asked: Request, *, only: bool = False
) -> Selection:
    """Returns what it thaws."""
    tables, selection = edit.tables, _thawable(edit, target)
    parts = targets.slots_in(tables, selection.tensors)
    if len(left := other_managers.theirs(tables, selection.tensors)) == len(selection.found):
        left = {}
    other_managers.warn_once(edit, "freeze_except" if only else "thaw", left.values())
    selection.found = {key: p for key, p in selection.found.items() if key not in left}
    asked = asked.as_meant(edit, [t for t, slots in zip(tables, parts, strict=True) if len(slots)])
    warmup = requests.warmup_in(tables, asked.warmup, index)
    for each, slots in zip(edit.each, parts, strict=True):
        _thaw(each, slots)
    edit.release_owners(new := targets.unmanaged(tables, selection.tensors))
    placed = membership.place(edit, parts, new, selection.given, asked, thawed=True)
    for each, tensors in placed.items():
        for tensor in (tensor for tensor in tensors if not membership.can_require_grad(tensor)):
            raise InvalidValueError(
                f"Cannot thaw {each.table.describe(tensor)}, which was made in inference mode. Put "
                "a clone in its place."
            )
        each.warm_up(tensors, warmup)
        if index is not None:
            regions.thaw(each, tensors, index, only=only)
    layers = targets.covered_modules(edit.table.model, selection)
    for layer in list(layers) if left else ():
        if any(id(p) in left and not p.requires_grad for p in tree.direct_parameters(layer)):
            del layers[layer]
    edit.hold(layers, held=False)
    return selection


def reset_state(edit: Edit, target: "Target | None", index: Index, warmup: Any) -> None:
    progress = requests.warmup_in(edit.tables, warmup, index)
    for each, slots in zip(edit.each, targets.slots_named(edit.tables, target), strict=True):
        if index is not None:
            regions.reset_state(each, slots, index)
        elif len(slots) or len(edit.tables) == 1:
            if 0 < len(slots) < len(each.table):
                each.table.rule.refuse_if_coupled("reset only some")
            frozen = each.table.frozen_now(slots)  # Their state is made when they thaw.
            each.reset(slots, begin=False)
            each.then(each.store.begin, slots[~frozen])
            each.warm_up(each.table.tensors_at(slots) if progress else [], progress)


def restart_unattended(edit: Edit) -> None:
    """The optimizer's state is not that of ids which came and went without a manager."""
    for each in edit.each:
        if slots := [s for s, table in keyed.among(each.table).items() if table.meet_manager()]:
            each.reset(np.array(slots))


def _thawable(edit: Edit, target: "Target | None") -> Selection:
    """Integer tensors are refused only if they are named one by one."""
    selection = targets.select(edit.tables, target)
    inside = {id(p) for module, _ in selection.modules for _, p in tree.parameters(module)}
    for key in list(selection.found if target is None else inside):
        if not membership.can_train(selection.found[key]):
            del selection.found[key]
    if target is None:
        selection.modules += edit.table.holds.layers().items()
    return selection


def _thaw(edit: Edit, slots: Ints) -> None:
    if len(slots):
        (table := edit.table).rule.refuse_if_coupled("freeze or thaw")
        membership.check_trainable(table, table.tensors_at(slots))
        edit.thaw(slots)
        for slot in filter(table.frozen_cells.__contains__, slots.tolist()):
            edit.freeze_cells(table.tensors[slot], None)


def _freeze(edit: Edit, slots: Ints, state: str) -> None:
    check_choice("state", state, regions.STATE_CHOICES)
    if not len(slots):
        return
    (table := edit.table).rule.refuse_if_coupled("freeze or thaw")
    for tensor in (tensor for tensor in table.tensors_at(slots) if not tensor.is_leaf):
        raise InvalidValueError(
            f"Cannot freeze {table.describe(tensor)}, which is not a leaf. Call remove() instead."
        )
    edit.freeze(slots, offload=state == "offload")
    if state == "drop":
        edit.reset(slots, begin=False)
