"""Choosing the group that tensors go to, and making it if need be."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import count, filterfalse
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from optimgr._columns import Ints
from optimgr._edit import Edit
from optimgr._errors import InvalidValueError
from optimgr._schedules import Share
from optimgr._table import Group, GroupRecord, ParamTable, options as opts

GroupRef: TypeAlias = str | int | Group
Options: TypeAlias = Mapping[str, Any]

_DRIFTING = {"lr", "betas", "momentum"}  # The options that schedulers change.
_OTHER_GROUP = "Leave the option out to take the group's, or name another group."


class Placement:
    """Drafts the groups that one call needs. Nothing changes until an edit opens the `drafts`."""

    def __init__(self, table: ParamTable) -> None:
        self._table, self._groups = table, table.groups
        self.drafts: dict[GroupRecord, Share] = {}

    def for_new(self, group: GroupRef | None, given: Options) -> GroupRecord:
        """The group for tensors that were not managed."""
        table, records = self._table, self._groups.records
        if existing := self._existing(group, given):
            return existing
        if group is None and not given and records:
            return records[0]
        first = opts.starting_options(table, records[0]) if records else self._groups.last_start
        wanted = {**self._own(first or table.optimizer.defaults), **given}
        rest, steady = {**wanted, "lr": None}, given.keys() - _DRIFTING
        for record in (*records, *self.drafts) if group is None else ():
            # The base rate is the costly part to look up, so it is compared last.
            alike = opts.same({**record.start, "lr": None}, rest)
            alike = alike and all(opts.same(given[key], record.options[key]) for key in steady)
            if alike and opts.same(opts.starting_options(table, record), wanted):
                return record
        opts.check_values(table, given, wanted)
        return self.draft(wanted, _name(group))

    def for_moved(
        self, slots: Ints, group: GroupRef | None, given: Options
    ) -> list[tuple[GroupRecord, Ints]]:
        """The groups for managed tensors: one for each kind of group that they come from."""
        if existing := self._existing(group, given):
            return [(existing, slots)]
        if group is None and not given:
            return []
        table, name, moves = self._table, _name(group), []
        lineage, known = table.schedules.lineage(), _Catalogue(table)
        for record in self._groups.records if name is None else ():
            known.first_like(record, lineage[record.position])
        taken = {record.name for record in self._groups.records}
        names = filterfalse(taken.__contains__, (f"{name}.{n}" if n else name for n in count()))
        for source, members in sorted(table.by_group(slots), key=lambda part: part[0].position):
            draft, share = self._variant(source, given)
            if (record := known.first_like(draft, share.ancestor)) is draft:
                draft.options.update({} if name is None else {"name": next(names)})
                self.drafts[draft] = share
            elif name is None and record is known.first_like(source, lineage[source.position]):
                record = source
            moves.append((record, members))
        return moves

    def draft(self, start: dict[str, Any], name: str | None) -> GroupRecord:
        options = {"params": [], **start, **({} if name is None else {"name": name})}
        record = GroupRecord(options, self._own(start))
        self.drafts[record] = self._table.schedules.share_for(options)
        return record

    def take_in(
        self, edit: Edit, to: GroupRecord, new: list[Tensor], names: Any, frozen: bool | None = None
    ) -> None:
        """Open the drafts and add checked tensors. A subclass may first set their group up."""
        optimizer = self._table.optimizer
        if not to.key and type(optimizer).add_param_group is not Optimizer.add_param_group:
            members = [("", tensor) for tensor in new] if self._groups.named else new
            try:
                type(optimizer).add_param_group(optimizer, {**to.options, "params": members})
                to.options.update(optimizer.param_groups[-1], params=[])
                to.options.pop("param_names", None)
            finally:
                del optimizer.param_groups[len(self._groups.records) :]
        edit.open_groups(self.drafts)
        edit.add(new, to, names, frozen)

    def _own(self, options: Options) -> dict[str, Any]:
        return opts.own_options(self._table.optimizer.defaults, options)

    def _existing(self, group: GroupRef | None, given: Options) -> GroupRecord | None:
        opts.check_known(self._table, given)
        if group is None:
            return None
        if name := _name(group):
            drafted = next((record for record in self.drafts if record.name == name), None)
            record = drafted or self._groups.by_name(name)
        else:
            record = self._groups.find(group)
        if record is not None:
            opts.check_agrees(self._table, record, given, lambda: _OTHER_GROUP)
        return record

    def _variant(self, source: GroupRecord, given: Options) -> tuple[GroupRecord, Share]:
        """A group like `source`, but for `given`."""
        table, keep_rate = self._table, "lr" not in given
        start = self._own({**opts.starting_options(table, source), **given})
        options = {"params": [], **self._own(source.options), **given}
        opts.check_values(table, given, options)
        like = source.position if keep_rate else None
        share = table.schedules.share_for(options, like=like, keep_rate=keep_rate)
        return GroupRecord(options, start), share


class _Catalogue:
    """Finds the groups that train as a given one does, without comparing it with each."""

    def __init__(self, table: ParamTable) -> None:
        self._table, self._shelves = table, defaultdict[Any, list[tuple[GroupRecord, Any]]](list)

    def first_like(self, record: GroupRecord, ancestor: int) -> GroupRecord:
        """Among those that it was asked about so far, and `record` itself."""
        table = self._table
        present = opts.own_options(table.optimizer.defaults, record.options)
        traits = present, opts.starting_options(table, record)
        functions, number = table.schedules.functions_of(ancestor), round(opts.likeness(traits))
        for near in (number, number - 1, number + 1):
            for other, theirs in self._shelves.get((functions, near), ()):
                if opts.same(theirs, traits):
                    return other
        self._shelves[functions, number].append((record, traits))
        return record


def _name(group: GroupRef | None) -> str | None:
    if not isinstance(group, str):
        return None
    if not (name := group.removeprefix("group:")):
        raise InvalidValueError("A group's name cannot be empty. Leave group= out instead.")
    return name
