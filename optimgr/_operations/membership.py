"""Adding, removing and moving."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.optimizer import required

from optimgr._columns import Ints, split_by
from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._operations import admission, surgery, targets
from optimgr._operations import options as opts
from optimgr._operations.core import Core
from optimgr._operations.placement import GroupRef, Placement
from optimgr._operations.targets import Target
from optimgr._registry.groups import MEMBER_KEYS, Group, GroupRecord
from optimgr._schedules import SCHEDULER_KEYS


def add(
    core: Core, target: Target, group: GroupRef | None, given: Mapping[str, Any]
) -> Group | None:
    registry, placement = core.registry, Placement(core)
    selection = targets.select(core, target, naming=True)
    tensors = selection.tensors
    slots = targets.slots_of(core, tensors)
    record = placement.for_new(group, given)
    new = tensors
    if np.count_nonzero(slots):
        for key, picked in split_by(registry.columns.group[slots]):
            if key:
                _check_stays(core, int(slots[picked[0]]), None if group is None else record, given)
        new = list(compress(tensors, (slots == 0).tolist()))
    if not new:
        return registry.record_of(int(slots[0])).handle if tensors else None
    core.refuse_if_coupled("take more")
    admission.check_trainable(core, new)
    take_in(core, placement, record, new, selection.given)
    return record.handle


def add_param_group(core: Core, param_group: dict[str, Any]) -> None:
    """As torch's: options default to the optimizer's `defaults`, and extra keys are kept."""
    if not isinstance(param_group, dict) or "params" not in param_group:
        raise InvalidTypeError("add_param_group takes a dict with 'params'. See also add().")
    if isinstance(param_group["params"], set):
        raise InvalidTypeError("The order of a set changes between runs. Pass 'params' as a list.")
    core.refuse_if_coupled("take another group")
    selection = targets.select(core, param_group["params"], naming=True)
    tensors = selection.tensors
    if "param_names" in param_group:
        selection.given.update(zip(selection.found, param_group["param_names"], strict=False))
    for slot in filter(None, targets.slots_of(core, tensors).tolist()):
        raise InvalidValueError(_already_managed(core, slot))
    admission.check_trainable(core, tensors)
    given = {key: value for key, value in param_group.items() if key not in (*MEMBER_KEYS, "name")}
    opts.check_known(core, given.keys() - SCHEDULER_KEYS, allow_extras=True)
    start = {**opts.own_options(core, core.optimizer.defaults), **given}
    for key in (key for key, value in core.optimizer.defaults.items() if value is required):
        if key not in given:
            raise InvalidValueError(
                f"The new group needs a value for {key!r}, which has no default."
            )
    opts.check_values(core, given, start)
    placement = Placement(core)
    record = placement.draft(start, param_group.get("name"))
    take_in(core, placement, record, tensors, selection.given)
    # As in torch, the caller's dict becomes the group.
    param_group.pop("param_names", None)
    param_group.update(record.options)
    core.optimizer.param_groups[-1] = record.options = param_group


def take_in(
    core: Core,
    placement: Placement,
    record: GroupRecord,
    tensors: list[Tensor],
    names: Mapping[int, str],
) -> Ints:
    """Commit `placement`, and put checked new tensors in `record`."""
    core.registry.columns.reserve(len(tensors))
    placement.let_subclass_prepare(record, tensors)
    placement.commit()
    slots = core.registry.enrol(tensors, names)
    core.registry.append(slots, record)
    admission.welcome(core, slots)
    return slots


def remove(core: Core, target: Target) -> None:
    selection = targets.select(core, target)
    slots = targets.managed(core, selection)
    if len(slots):
        core.refuse_if_coupled("give any up")
    if core.holds:
        for layer in targets.covered_modules(core, selection):
            core.holds.release(layer)
    forget(core, slots)
    core.tidy()


def remove_group(core: Core, group: GroupRef) -> None:
    groups = core.registry.groups
    record = groups.find(group)
    core.refuse_if_coupled("give up its group")
    if not targets.slots_of(core, record.params).all():
        surgery.follow_groups(core)
    slots = core.registry.slots_of(record.params)
    position = groups.records.index(record)
    groups.last_start = opts.starting_options(core, record)
    core.schedules.retire(position)
    forget(core, slots)
    del core.optimizer.param_groups[position]
    groups.dismiss(record)
    core.tidy()


def forget(core: Core, slots: Ints) -> None:
    if not len(slots):
        return
    for tensor in core.registry.tensors_at(slots):
        tensor.grad = None
    admission.let_go(core, slots)
    core.store.drop(slots)
    core.registry.withdraw(slots)
    core.registry.evict(slots)


def move(core: Core, target: Target, group: GroupRef | None, given: Mapping[str, Any]) -> None:
    slots = targets.managed(core, targets.select(core, target))
    placement = Placement(core)
    moves = placement.for_moved(slots, group, given)
    if len(slots) and moves:
        core.refuse_if_coupled("move any")
        placement.commit()
        relocate(core, moves)


def relocate(core: Core, moves: list[tuple[GroupRecord, Ints]]) -> None:
    registry = core.registry
    for record, slots in moves:
        leaving = slots[registry.columns.group[slots] != record.key]
        if not len(leaving):
            continue
        registry.withdraw(leaving)
        registry.append(leaving, record)
        registry.membership_changed = True
        for slot in leaving.tolist():
            core.store.suit_group(slot)


def _check_stays(
    core: Core, slot: int, asked: GroupRecord | None, given: Mapping[str, Any]
) -> None:
    record = core.registry.record_of(slot)
    if asked is not None and asked is not record:
        raise InvalidValueError(_already_managed(core, slot))
    try:
        opts.check_agrees(core, record, given, "")
    except InvalidValueError as error:
        raise InvalidValueError(f"{error}{_already_managed(core, slot)}") from None


def _already_managed(core: Core, slot: int) -> str:
    return (
        f"{core.registry.describe(core.registry.tensors[slot])} is already managed, in group "
        f"{core.registry.record_of(slot).name!r}. To change its group or options, call move()."
    )
