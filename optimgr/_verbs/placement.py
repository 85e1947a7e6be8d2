"""Choosing the group that tensors go to, and making it if need be."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import count, filterfalse
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr._columns import Ints
from optimgr._edit import Edit
from optimgr._errors import InvalidValueError, warn
from optimgr._schedules import Share
from optimgr._table import Group, GroupRecord, ParamTable, groups, options as opts
from optimgr._verbs.targets import records_of

GroupRef: TypeAlias = str | int | Group
Options: TypeAlias = Mapping[str, Any]

_DRIFTING = {"lr", "betas", "momentum"}  # The options that schedulers change.
_OTHER_GROUP = "Leave the option out to take the group's, or name another group."


class Placement:
    """Drafts the groups that one call needs in one optimizer. Nothing changes until `open`."""

    def __init__(self, edit: Edit) -> None:
        self._edit, self._table, self._groups = edit, edit.table, edit.table.groups
        self.drafts: dict[GroupRecord, Share] = {}

    def for_new(self, group: GroupRef | None, given: Options) -> GroupRecord:
        """The group for tensors that were not managed."""
        table, records = self._table, self._groups.records
        if group is None and not given and records:
            return records[0]
        given = self._checked(given)
        if existing := self._existing(group, given):
            return existing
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
        return self.draft(wanted, name_in(group))

    def for_moved(
        self, slots: Ints, group: GroupRef | None, given: Options, *, by_kind: bool
    ) -> list[tuple[GroupRecord, Ints]]:
        """The groups for managed tensors: one for each kind of group that they come from.

        `by_kind`, a name that is taken stands for its whole `family`.
        """
        given = self._checked(given)
        if by_kind and (family := self.family(group)):
            sources = self._table.by_group(slots)
            return [(self._nearest(family, source, given), members) for source, members in sources]
        if existing := self._existing(group, given):
            return [(existing, slots)]
        if group is None and not given:
            return []
        table, name, moves = self._table, name_in(group), []
        lineage, known = table.schedules.lineage(), _Catalogue(table)
        for record in self._groups.records if name is None else ():
            known.first_like(record, lineage[record.position])
        taken = {record.name for record in (*records_of(self._edit.tables), *self._edit.opened)}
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

    def family(self, group: GroupRef | None) -> list[GroupRecord]:
        """This optimizer's among `NAME`, `NAME.1`, ..., if any optimizer has the first."""
        name, records = name_in(group), records_of(self._edit.tables)
        if name is None or all(record.name != name for record in records):
            return []
        self._groups.by_name(name)
        is_kin = re.compile(rf"{re.escape(name)}(\.\d+)?").fullmatch
        kin = (record for record in self._groups.records if is_kin(record.name))
        return sorted(kin, key=lambda record: record.name != name)

    def draft(self, start: dict[str, Any], name: str | None) -> GroupRecord:
        options = {"params": [], **start, **({} if name is None else {"name": name})}
        record = GroupRecord(options, self._own(start))
        self.drafts[record] = self._table.schedules.share_for(options)
        return record

    def take_in(
        self, to: GroupRecord, new: list[Tensor], names: Any, frozen: bool | None = None
    ) -> None:
        """Open the drafts and add checked tensors."""
        if self.drafts:
            self.set_up(to, new)
            self.open()
        self._edit.add(new, to, names, frozen)

    def set_up(self, to: GroupRecord, new: list[Tensor]) -> None:
        """Let a subclass go over a drafted group, as it does in its `add_param_group`."""
        optimizer, is_draft = self._table.optimizer, not (to.key or to in self._edit.opened)
        if is_draft:
            self._table.nest.check_reached(groups=True)
        if is_draft and type(optimizer).add_param_group is not Optimizer.add_param_group:
            members = [("", tensor) for tensor in new] if self._groups.named else new
            try:
                type(optimizer).add_param_group(optimizer, {**to.options, "params": members})
                to.options.update(optimizer.param_groups[-1], params=[])
                to.options.pop("param_names", None)
            finally:
                del optimizer.param_groups[len(self._groups.records) :]
                self._table.nest.share_groups()

    def open(self) -> None:
        opened = set(self._edit.opened)
        self._edit.open_groups({k: share for k, share in self.drafts.items() if k not in opened})

    def _checked(self, given: Options) -> Options:
        """A number becomes a tensor where the groups keep one, which the step may rely on."""
        opts.check_known(self._table, given)
        first = next((record.options for record in self._groups.records), self._groups.last_start)
        numbers = (key for key, value in given.items() if type(value) in (int, float))
        held = (key for key in numbers if isinstance(first.get(key), Tensor))
        return {**given, **{key: torch.full_like(first[key], given[key]) for key in held}}

    def _nearest(
        self, family: list[GroupRecord], source: GroupRecord, given: Options
    ) -> GroupRecord:
        """Where a call like the one that made the family would put the members of `source`."""
        start, defaults = source.start, self._table.optimizer.defaults
        keys = (start.keys() & defaults.keys()) - given.keys() - self._groups.state_keys - {"lr"}

        def changes(record: GroupRecord) -> list[str]:
            return sorted(key for key in keys if not opts.same(start[key], record.start.get(key)))

        def distance(record: GroupRecord) -> tuple[int, bool]:
            return len(changes(record)), not opts.same(start.get("lr"), record.start.get("lr"))

        fitting = [r for r in family if opts.disagreement(self._table, r, given) is None]
        record = source if source in fitting else min(fitting or family[:1], key=distance)
        opts.check_agrees(self._table, record, given, lambda: _OTHER_GROUP)
        if given and (changed := changes(record)):
            told = ", ".join(f"{k} from {start[k]} to {record.start.get(k)}" for k in changed)
            self._edit.then(
                warn,
                f"Joining group {record.name!r} from {source.name!r} also changes {told}. To keep "
                "that as it was, name a new group. To change it, pass it as an option.",
            )
        return record

    def _own(self, options: Options) -> dict[str, Any]:
        return opts.own_options(self._table.optimizer.defaults, options)

    def _existing(self, group: GroupRef | None, given: Options) -> GroupRecord | None:
        if group is None:
            return None
        if name := name_in(group):
            drafted = next((record for record in self.drafts if record.name == name), None)
            record = drafted or self._groups.by_name(name)
        else:
            record = groups.find(records_of(self._edit.tables), group)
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


def name_in(group: GroupRef | None) -> str | None:
    if not isinstance(group, str):
        return None
    if not (name := group.removeprefix("group:")):
        raise InvalidValueError("A group's name cannot be empty. Leave group= out instead.")
    return name
