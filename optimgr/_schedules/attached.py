"""The attached schedulers of one optimizer, kept in step with its groups."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR
from torch.optim.swa_utils import SWALR

from optimgr._errors import ConflictError, warn
from optimgr._schedules import discovery, foreign, lists
from optimgr._schedules.joining import follow, in_charge, join
from optimgr._schedules.lists import (
    Column,
    Group,
    Kind,
    Rate,
    Scheduler,
    Share,
    family,
    options_of,
    unshared,
)

_WRITERS: dict[str, tuple[type, ...]] = {
    "initial_lr": (object,),
    "max_lr": (OneCycleLR,),
    "max_momentum": (OneCycleLR, CyclicLR),
    "swa_lr": (SWALR,),
}


class Schedules:
    """Edits the per-group lists of attached schedulers as groups are added and removed.

    The *original* groups are those present when the first scheduler is attached. Every later
    group descends from one of them, which is how a checkpoint finds its functions again.

    Schedulers refer to the optimizer, whose hooks lead here, so both are held weakly.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer: Any = weakref.ref(optimizer)
        self.among = [self]  # Those of all the optimizers that its manager has.
        self._attached: list[weakref.ref[Scheduler]] = []
        self._lists: list[Column] = []
        self._lineage = list(range(len(optimizer.param_groups)))
        self._originals: dict[int, Share] = {}
        self._retired: Share | None = None
        self._retired_at: list[int] | None = None
        self._warned = False
        self._awaited: Callable[[], object] = lambda: None

    def attaching(self, root: Scheduler, *, spanning: bool) -> Callable[[], None]:
        """Check, and return what attaches it. One that is `spanning` schedules all `among`."""
        if root in (known := family(self.roots)):
            return lambda: None
        if not (count := len(self._groups)):
            raise ConflictError(
                f"{type(root).__name__} cannot be attached while the optimizer has no group to "
                "take its functions and bounds from. Add a group, then build the scheduler."
            )
        members, total = family([root]), count + (sum(self._around()) if spanning else 0)
        new = [each for each in members if each not in known]
        columns = [column for each in new for column in discovery.columns_of(each, total)]
        for column in columns:
            if len(column.read()) != total and column.kind is not Kind.PASSING:
                raise ConflictError(
                    f"{type(column.scheduler).__name__}.{column.name} has {len(column.read())} "
                    f"entries for {total} groups: the groups changed after it was built. Attach "
                    "it before changing them, or build it again."
                )

        def commit() -> None:
            if not (self.roots or root is self._awaited()):
                self._lineage = list(range(count))
            roots = [each for each in self.roots if each not in members]
            self._attached = list(map(weakref.ref, [*roots, root]))
            self._lists += [
                attrs.evolve(c, around=self._around) if spanning else c for c in columns
            ]
            self._record_originals()

        return commit

    def detach(self, root: object, *, may_return: bool = False) -> None:
        """For one that is no longer stepped, and so has no say in the rates of new groups.

        If it `may_return`, the groups keep their descent when it does.
        """
        if may_return:
            self._awaited = weakref.ref(root)
        self._attached = [held for held in self._attached if held() is not root]
        staying = family(self.roots)
        self._lists = [column for column in self._lists if column.scheduler in staying]
        for share in filter(None, [*self._originals.values(), self._retired]):
            for column in share.entries.keys() - set(self._lists):
                del share.entries[column]

    def _around(self) -> tuple[int, int]:
        """How many groups the schedulers know of in the optimizers before this one, and after."""
        counts, at = [len(each._lineage) for each in self.among], self.among.index(self)
        return sum(counts[:at]), sum(counts[at + 1 :])

    def lists_loaded_early(self, groups: int) -> list[tuple[Column, Sequence[Any]]]:
        """The spanning lists that fit so many `groups` in all, which `rebuild` cannot tell."""
        spanning = (c for c in self._columns if c.around and c.kind is not Kind.FUNCTION)
        whole = (attrs.evolve(column, around=None) for column in spanning)
        return [(column, column.read()) for column in whole if len(column.read()) == groups]

    def base_rate(self, position: int) -> Rate | None:
        """The base rate of a group (its peak, if it has one), or None if nothing records it."""
        return cast("Rate | None", unshared(self._share_at(position).base))

    def share_for(self, group: Group, *, like: int | None = None, keep_rate: bool = False) -> Share:
        """Write the present rate, momentum and marks into a group that is about to be added.

        Nothing else changes until `admit`. The group's `lr` is taken as its base. Its template is
        group `like`, else the first with a non-zero base. With `keep_rate` it continues the rate
        and schedule of group `like` instead. See `forecast` for what this costs.
        """
        if like is not None and keep_rate:
            return follow(self.roots, group, self._share_at(like))
        positions = range(len(self._groups))
        candidates = positions if like is None else [like, *positions]
        return self._join(group, map(self._share_at, candidates), given={})

    def admit(self, shares: list[Share]) -> None:
        """Extend the lists for the groups that have just been appended."""
        for column in self._columns:
            column.write([*column.read(), *(share.entries[column] for share in shares)])
        self._lineage += [share.ancestor for share in shares]
        self._warn_of_strangers(self._groups[: -len(shares)])

    def retire(self, position: int) -> None:
        """Shorten the lists for the group that is about to be deleted."""
        self._warn_of_strangers(self._groups)
        self._remember(self._share_at(position))
        for column in self._columns:
            column.write(entry for i, entry in enumerate(column.read()) if i != position)
        del self._lineage[position]

    def realign(self, previous: list[Group], origins: list[int | None]) -> None:
        """After an edit by hand. `origins` has each group's position in `previous`, or None."""
        if origins == list(range(len(previous))):
            return
        resized = len(origins) != len(previous)
        mended = [c for c in self._columns if resized and len(c.read()) == len(origins)]
        unmended = [c for c in self._columns if c not in mended]

        def given(position: int) -> dict[Column, Any]:
            return {c: c.read()[position] for c in mended if c.kind is not Kind.PRESENT}

        before = [self._share_of(group, index, unmended) for index, group in enumerate(previous)]
        kept = {i: before[origin] for i, origin in enumerate(origins) if origin is not None}
        for i, was in kept.items():
            kept[i] = Share(was.ancestor, self._options(self._groups[i]), was.entries | given(i))
        if before and not kept:
            self._remember(before[-1])
        shares = [
            kept.get(position) or self._join(group, kept.values(), given=given(position))
            for position, group in enumerate(self._groups)
        ]
        for column in self._columns:
            if column in unmended:
                column.write(share.entries[column] for share in shares)
            elif column.kind is Kind.PRESENT:
                column.write(unshared(group["lr"]) for group in self._groups)
        self._lineage = [share.ancestor for share in shares]
        self._warn_of_strangers(previous)

    def lineage(self) -> list[int]:
        """For each group, the original one from which its functions and bounds descend."""
        return list(self._lineage)

    def functions_of(self, ancestor: int) -> tuple[int, ...]:
        """Equal for two original groups if their descendants follow the same functions."""
        columns = (column for column in self._columns if column.kind is Kind.FUNCTION)
        return tuple(id(self._original(ancestor).entries[column]) for column in columns)

    def last_removed(self) -> dict[str, Any] | None:
        """As plain data, the share that the next group takes after, if there is no group now."""
        if self._groups or (share := self._retired) is None:
            return None
        held = [None if c.kind is Kind.FUNCTION else share.entries[c] for c in self._columns]
        return {
            "ancestor": share.ancestor,
            "options": options_of(share.options),
            "entries": list(map(unshared, held)),
            "position": self._retired_at and list(self._retired_at),
        }

    def rebuild(self, lineage: list[int], last_removed: Mapping[str, Any] | None = None) -> None:
        """Fit the lists to groups that were just loaded. The arguments were saved with them.

        Numbers are only stand-ins until the schedulers' own state is loaded. A list of the right
        length is left alone, since that state may be in it already, unless the groups show that it
        is not: some third parties save no list.
        """
        groups = self._groups
        lineage = [*lineage, *[0] * len(groups)][: len(groups)]
        outdated = [column.scheduler for column in self._columns if self._is_outdated(column)]
        inherited: list[Share] = []
        for column in self._columns:
            entries = column.read()
            if column.kind is Kind.FUNCTION:
                alive = dict(enumerate(zip(self._lineage, entries, strict=False)))
                column.write(
                    alive[position][1]
                    if position in alive and alive[position][0] == ancestor
                    else self._original(ancestor).entries[column]
                    for position, ancestor in enumerate(lineage)
                )
            elif len(entries) != len(groups) or any(column.scheduler is s for s in outdated):
                inherited = inherited or list(map(_inherited, map(self._original, lineage), groups))
                column.write(unshared(share.entries[column]) for share in inherited)
        self._lineage, self._retired_at = lineage, None
        if last_removed is not None and len(last_removed["entries"]) == len(self._columns):
            ancestor = last_removed["ancestor"]
            share_entries = {
                column: self._original(ancestor).entries[column] if n is None else unshared(n)
                for column, n in zip(self._columns, last_removed["entries"], strict=True)
            }
            self._retired = Share(ancestor, options_of(last_removed["options"]), share_entries)
            self._retired_at = last_removed["position"]

    def to_plain(self) -> dict[str, Any]:
        """For a pickle: plain data, and the schedulers themselves."""
        columns = self._columns

        def plain(share: Share) -> tuple[int, Group, dict[int, Any]]:
            entries = {i: share.entries[c] for i, c in enumerate(columns) if c in share.entries}
            return share.ancestor, share.options, entries

        return {
            "roots": self.roots,
            "lists": [(column.scheduler, column.name, column.kind.name) for column in columns],
            "spanning": [i for i, column in enumerate(columns) if column.around],
            "lineage": self._lineage,
            "originals": list(map(plain, self._originals.values())),
            "retired": self._retired and plain(self._retired),
            "retired_at": self._retired_at,
            "warned": self._warned,
        }

    def take_plain(self, fields: Mapping[str, Any]) -> None:
        """It reads no scheduler, since one may still be in the middle of being unpickled."""

        def share(ancestor: int, options: Group, entries: dict[int, Any]) -> Share:
            return Share(ancestor, options, {self._lists[i]: held for i, held in entries.items()})

        self._attached = list(map(weakref.ref, fields["roots"]))
        self._lists = [Column(weakref.ref(s), name, Kind[k]) for s, name, k in fields["lists"]]
        for i in fields.get("spanning", ()):
            self._lists[i] = attrs.evolve(self._lists[i], around=self._around)
        self._originals = {plain[0]: share(*plain) for plain in fields["originals"]}
        self._retired = fields["retired"] and share(*fields["retired"])
        self._lineage, self._retired_at = list(fields["lineage"]), fields["retired_at"]
        self._warned = fields["warned"]

    @property
    def roots(self) -> list[Scheduler]:
        """The outermost schedulers, in the order in which they were attached."""
        return [root for held in self._attached if (root := held()) is not None]

    @property
    def _columns(self) -> list[Column]:
        return [column for column in self._lists if column.scheduler is not None]

    @property
    def _groups(self) -> list[Group]:
        return cast("list[Group]", self.optimizer().param_groups)

    def _is_outdated(self, column: Column) -> bool:
        """Whether it lists bases that used to be the groups' `initial_lr`, and no longer are."""
        if column.kind is not Kind.BASE or any(map(lists.has_lost_base, self._groups)):
            return False
        first, marks = self._original(0), [group.get("initial_lr") for group in self._groups]
        return first.entries[column] == first.options.get("initial_lr") and marks != column.read()

    def _share_at(self, position: int) -> Share:
        return self._share_of(self._groups[position], position, self._columns)

    def _share_of(self, group: Group, position: int, columns: Sequence[Column]) -> Share:
        """A share with its entries in `columns` as they are now, and the rest as its ancestor's."""
        ancestor = self._lineage[position] if position < len(self._lineage) else 0
        entries = dict(self._original(ancestor).entries) if self._originals else {}
        entries |= {c: None for c in columns if c.kind is Kind.PASSING}
        entries |= {c: c.read()[position] for c in columns if position < len(c.read())}
        return Share(ancestor, self._options(group), entries)

    def _options(self, group: Group) -> Group:
        # An optimizer's own option is not a mark, whatever it is called.
        lookalikes = lists.SCHEDULER_KEYS & self.optimizer().defaults.keys()
        return {key: value for key, value in options_of(group).items() if key not in lookalikes}

    def _original(self, ancestor: int) -> Share:
        return self._originals.get(ancestor) or next(iter(self._originals.values()))

    def _record_originals(self) -> None:
        """Note each original's entries in the new lists, as its first descendant has them."""
        living = [self._share_at(position) for position in range(len(self._groups))]
        speakers = {share.ancestor: share for share in reversed(living)}
        for ancestor in sorted(speakers.keys() | self._originals.keys()):
            now = speakers.get(ancestor, living[0])
            then = self._originals.get(ancestor, now)
            options, entries = now.options | then.options, now.entries | then.entries
            self._originals[ancestor] = Share(ancestor, options, entries)
        self._retired = None

    def _remember(self, share: Share) -> None:
        self._retired, self._retired_at = share, self._position()

    def _position(self) -> list[int]:
        return [foreign.progress(root) for root in self.roots]

    def _join(self, group: Group, candidates: Iterable[Share], given: dict[Column, Any]) -> Share:
        template, up_to_date = self._template(candidates)
        if template is None or (template.base is None and not self.roots):
            return Share(template.ancestor if template else 0, {}, {})
        return join(self.roots, group, template, up_to_date=up_to_date, given=given)

    def _template(self, candidates: Iterable[Share]) -> tuple[Share | None, bool]:
        """The share for a newcomer to take after, and whether its rate is up to date."""
        first = None
        for share in map(self._with_base, candidates):
            if share.options.get("lr") if share.base is None else share.base:
                return share, True
            first = first or share
        if first is not None:
            return first, True
        if self._retired is not None:
            return self._with_base(self._retired), self._retired_at == self._position()
        return self._original(0) if self._originals else None, False

    def _with_base(self, share: Share) -> Share:
        """ReduceLROnPlateau records no base, but an original's `lr` is still the starting one."""
        if share.base is not None or not self._originals or any(map(in_charge, self.roots)):
            return share
        return self._original(share.ancestor)

    def _warn_of_strangers(self, groups: Sequence[Group]) -> None:
        attached = [c.scheduler for c in self._columns if c.name == "base_lrs"]
        attached += [root for root in self.roots if not isinstance(root, LRScheduler)]
        for key, writers in _WRITERS.items():
            known = self._warned or any(isinstance(scheduler, writers) for scheduler in attached)
            if not (known or key in self.optimizer().defaults) and any(key in g for g in groups):
                self._warned = True
                warn(
                    f"The groups are changing, and their {key!r} shows a scheduler that optimgr "
                    "does not know. It may now fail or give a group another's rate. Pass it in "
                    "`schedulers=` or call `attach(scheduler)` before changing groups."
                )


def _inherited(original: Share, group: Group) -> Share:
    """The share that `group` got from `original`, as far as its marks tell."""
    share = original
    if "initial_lr" in group and "initial_lr" in original.options:
        old, new = original.options["initial_lr"], group["initial_lr"]
        share = discovery.with_built_entries(original, original.rescaled(old, new), old, new, group)
    present = {c: group["lr"] for c in share.entries if c.kind in (Kind.PRESENT, Kind.PASSING)}
    return Share(share.ancestor, share.options, share.entries | present)
