"""Adding, removing and moving, and which tensors may be trained at all."""

from collections.abc import Iterable
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import required

from optimgr._edit import Edit
from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._schedules import SCHEDULER_KEYS
from optimgr._table import MEMBER_KEYS, Group, ParamTable, options as opts
from optimgr._table.reconciling import check_initialised, follow_groups, slots_of
from optimgr._verbs import targets
from optimgr._verbs.placement import GroupRef, Options, Placement
from optimgr._verbs.targets import Target


def add(
    edit: Edit, table: ParamTable, target: Target, group: GroupRef | None, given: Options
) -> Group | None:
    selection, placement = targets.select(table, target, naming=True), Placement(table)
    new = tensors = selection.tensors
    slots, record = slots_of(table, tensors), placement.for_new(group, given)
    if np.count_nonzero(slots):
        for present, (slot, *_) in table.by_group(slots):
            if group is not None and record is not present:
                raise InvalidValueError(_already_managed(table, slot))
            opts.check_agrees(table, present, given, partial(_already_managed, table, slot))
        new = list(compress(tensors, (slots == 0).tolist()))
    if not new:
        return table.record_of(int(slots[0])).handle if tensors else None
    table.rule.refuse_if_coupled("take more")
    check_trainable(table, new)
    placement.take_in(edit, record, new, selection.given)
    return record.handle


def add_param_group(edit: Edit, table: ParamTable, param_group: dict[str, Any]) -> None:
    """As torch's: options default to the optimizer's `defaults`, and extra keys are kept."""
    if not isinstance(param_group, dict) or "params" not in param_group:
        raise InvalidTypeError("add_param_group takes a dict with 'params'. See also add().")
    if isinstance(param_group["params"], set):
        raise InvalidTypeError("The order of a set changes between runs. Pass 'params' as a list.")
    table.rule.refuse_if_coupled("take another group")
    selection = targets.select(table, param_group["params"], naming=True)
    tensors, defaults = selection.tensors, table.optimizer.defaults
    if "param_names" in param_group:
        selection.given.update(zip(selection.found, param_group["param_names"], strict=False))
    for slot in filter(None, slots_of(table, tensors).tolist()):
        raise InvalidValueError(_already_managed(table, slot))
    check_trainable(table, tensors)
    given = {key: value for key, value in param_group.items() if key not in (*MEMBER_KEYS, "name")}
    opts.check_known(table, given.keys() - SCHEDULER_KEYS, allow_extras=True)
    start = {**opts.own_options(defaults, defaults), **given}
    for key in (key for key, value in defaults.items() if value is required and key not in given):
        raise InvalidValueError(f"The new group needs a value for {key!r}, which has no default.")
    opts.check_values(table, given, start)
    placement = Placement(table)
    record = placement.draft(start, param_group.get("name"))
    edit.then(record.move_into, param_group)  # As in torch, the caller's dict becomes the group.
    placement.take_in(edit, record, tensors, selection.given)


def remove(edit: Edit, table: ParamTable, target: Target) -> None:
    selection = targets.select(table, target)
    if len(slots := targets.managed(table, selection)):
        table.rule.refuse_if_coupled("give any up")
        edit.remove(slots)
    if table.holds:
        edit.hold(targets.covered_modules(table.model, selection), held=False)


def remove_group(edit: Edit, table: ParamTable, group: GroupRef) -> None:
    record = table.groups.find(group)
    table.rule.refuse_if_coupled("give up its group")
    if not slots_of(table, record.params).all():
        follow_groups(table)
    edit.remove(table.slots_of(record.params))
    edit.then(table.close_group, record, opts.starting_options(table, record))


def move(
    edit: Edit, table: ParamTable, target: Target, group: GroupRef | None, given: Options
) -> None:
    slots, placement = targets.slots_named(table, target), Placement(table)
    if (moves := placement.for_moved(slots, group, given)) and len(slots):
        table.rule.refuse_if_coupled("move any")
        edit.open_groups(placement.drafts)
        for record, members in moves:
            edit.move(members, record)


def _already_managed(table: ParamTable, slot: int) -> str:
    return (
        f"{table.describe(table.tensors[slot])} is already managed, in group "
        f"{table.record_of(slot).name!r}. To change its group or options, call move()."
    )


def can_train(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def can_require_grad(tensor: Tensor) -> bool:
    """torch refuses to switch it on for one that was made in inference mode."""
    made_there = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return tensor.requires_grad or (can_train(tensor) and not made_there)


def check_trainable(table: ParamTable, tensors: Iterable[Tensor]) -> None:
    rule = table.rule
    for tensor in tensors:
        is_usual = type(tensor) is nn.Parameter and tensor.is_leaf and tensor.is_floating_point()
        if is_usual and not rule.only_matrices:
            continue
        check_initialised(table, tensor)
        if not can_train(tensor):
            raise InvalidTypeError(
                f"Cannot train {table.describe(tensor)}: its dtype is {tensor.dtype}, which has no "
                "gradient. Leave it out, or convert it to a floating-point dtype."
            )
        if not (tensor.is_leaf or table.optimizer.defaults.get("differentiable")):
            raise InvalidValueError(
                f"Cannot train {table.describe(tensor)}: it is the result of an operation, not a "
                "leaf. Pass the parameter it came from, or wrap it in nn.Parameter."
            )
        if rule.only_matrices and tensor.ndim != 2:
            raise InvalidValueError(
                f"{rule.name} trains only matrices, and {table.describe(tensor)} is none. Give it "
                "to another optimizer."
            )
