"""Rebuilding the groups and their membership."""

from itertools import compress
from typing import Any

import attrs
import numpy as np
from torch import Tensor

from optimgr._errors import InvalidValueError
from optimgr._operations import admission, membership
from optimgr._operations import options as opts
from optimgr._operations.checkpoints.fitting import Fit
from optimgr._operations.checkpoints.reading import Checkpoint
from optimgr._operations.checkpoints.records import to_plain
from optimgr._operations.core import Core
from optimgr._registry.groups import GroupRecord
from optimgr._state.entries import cloned


@attrs.frozen(kw_only=True, eq=False)
class Draft:
    """A group as it will be."""

    options: dict[str, Any]
    start: dict[str, Any]
    label: str  # Empty to have one issued.
    ancestor: int
    members: list[Tensor] = attrs.Factory(list)

    @property
    def name(self) -> str:
        name = self.options.get("name")
        return self.label if name is None else str(name)


def draft(core: Core, checkpoint: Checkpoint, fit: Fit) -> list[Draft]:
    drafts, first = [], 0
    for position, size in enumerate(checkpoint.sizes):
        drafts.append(group := _draft(core, checkpoint, position))
        group.members.extend(fit.members[i] for i in range(first, first + size) if i in fit.members)
        first += size
    # A group of their own would put schedulers out of step with the state they are about to load.
    by_name = {group.name: group for group in reversed(drafts)}
    for slot in fit.missing.tolist() if drafts else ():
        group = by_name.get(core.registry.record_of(slot).name, drafts[0])
        group.members.append(core.registry.tensors[slot])
    return drafts


def _draft(core: Core, checkpoint: Checkpoint, position: int) -> Draft:
    options, records = _completed(core, checkpoint.options[position]), core.registry.groups.records
    if checkpoint.metadata is not None:
        facts = checkpoint.metadata.groups[position]
        start, label, ancestor = cloned(facts.start), facts.label, facts.ancestor
    elif position < len(records):
        start, label = records[position].start, records[position].label
        ancestor = core.schedules.lineage()[position]
    else:
        start, label, ancestor = opts.own_options(core, options), "", 0
    return Draft(options=options, start=start, label=label, ancestor=ancestor)


def _completed(core: Core, saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of a group's options, with those that torch has gained since they were saved."""
    options: dict[str, Any] = cloned(saved)
    if core.schema.stock:
        cls, defaults = type(core.optimizer), core.optimizer.defaults
        stand_in, options["params"] = object.__new__(cls), []
        stand_in.__setstate__({"defaults": {}, "state": {}, "param_groups": [options]})
        del options["params"]
        if lacking := sorted(defaults.keys() - options.keys() - {"differentiable"}):
            raise InvalidValueError(
                f"A saved group lacks the options {lacking}, so it is damaged or not from "
                f"{cls.__name__}. Build the kind of optimizer that saved it."
            )
    return options


def commit(core: Core, checkpoint: Checkpoint, fit: Fit, drafts: list[Draft]) -> None:
    """Groups that keep their name keep their dict, their list and their `Group`."""
    registry, table, metadata = core.registry, core.registry.groups, checkpoint.metadata
    tensors = [tensor for group in drafts for tensor in group.members]
    slots = registry.slots_of(tensors)
    membership.forget(core, np.setdiff1d(registry.everything(), slots))
    if (new := slots == 0).any():
        slots[new] = registry.enrol(list(compress(tensors, new.tolist())), {})
        registry.survey()
    if checkpoint.named and not table.named:
        _adopt_names(core, checkpoint, fit)

    first = 0
    for record, group in zip(_records_for(core, drafts, checkpoint), drafts, strict=True):
        members = slots[first : first + len(group.members)]
        first += len(members)
        record.params[:] = group.members
        record.options.clear()
        record.options.update(params=record.params, **group.options)
        if table.named:
            record.options["param_names"] = registry.listed_names(members)
        record.start, record.label = group.start, group.label or record.label
        registry.renumber(members, record)
    core.optimizer.param_groups[:] = [record.options for record in table.records]
    admission.welcome(core, slots[new])

    template = None
    if metadata is not None:
        table.labels_issued, table.last_start = metadata.labels_issued, cloned(metadata.last_start)
        registry.names.departed.update(metadata.departed)
        registry.membership_changed |= metadata.membership_changed
        template = to_plain(metadata.last_removed)
    core.schedules.rebuild([group.ancestor for group in drafts], template)


def _records_for(core: Core, drafts: list[Draft], checkpoint: Checkpoint) -> list[GroupRecord]:
    table = core.registry.groups
    # LBFGS holds on to the list of its one group, whatever that is called.
    in_place = checkpoint.metadata is None or core.schema.couples_tensors
    spare = {i if in_place else record.name: record for i, record in enumerate(table.records)}
    records = [
        spare.pop(i if in_place else group.name, GroupRecord({}, {}, group.label))
        for i, group in enumerate(drafts)
    ]
    for record in set(table.records).difference(records):
        record.params.clear()
        record.size = 0
        table.dismiss(record)
    for record in records:
        if not record.key:
            table.enrol(record)
    table.records = records
    return records


def _adopt_names(core: Core, checkpoint: Checkpoint, fit: Fit) -> None:
    """As in torch, loading groups that carry names makes the optimizer's carry them too."""
    registry, metadata = core.registry, checkpoint.metadata
    registry.groups.named = True
    if checkpoint.names is not None:
        for position in sorted(fit.members.keys() - set(metadata.generated if metadata else ())):
            slot = registry.slot_of(fit.members[position])
            if slot not in registry.names.given and slot not in registry.names.last_seen:
                serial = int(registry.columns.serial[slot])
                registry.names.give(slot, checkpoint.names[position], serial)
