"""Choosing the group that tensors go to, and making it if need be."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from optimgr._columns import Ints, split_by
from optimgr._errors import InvalidValueError
from optimgr._operations import options as opts
from optimgr._operations.core import Core
from optimgr._registry.groups import Group, GroupRecord
from optimgr._schedules import Seat

GroupRef: TypeAlias = str | int | Group

_DRIFTING = {"lr", "betas", "momentum"}  # The options that schedulers change.
_OTHER_GROUP = "Leave the option out to take the group's, or name another group."


class Placement:
    """Drafts the groups that one call needs. Nothing changes before `commit`."""

    def __init__(self, core: Core) -> None:
        self._core, self._groups = core, core.registry.groups
        self._drafts: dict[GroupRecord, Seat] = {}

    def for_new(self, group: GroupRef | None, given: Mapping[str, Any]) -> GroupRecord:
        """The group for tensors that were not managed."""
        core, records = self._core, self._groups.records
        if existing := self._existing(group, given):
            return existing
        if group is None and not given and records:
            return records[0]
        first = opts.starting_options(core, records[0]) if records else self._groups.last_start
        wanted = {**opts.own_options(core, first or core.optimizer.defaults), **given}
        if group is None:
            rest = {**wanted, "lr": None}
            for record in (*records, *self._drafts):
                # The base rate is the costly part to look up, so it is compared last.
                if (
                    opts.same({**record.start, "lr": None}, rest)
                    and all(
                        opts.same(given[k], record.options[k]) for k in given.keys() - _DRIFTING
                    )
                    and opts.same(opts.starting_options(core, record), wanted)
                ):
                    return record
        opts.check_values(core, given, wanted)
        return self.draft(wanted, _name(group))

    def for_moved(
        self, slots: Ints, group: GroupRef | None, given: Mapping[str, Any]
    ) -> list[tuple[GroupRecord, Ints]]:
        """The groups for managed tensors: one for each kind of group that they come from."""
        if existing := self._existing(group, given):
            return [(existing, slots)]
        if group is None and not given:
            return []
        sources = [
            (self._groups.records.index(self._groups.by_key[key]), slots[picked])
            for key, picked in split_by(self._core.registry.columns.group[slots])
        ]
        return [
            (self._variant(position, _name(group), given), members)
            for position, members in sorted(sources, key=lambda source: source[0])
        ]

    def draft(self, start: dict[str, Any], name: str | None) -> GroupRecord:
        options = {"params": [], **start, **({} if name is None else {"name": name})}
        record = GroupRecord(options, opts.own_options(self._core, start))
        self._drafts[record] = self._core.schedules.seat(options)
        return record

    def let_subclass_prepare(self, record: GroupRecord, tensors: list[Tensor]) -> None:
        """Show a new group to an `add_param_group` of the optimizer's own, which may set it up."""
        optimizer = self._core.optimizer
        if (
            record in self._drafts
            and type(optimizer).add_param_group is not Optimizer.add_param_group
        ):
            members = [("", tensor) for tensor in tensors] if self._groups.named else tensors
            type(optimizer).add_param_group(optimizer, {**record.options, "params": members})
            record.options.update(optimizer.param_groups.pop(), params=[])
            record.options.pop("param_names", None)

    def commit(self) -> None:
        for record, seat in self._drafts.items():
            record.params = record.options["params"]
            if self._groups.named:
                record.options["param_names"] = []
            self._core.optimizer.param_groups.append(record.options)
            self._groups.enrol(record)
            self._core.schedules.admit(seat)

    def _existing(self, group: GroupRef | None, given: Mapping[str, Any]) -> GroupRecord | None:
        opts.check_known(self._core, given)
        if group is None:
            return None
        record = self._by_name(name) if (name := _name(group)) else self._groups.find(group)
        if record is not None:
            opts.check_agrees(self._core, record, given, _OTHER_GROUP)
        return record

    def _by_name(self, name: str) -> GroupRecord | None:
        drafted = next((record for record in self._drafts if record.name == name), None)
        return drafted or self._groups.by_name(name)

    def _variant(self, position: int, name: str | None, given: Mapping[str, Any]) -> GroupRecord:
        """A group like the one at `position`, but for `given`."""
        core, source = self._core, self._groups.records[position]
        start = {**opts.own_options(core, opts.starting_options(core, source)), **given}
        options = {"params": [], **opts.own_options(core, source.options), **given}
        opts.check_values(core, given, options)
        keep_rate = "lr" not in given
        seat = core.schedules.seat(
            options, like=position if keep_rate else None, keep_rate=keep_rate
        )
        ancestors = {record: held.ancestor for record, held in self._drafts.items()}
        if name is None:
            ancestors |= zip(self._groups.records, core.schedules.lineage(), strict=True)
        for record in (source, *ancestors):
            if (
                record in ancestors
                and opts.same(
                    opts.own_options(core, record.options), opts.own_options(core, options)
                )
                and opts.same(opts.starting_options(core, record), start)
                and core.schedules.are_alike(ancestors[record], seat.ancestor)
            ):
                return record
        if name is not None:
            suffixes = (f".{number}" if number else "" for number in range(2**31))
            options["name"] = next(name + s for s in suffixes if self._by_name(name + s) is None)
        record = GroupRecord(options, opts.own_options(core, start))
        self._drafts[record] = seat
        return record


def _name(group: GroupRef | None) -> str | None:
    if not isinstance(group, str):
        return None
    if not (name := group.removeprefix("group:")):
        raise InvalidValueError("A group's name cannot be empty. Leave group= out instead.")
    return name
