"""Rebuilding the groups and their membership."""

from typing import Any, NamedTuple

from torch import Tensor

from optimgr._checkpoint.fitting import Fit
from optimgr._checkpoint.metadata import to_plain
from optimgr._checkpoint.reading import Checkpoint
from optimgr._copying import cloned
from optimgr._errors import InvalidValueError
from optimgr._table import GroupRecord, ParamTable, own_options


class Draft(NamedTuple):
    """A group as it will be. One that keeps its name keeps its dict, its list and its `Group`."""

    record: GroupRecord
    options: dict[str, Any]
    start: dict[str, Any]
    label: str  # Empty to have one issued.
    ancestor: int
    members: list[Tensor]


def draft(table: ParamTable, checkpoint: Checkpoint, fit: Fit) -> list[Draft]:
    metadata, records = checkpoint.metadata, table.groups.records
    lineage = table.schedules.lineage()
    # LBFGS holds on to the list of its one group, whatever that is called.
    in_place = metadata is None or table.rule.couples_tensors
    spare = {i if in_place else record.name: record for i, record in enumerate(records)}
    drafts, by_name, first = list[Draft](), dict[str, Draft](), 0
    for i, size in enumerate(checkpoint.sizes):
        options = _completed(table, checkpoint.options[i])
        if metadata is not None:
            facts = metadata.groups[i]
            start, label, ancestor = cloned(facts.start), facts.label, facts.ancestor
        elif i < len(records):
            start, label, ancestor = records[i].start, records[i].label, lineage[i]
        else:
            start, label, ancestor = own_options(table.optimizer.defaults, options), "", 0
        name = GroupRecord(options, start, label).name
        record = spare.pop(i if in_place else name, None) or GroupRecord({}, {})
        members = [fit.members[j] for j in range(first, first + size) if j in fit.members]
        drafts.append(Draft(record, options, start, label, ancestor, members))
        by_name.setdefault(name, drafts[-1])
        first += size
    # A group of their own would put schedulers out of step with the state they are about to load.
    for slot in fit.missing.tolist() if drafts else ():
        by_name.get(table.record_of(slot).name, drafts[0]).members.append(table.tensors[slot])
    return drafts


def _completed(table: ParamTable, saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of a group's options, with those that torch has gained since they were saved."""
    options: dict[str, Any] = cloned(saved)
    if table.rule.stock:
        cls, defaults = type(table.optimizer), table.optimizer.defaults
        stand_in, options["params"] = object.__new__(cls), []
        stand_in.__setstate__({"defaults": {}, "state": {}, "param_groups": [options]})
        del options["params"]
        if lacking := sorted(defaults.keys() - options.keys() - {"differentiable"}):
            raise InvalidValueError(
                f"A saved group lacks the options {lacking}, so it is damaged or not from "
                f"{cls.__name__}. Build the kind of optimizer that saved it."
            )
    return options


def write(table: ParamTable, drafts: list[Draft]) -> None:
    """Put the groups in the optimizer, in the dicts and lists that are there. `commit` follows."""
    for group in drafts:
        params, options = group.record.params, group.record.options
        params[:] = group.members
        options.clear()
        options.update({"params": params, **group.options})
        if table.groups.named:
            options["param_names"] = table.listed_names(table.slots_of(params))
    table.optimizer.param_groups[:] = [group.record.options for group in drafts]
    table.nest.share_groups()


def commit(table: ParamTable, checkpoint: Checkpoint, fit: Fit, drafts: list[Draft]) -> None:
    groups, metadata, records = table.groups, checkpoint.metadata, [d.record for d in drafts]
    for record in set(groups.records).difference(records):
        record.params.clear()
        record.size = 0
    for group in drafts:
        group.record.start, group.record.label = group.start, group.label or group.record.label
    table.arrange(records, {})
    if table.arrivals:
        table.survey_names()
    if checkpoint.named and not groups.named and checkpoint.names is not None:
        # As in torch, loading groups that carry names makes the optimizer's carry them too.
        for position in sorted(fit.members.keys() - set(metadata.generated if metadata else ())):
            slot = table.slot_of(fit.members[position])
            if slot not in table.names.given and slot not in table.names.last_seen:
                table.rename(slot, checkpoint.names[position])
    groups.named |= checkpoint.named
    for record in records if groups.named else ():
        record.options["param_names"] = table.listed_names(table.slots_of(record.params))
    if metadata is not None:
        groups.labels_issued = metadata.labels_issued
        groups.last_start = cloned(metadata.last_start)
        groups.state_keys.update(metadata.group_state)
        table.note_history(metadata.departed, metadata.membership_changed)
    template = to_plain(metadata.last_removed) if metadata else None
    table.schedules.rebuild([group.ancestor for group in drafts], template)
