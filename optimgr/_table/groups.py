"""The wrapped optimizer's parameter groups, with an identity that outlasts their dicts."""

import weakref
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator, MutableMapping
from itertools import count, filterfalse
from typing import Any

import attrs
import numpy as np
from torch import Tensor

from optimgr import _errors as errors
from optimgr._formats import GROUP

MEMBER_KEYS = ("params", "param_names")
METADATA_KEY = "optimgr"  # In checkpoints only. In a live group it is left over from a stock load.
_MOST_DELETIONS = 256  # Each shifts half the list; beyond this many, one pass over it is faster.


@attrs.define(eq=False)
class GroupRecord:
    """`options` is the dict in `param_groups`, which `load_state_dict` swaps for another.

    A member's `place` is its index in `params` as if nothing had been removed. `gaps` lists the
    places that were, so a removal renumbers nobody.
    """

    options: dict[str, Any]
    start: dict[str, Any]  # The options it began with.
    label: str = ""  # Its name where `options` has none.
    key: int = 0  # Its value in the group column; 0 while it is not in the optimizer.
    params: list[Tensor] = attrs.Factory(list)
    size: int = 0
    gaps: "array[int]" = attrs.Factory(lambda: array("q"))
    position: int = 0  # In `param_groups`.
    seen_as: "weakref.ref[Group] | None" = None

    @property
    def handle(self) -> "Group":
        """The same one for as long as anyone holds it."""
        return (self.seen_as and self.seen_as()) or Group(self)

    @property
    def name(self) -> str:
        return self.label if (name := self.options.get("name")) is None else str(name)

    def move_into(self, options: dict[str, Any]) -> None:
        """For one that is not in the optimizer yet."""
        options.pop("param_names", None)
        options.update(self.options)
        self.options = options

    def index(self, place: int) -> int:
        return place - bisect_left(self.gaps, place)

    def append(self, tensors: list[Tensor], names: list[str] | None) -> int:
        """Returns the place of the first."""
        place = self.size + len(self.gaps)
        self.params += tensors
        self.size += len(tensors)
        if names is not None:
            self.options.setdefault("param_names", []).extend(names)
        return place

    def withdraw(self, places: list[int], probe: Any | None) -> None:
        indices = sorted(map(self.index, places))
        for members in filter(None, map(self.options.get, MEMBER_KEYS)):
            _delete(members, indices, probe if len(members) == self.size else None)
        self.size -= len(places)
        if len(places) > _MOST_DELETIONS:
            self.gaps = array("q", sorted([*self.gaps, *places]))
        for place in places if len(places) <= _MOST_DELETIONS else ():
            insort(self.gaps, place)


def _delete(members: list[Any], indices: list[int], probe: Any | None) -> None:
    """Delete at rising indices, in the quickest way there is."""
    if probe and len(indices) > 1 and type(members) is list:
        probe.delete(members, indices)
    elif len(indices) <= _MOST_DELETIONS:
        for index in reversed(indices):
            del members[index]
    else:
        members[:] = map(members.__getitem__, np.delete(np.arange(len(members)), indices).tolist())


class Group:
    """A live view of one parameter group. It stays valid as other groups come and go."""

    __module__ = "optimgr"

    def __init__(self, record: GroupRecord) -> None:
        self._record, record.seen_as = record, weakref.ref(self)

    def __getstate__(self) -> dict[str, Any]:
        record = self._record
        return GROUP.pickle({key: getattr(record, key) for key in ("options", "start", "label")})

    def __setstate__(self, state: Any) -> None:
        fields = GROUP.unpickle(state)
        Group.__init__(self, GroupRecord(**fields, params=fields["options"]["params"]))

    def __copy__(self) -> "Group":
        return self

    @property
    def name(self) -> str:
        """The group's `"name"` key, else a stable `group0`, `group1`, ..."""
        return self._record.name

    @property
    def params(self) -> tuple[Tensor, ...]:
        """The present members, in order."""
        members = self._record.options["params"]
        return tuple(getattr(members, "everyone", members))

    @property
    def options(self) -> MutableMapping[str, Any]:
        """Every key of the group but its members. Writing here is writing to `param_groups`."""
        return _Options(self._record)

    def __repr__(self) -> str:
        return f"<Group {self.name!r} of {self._record.size} tensors>"


