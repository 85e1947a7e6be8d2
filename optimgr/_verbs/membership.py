"""Adding, removing and moving, and which tensors may be trained at all."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import required

from optimgr._columns import Ints
from optimgr._edit import Edit
from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._schedules import SCHEDULER_KEYS
from optimgr._table import MEMBER_KEYS, Group, GroupRecord, ParamTable, groups, options as opts
from optimgr._table.reconciling import check_initialised, follow_groups, slots_of
from optimgr._verbs import regions, requests, targets
from optimgr._verbs.placement import GroupRef, Placement
from optimgr._verbs.requests import OptimizerRef, Request
from optimgr._verbs.targets import Target


def add(edit: Edit, target: Target, asked: Request) -> Group | None:
    tables, selection = edit.tables, targets.select(edit.tables, target, naming=True)
    parts, new = targets.slots_in(tables, selection.tensors), selection.tensors
    asked = asked.as_meant(edit, ())
    to, warmup = asked.destination(edit), requests.warmup_in(tables, asked.warmup)
    placement = None if to is None else Placement(to)
    record = placement.for_new(asked.group, asked.options) if placement else None
    first: GroupRecord | None = None
    for table, slots in zip(tables, parts, strict=True):
        if not len(slots):
            continue
        for present, (slot, *_) in table.by_group(slots):
            is_elsewhere = to is not None and to.table is not table
            if is_elsewhere or (asked.group is not None and record is not present):
                raise InvalidValueError(_already_managed(table, slot))
            opts.check_agrees(table, present, asked.options, partial(_already_managed, table, slot))
        new, first = targets.unmanaged([table], new), first or table.record_of(int(slots[0]))
    if not new:
        return first.handle if first else None
    if to is None or placement is None or record is None:
        raise requests.ambiguous(tables, edit.table.describe(new[0]))
    to.table.rule.refuse_if_coupled("take more")
    check_trainable(to.table, new)
    placement.take_in(record, new, selection.given)
    to.warm_up(new, warmup)
    return record.handle


def add_param_group(
    edit: Edit, param_group: dict[str, Any], optimizer: OptimizerRef | None
) -> None:
    """As torch's: options default to the optimizer's `defaults`, and extra keys are kept."""
    if not isinstance(param_group, dict) or "params" not in param_group:
        raise InvalidTypeError("add_param_group takes a dict with 'params'. See also add().")
    if isinstance(param_group["params"], set):
        raise InvalidTypeError("The order of a set changes between runs. Pass 'params' as a list.")
    if (to := requests.chosen(edit, optimizer)) is None:
        raise requests.ambiguous(edit.tables, "the new group")
    (table := to.table).rule.refuse_if_coupled("take another group")
    selection = targets.select(edit.tables, param_group["params"], naming=True)
    tensors, defaults = selection.tensors, table.optimizer.defaults
    if "param_names" in param_group:
        selection.given.update(zip(selection.found, param_group["param_names"], strict=False))
    for owner, slots in zip(edit.tables, targets.slots_in(edit.tables, tensors), strict=True):
        for slot in slots.tolist():
            raise InvalidValueError(_already_managed(owner, slot))
    check_trainable(table, tensors)
    given = {key: value for key, value in param_group.items() if key not in (*MEMBER_KEYS, "name")}
    opts.check_known(table, given.keys() - SCHEDULER_KEYS, allow_extras=True)
    start = {**opts.own_options(defaults, defaults), **given}
    for key in (key for key, value in defaults.items() if value is required and key not in given):
        raise InvalidValueError(f"The new group needs a value for {key!r}, which has no default.")
    opts.check_values(table, given, start)
    placement = Placement(to)
    record = placement.draft(start, param_group.get("name"))
    edit.then(record.move_into, param_group)  # As in torch, the caller's dict becomes the group.
    placement.take_in(record, tensors, selection.given)


def remove(edit: Edit, target: Target) -> None:
    selection = targets.select(edit.tables, target)
    for each, slots in zip(edit.each, targets.managed(edit.tables, selection), strict=True):
        if len(slots):
            each.table.rule.refuse_if_coupled("give any up")
            each.remove(slots)
    if edit.table.holds:
        edit.hold(targets.covered_modules(edit.table.model, selection), held=False)


def remove_group(edit: Edit, group: GroupRef) -> None:
    record = groups.find(targets.records_of(edit.tables), group)
    owner = next(each for each in edit.each if record in each.table.groups.records)
    (table := owner.table).rule.refuse_if_coupled("give up its group")
    table.nest.check_reached(groups=True)
    if not slots_of(table, record.params).all():
        follow_groups(table)
    owner.remove(table.slots_of(record.params))
    owner.then(table.close_group, record, opts.starting_options(table, record))


def move(edit: Edit, target: Target, asked: Request) -> None:
    place(edit, targets.slots_named(edit.tables, target), [], {}, asked.as_meant(edit, ()))


def place(
    edit: Edit,
    parts: list[Ints],
    new: list[Tensor],
    names: Mapping[int, str],
    asked: Request,
    *,
    thawed: bool = False,
) -> dict[Edit, list[Tensor]]:
    """Move managed tensors and take in `new` ones. Returns them by their new optimizer."""
    group, given, to = asked.group, asked.options, asked.destination(edit)
    if new and to is None:
        raise requests.ambiguous(edit.tables, edit.table.describe(new[0]))
    sources = [(each, slots) for each, slots in zip(edit.each, parts, strict=True) if len(slots)]
    # Such a call means "as before, but for this", where a plain one means "exactly that group".
    by_kind = bool(given) or len(sources) > 1
    placements, placed = {each: Placement(each) for each in edit.each}, dict[Edit, list[Tensor]]()
    moves, leavers = list[tuple[Edit, GroupRecord, Ints]](), list[tuple[Edit, int]]()
    for each, slots in sources or [(to or edit, parts[0])]:
        has_kin = by_kind and asked.optimizer is None and placements[each].family(group)
        if to is not None and to is not each and not has_kin:
            leavers += [(each, slot) for slot in slots.tolist()]
            continue
        found = placements[each].for_moved(slots, group, given, by_kind=by_kind and len(slots) > 0)
        moves += [(each, record, members) for record, members in found if len(members)]
        placed[each] = each.table.tensors_at(slots)
        if each is not to:  # Now, since the names that it takes are not free for the next.
            placements[each].open()
    if to is not None and (arrivals := [*new, *(e.table.tensors[slot] for e, slot in leavers)]):
        to.table.rule.refuse_if_coupled("take more")
        check_trainable(to.table, arrivals)
        record = placements[to].for_new(group, given)
        placements[to].set_up(record, arrivals)
        placements[to].open()
        if new:
            to.add(new, record, names, frozen=False)
        for source, slot in leavers:
            _check_leaving(source.table, slot, to.table, thawed=thawed)
            to.take_over(source, slot, record, thawed=thawed)
        placed.setdefault(to, []).extend(arrivals)
    for each, record, members in moves:
        each.table.rule.refuse_if_coupled("move any")
        placements[each].open()
        each.move(members, record)
    return placed


def _check_leaving(table: ParamTable, slot: int, to: ParamTable, *, thawed: bool) -> None:
    table.rule.refuse_if_coupled("give any up")
    if not thawed and (cells := table.frozen_cells.get(slot)) is not None:
        regions.check_supported(to, table.tensors[slot], cells.ndim)


def _already_managed(table: ParamTable, slot: int) -> str:
    return (
        f"{table.describe(table.tensors[slot])} is already managed, in group "
        f"{table.record_of(slot).name!r}. To change its group or options, call move()."
    )


def can_train(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def can_require_grad(tensor: Tensor) -> bool:
    """torch refuses to switch it on for one that was made in inference mode."""
    is_allowed = nn.parameter.is_lazy(tensor) or torch.is_inference_mode_enabled()
    made_there = not is_allowed and tensor.is_inference()
    return tensor.requires_grad or (can_train(tensor) and not made_there)


def check_trainable(table: ParamTable, tensors: Iterable[Tensor]) -> None:
    rule = table.rule
    for tensor in tensors:
        is_usual = type(tensor) is nn.Parameter and tensor.is_leaf and tensor.is_floating_point()
        if is_usual and not rule.only_matrices:
            continue
        if table.slot_of(tensor) not in table.lazy:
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
        if not rule.takes(tensor):
            raise InvalidValueError(
                f"{table.title} trains only matrices, and {table.describe(tensor)} is none. "
                "Give it to another optimizer."
            )
