"""Following what was done to `param_groups` by hand."""

from itertools import chain
from typing import Any

from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._table.groups import METADATA_KEY, GroupRecord
from optimgr._table.options import own_options
from optimgr._table.table import ParamTable


def roster(table: ParamTable) -> tuple[Ints, list[Tensor]]:
    """All slots and tensors in order. Unlike `mirrors`, it notices a member swapped in place."""
    while (found := table.roster()) is None:
        follow_groups(table)
    return found


def slots_of(table: ParamTable, tensors: list[Tensor]) -> Ints:
    """Each tensor's slot or 0, after making sure that the groups' lists agree about them."""
    if not table.are_in_place(slots := table.slots_of(tensors)):
        follow_groups(table)
        slots = table.slots_of(tensors)
    return slots


def follow_groups(table: ParamTable) -> None:
    """Make the table say what `param_groups` says. As in torch, state stays where it is."""
    groups, defaults = table.optimizer.param_groups, table.optimizer.defaults
    _check_members(table, groups)
    previous, wrapping = list(table.groups.records), not table.groups.labels_issued
    before, origins = [record.options for record in previous], _origins(previous, groups)
    records = []
    for group, origin in zip(groups, origins, strict=True):
        group.pop(METADATA_KEY, None)
        if origin is None:
            group |= {k: v for k, v in own_options(defaults, defaults).items() if k not in group}
            records.append(GroupRecord(group, own_options(defaults, group)))
        else:
            records.append(previous[origin])
            previous[origin].options = group
    if gone := set(range(len(previous))).difference(origins):
        table.groups.last_start = previous[max(gone)].start
    if groups:
        table.groups.named = any("param_names" in group for group in groups)
    named = (group for group in groups if len(group.get("param_names", ())) == len(group["params"]))
    pairs = (zip(map(id, g["params"]), g.get("param_names", ()), strict=True) for g in named)
    table.arrange(records, dict(chain.from_iterable(pairs)))
    if not wrapping:
        table.schedules.realign(before, origins)


def check_initialised(table: ParamTable, tensor: object) -> None:
    if nn.parameter.is_lazy(tensor := _as_tensor(tensor)):
        raise InvalidValueError(
            f"{table.describe(tensor)} has no shape yet. Run one forward pass first."
        )


def _as_tensor(member: object) -> Tensor:
    if not isinstance(member, Tensor):
        raise InvalidTypeError(f"A parameter must be a tensor, not {type(member).__name__}.")
    return member


def _check_members(table: ParamTable, groups: list[dict[str, Any]]) -> None:
    """Refuse what no manager could keep right."""
    seen = set()
    for group in groups:
        if not isinstance(members := group["params"], list):
            group["params"] = [members] if isinstance(members, Tensor) else list(members)
        for tensor in group["params"]:
            if id(_as_tensor(tensor)) in seen:
                raise InvalidValueError(
                    f"param_groups lists {table.describe(tensor)} twice, so torch would step it "
                    "twice. List each parameter once."
                )
            seen.add(id(tensor))


def _origins(records: list[GroupRecord], groups: list[dict[str, Any]]) -> list[int | None]:
    """Match dicts to records by identity, else by their lists, which outlast a load."""
    positions = {id(record.params): i for i, record in enumerate(records)}
    positions |= {id(record.options): i for i, record in enumerate(records)}
    unmatched = {i: i for i in range(len(records))}
    found = (positions.get(id(group), positions.get(id(group["params"]), -1)) for group in groups)
    return [unmatched.pop(position, None) for position in found]