class _Options(MutableMapping[str, Any]):
    def __init__(self, record: GroupRecord) -> None:
        self._record = record

    def __getitem__(self, key: str) -> Any:
        return self._record.options[self._checked(key)]

    def __setitem__(self, key: str, value: Any) -> None:
        self._record.options[self._checked(key)] = value

    def __delitem__(self, key: str) -> None:
        del self._record.options[self._checked(key)]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._record.options if key not in MEMBER_KEYS)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    @staticmethod
    def _checked(key: str) -> str:
        if key in MEMBER_KEYS:
            raise errors.UnknownNameError(f"{key!r} is no option. Use add, remove or move.")
        return key


class Groups:
    """The records in the order of `param_groups`."""

    def __init__(self) -> None:
        self.records: list[GroupRecord] = []
        self.by_key: dict[int, GroupRecord] = {}
        self.named = False  # Whether groups carry torch's "param_names".
        self.last_start: dict[str, Any] = {}  # Of the last one removed: the template if none stays.
        self.labels_issued = 0
        self.among = weakref.WeakSet([self])  # Those of all of its manager's optimizers.
        self.state_keys: set[Any] = set()  # Of the options that are in truth state.
        self.came_trained = False  # Whether the optimizer had state when it was wrapped.

    def mirrors(self, param_groups: list[dict[str, Any]]) -> bool:
        """Whether dicts, lists and their lengths are as recorded. It looks at no member."""
        for group, record in zip(param_groups, self.records, strict=False):
            is_same = group is record.options and group["params"] is record.params
            if not is_same or len(record.params) != record.size:
                return False
        return len(param_groups) == len(self.records)

    def keep(self, records: list[GroupRecord]) -> None:
        """Make these the records. One that is new gets a key, and a label if it has none."""
        for record in set(self.records).difference(records):
            del self.by_key[record.key]
            record.key = 0
        # Keys stay small, because they index the table of options that a kernel reads.
        keys = filterfalse(self.by_key.__contains__, count(1))
        names = {record.name for each in self.among for record in each.by_key.values()}
        for position, record in enumerate(records):
            record.position = position
            if not record.key:
                record.key, record.label = next(keys), record.label or self._new_label(names)
                self.by_key[record.key] = record
                names.add(record.name)
        self.records = records

    def recall(self, groups: list[Group], facts: dict[str, Any]) -> None:
        """Take the records of unpickled groups."""
        vars(self).update(facts, state_keys=set(facts["state_keys"]))
        self.keep([group._record for group in groups])

    def by_name(self, name: str) -> GroupRecord | None:
        return by_name(self.records, name)

    def _new_label(self, taken: set[str]) -> str:
        self.labels_issued = max(each.labels_issued for each in self.among)
        while True:
            label, self.labels_issued = f"group{self.labels_issued}", self.labels_issued + 1
            if label not in taken:
                return label


def by_name(records: list[GroupRecord], name: str) -> GroupRecord | None:
    found = [record for record in records if record.name == name]
    if len(found) > 1:
        raise errors.InvalidValueError(
            f"{len(found)} groups are named {name!r}. Pass a position or a Group instead."
        )
    return found[0] if found else None


def find(records: list[GroupRecord], group: "str | int | Group") -> GroupRecord:
    if isinstance(group, Group):
        if group._record in records:
            return group._record
        raise errors.UnknownNameError(
            f"Group {group.name!r} was removed or belongs to another manager. "
            "Take one from manager.groups."
        )
    if isinstance(group, str):
        if record := by_name(records, group) or by_name(records, group.removeprefix("group:")):
            return record
        names = [record.name for record in records]
        hint = errors.suggest(group, names) or f" The groups are {names[:10]}."
        raise errors.UnknownNameError(f"There is no group named {group!r}.{hint}")
    if not isinstance(group, int) or isinstance(group, bool):
        raise errors.InvalidTypeError(f"A group is a name, a position or a Group, not {group!r}.")
    if not -(size := len(records)) <= group < size:
        raise errors.OutOfRangeError(f"There is no group {group}: there are {size}.")
    return records[group]
