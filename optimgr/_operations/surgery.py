"""Following what was done to the wrapped optimizer behind the manager's back."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError, InvalidValueError
from optimgr._operations import admission
from optimgr._operations import options as opts
from optimgr._operations.core import Core
from optimgr._registry.groups import METADATA_KEY, GroupRecord


def catch_up(core: Core, *, groups: bool = True) -> Core:
    """The start of every call. It costs one look at each group unless something was edited."""
    if core.unwrapped:
        raise ConflictError(
            "This manager was unwrapped. Use the optimizer that unwrap() returned, or wrap it anew."
        )
    adopted = core.store.catch_up()
    if groups and not core.registry.groups.mirrors(core.optimizer.param_groups):
        follow_groups(core)
    if adopted:
        core.store.pack(core.registry.everything(), even_if_observed=True)
    return core


def listed_tensors(core: Core) -> dict[int, Tensor]:
    """What `param_groups` holds now, by id. It refuses what no manager could keep right."""
    listed: dict[int, Tensor] = {}
    for group in core.optimizer.param_groups:
        for tensor in group["params"]:
            if type(tensor) is not Tensor:
                admission.check_initialised(core, tensor)
            if id(tensor) in listed:
                raise InvalidValueError(
                    f"param_groups lists {core.registry.describe(tensor)} twice, so torch would "
                    "step it twice. List each parameter once."
                )
            listed[id(tensor)] = tensor
    return listed


def follow_groups(core: Core) -> None:
    """Make the registry say what `param_groups` says. As in torch, state stays where it is."""
    registry, groups = core.registry, core.optimizer.param_groups
    for group in groups:
        if not isinstance(group["params"], list):
            members = group["params"]
            group["params"] = [members] if isinstance(members, Tensor) else list(members)
    tensors = list(listed_tensors(core).values())
    slots = registry.slots_of(tensors)
    gone = np.setdiff1d(registry.everything(), slots)
    if len(gone):
        admission.let_go(core, gone)
        core.store.disown(gone)
        registry.evict(gone)
    records = _follow_records(core)
    new = slots == 0
    if new.any():
        slots[new] = registry.enrol(list(compress(tensors, new.tolist())), _param_names(groups))
    start = 0
    for record in records:
        members = slots[start : start + len(record.options["params"])]
        start += len(members)
        registry.renumber(members, record)
        if registry.groups.named and len(record.options.get("param_names", ())) != len(members):
            record.options["param_names"] = registry.listed_names(members)
    admission.welcome(core, slots[new])


def _follow_records(core: Core) -> list[GroupRecord]:
    """Match dicts to records by identity, else by their lists, which outlast a load."""
    table, groups = core.registry.groups, core.optimizer.param_groups
    previous, wrapping = list(table.records), not table.labels_issued
    unmatched = dict(enumerate(previous))
    positions = {id(r.params): i for i, r in unmatched.items()}
    positions |= {id(r.options): i for i, r in unmatched.items()}
    origins: list[int | None] = []
    for group in groups:
        origin = positions.get(id(group), positions.get(id(group["params"]), -1))
        origins.append(origin if unmatched.pop(origin, None) else None)
    for record in unmatched.values():
        table.last_start = record.start
        table.dismiss(record)
    before, records = [record.options for record in previous], []
    for group, kept in zip(groups, origins, strict=True):
        group.pop(METADATA_KEY, None)
        if kept is None:
            for key, default in opts.own_options(core, core.optimizer.defaults).items():
                group.setdefault(key, default)
            table.enrol(record := GroupRecord(group, opts.own_options(core, group)))
        else:
            record = previous[kept]
            record.options = group
        records.append(record)
    table.records = records
    table.named = any("param_names" in group for group in groups) if groups else table.named
    if not wrapping:
        core.schedules.realign(before, origins)
    return records


def _param_names(groups: list[dict[str, Any]]) -> Mapping[int, str]:
    return {
        id(tensor): name
        for group in groups
        if len(group.get("param_names", ())) == len(group["params"])
        for tensor, name in zip(group["params"], group.get("param_names", ()), strict=True)
    }


def roster(core: Core) -> tuple[Ints, list[Tensor]]:
    """All slots and tensors in order. Unlike `catch_up`, it notices a member swapped in place."""
    while (found := core.registry.roster(core.store.probe)) is None:
        follow_groups(core)
    return found
