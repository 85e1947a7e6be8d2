"""Freezing, thawing and resetting whole tensors."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
from torch import nn

from optimgr._columns import Ints
from optimgr._errors import InvalidValueError, suggest
from optimgr._native.modules import NormLayer, peel
from optimgr._operations import admission, membership, targets
from optimgr._operations.core import Core
from optimgr._operations.placement import GroupRef, Placement
from optimgr._operations.targets import Selection, Target
from optimgr._registry import model as tree

STATE_CHOICES = ("keep", "drop", "offload")


def freeze(core: Core, target: Target, state: str, hold_stats: bool) -> None:
    check_state_choice(state)
    selection = targets.select(core, target)
    slots = targets.managed(core, selection)
    _check_can_freeze(core, slots)
    freeze_slots(core, slots, state)
    for layer, parent in targets.covered_modules(core, selection).items():
        if isinstance(layer, NormLayer):
            _set_hold(core, layer, parent, hold_stats)
    core.tidy()


def freeze_except(
    core: Core,
    selection: Selection,
    state: str,
    hold_stats: bool,
    group: GroupRef | None,
    given: Mapping[str, Any],
) -> None:
    check_state_choice(state)
    others = np.setdiff1d(core.registry.everything(), targets.slots_of(core, selection.tensors))
    _check_can_freeze(core, others)
    thaw(core, selection, group, given)
    freeze_slots(core, others, state)
    if core.model is not None:
        spared = targets.covered_modules(core, selection)
        for layer, parent in {peel(core.model): None, **targets.parents_within(core.model)}.items():
            if isinstance(layer, NormLayer) and layer not in spared:
                own = tree.direct_parameters(layer)
                # A layer without parameters goes with the module around it.
                near = own or (p for _, p in tree.parameters(layer if parent is None else parent))
                ours = any(map(core.registry.slot_of, near))
                if ours and not any(id(tensor) in selection.found for tensor in own):
                    _set_hold(core, layer, parent, hold_stats)
    core.tidy()


def freeze_slots(core: Core, slots: Ints, state: str = "keep") -> None:
    if state == "offload":  # First, as it needs memory.
        _offload(core, slots)
    for tensor in core.registry.tensors_at(slots):
        tensor.requires_grad_(False)
        tensor.grad = None
    core.registry.columns.frozen[slots] = True
    if state == "drop":
        core.store.drop(slots)


def _offload(core: Core, slots: Ints) -> None:
    try:
        for slot in slots.tolist():
            core.store.offload(slot)
    except BaseException:
        for slot in slots[~core.registry.columns.frozen[slots]].tolist():
            core.store.bring_back(slot)
        raise


def thaw(
    core: Core, selection: Selection, group: GroupRef | None, given: Mapping[str, Any]
) -> None:
    tensors = selection.tensors
    slots = targets.slots_of(core, tensors)
    new, slots = list(compress(tensors, (slots == 0).tolist())), slots[slots != 0]
    if tensors:
        core.refuse_if_coupled("freeze or thaw")
    admission.check_trainable(core, tensors)
    placement = Placement(core)
    moves = placement.for_moved(slots, group, given)
    record = placement.for_new(group, given) if new else None
    thaw_slots(core, slots)
    for slot in slots.tolist() if core.frozen_cells else ():
        core.frozen_cells.pop(slot, None)
    for tensor in new:
        tensor.requires_grad_(True)
    if record is None:
        placement.commit()
    else:
        membership.take_in(core, placement, record, new, selection.given)
    membership.relocate(core, moves)
    core.holds.release_owners(selection.found)
    for layer in targets.covered_modules(core, selection):
        core.holds.release(layer)


def thawable(core: Core, target: "Target | None") -> Selection:
    """The selection to thaw. Integer tensors are refused only if they are named one by one."""
    selection = targets.select(core, target)
    inside = {id(p) for module, _ in selection.modules for _, p in tree.parameters(module)}
    selection.found = {
        key: tensor
        for key, tensor in selection.found.items()
        if admission.can_train(tensor) or not (target is None or key in inside)
    }
    if target is None:
        selection.modules += core.holds.items()
    return selection


def thaw_slots(core: Core, slots: Ints) -> None:
    was_frozen = slots[core.registry.columns.frozen[slots]]
    for slot in was_frozen.tolist():
        core.store.bring_back(slot)
    core.store.begin(was_frozen)
    tensors = core.registry.tensors_at(slots)
    for tensor in tensors:
        tensor.requires_grad_(True)
    core.registry.columns.frozen[slots] = False
    if core.holds:
        core.holds.release_owners(set(map(id, tensors)))


def reset_state(core: Core, target: "Target | None") -> None:
    slots = targets.managed(core, targets.select(core, target))
    if 0 < len(slots) < len(core.registry):
        core.refuse_if_coupled("reset only some")
    core.store.drop(slots)
    core.store.begin(slots)
    core.tidy()


def check_state_choice(state: str) -> None:
    if state not in STATE_CHOICES:
        hint = suggest(str(state), STATE_CHOICES)
        raise InvalidValueError(f"state must be one of {STATE_CHOICES}, not {state!r}.{hint}")


def _check_can_freeze(core: Core, slots: Ints) -> None:
    if len(slots):
        core.refuse_if_coupled("freeze or thaw")
    if core.optimizer.defaults.get("differentiable"):
        for tensor in core.registry.tensors_at(slots):
            if not tensor.is_leaf:
                raise InvalidValueError(
                    f"Cannot freeze {core.registry.describe(tensor)}, which is not a leaf. "
                    "Call remove() instead."
                )


def _set_hold(core: Core, layer: nn.Module, parent: nn.Module | None, held: bool) -> None:
    if held:
        core.holds.hold(layer, parent)
    else:
        core.holds.release(layer)
