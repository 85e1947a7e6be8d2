"""The attached schedulers of one optimizer, kept in step with its groups."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR
from torch.optim.swa_utils import SWALR

from optimgr._errors import ConflictError, InvalidTypeError, InvalidValueError, warn
from optimgr._schedules.columns import Column, Kind, columns_of
from optimgr._schedules.joining import follow, join
from optimgr._schedules.nesting import family, layers
from optimgr._schedules.rehearsal import steps_taken
from optimgr._schedules.seat import SCHEDULER_KEYS, Group, Rate, Seat, options_of, unshared

_WRITERS: dict[str, tuple[type[LRScheduler], ...]] = {
    "initial_lr": (LRScheduler,),
    "max_lr": (OneCycleLR,),
    "max_momentum": (OneCycleLR, CyclicLR),
    "swa_lr": (SWALR,),
}


class Schedules:
    """Edits the per-group lists of attached schedulers as groups are added and removed.

    The *original* groups are those present when the first scheduler is attached. Every later
    group descends from one of them, which is how a checkpoint finds its functions again.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._roots: list[LRScheduler] = []
        self._columns: list[Column] = []
        self._lineage = list(range(len(optimizer.param_groups)))
        self._originals: dict[int, Seat] = {}
        self._retired: Seat | None = None
        self._retired_at: list[int] | None = None
        self._warned = False

    def attach(self, scheduler: object, *, owners: tuple[Optimizer, ...]) -> None:
        """Keep `scheduler`, and those nested in it, aligned from now on."""
        root = _checked(scheduler, owners)
        known = family(self._roots)
        if root in known:
            return
        count = len(self._groups)
        if not count:
            raise ConflictError(
                f"{type(root).__name__} cannot be attached while the optimizer has no group to "
                "take its functions and bounds from. Add a group, then build the scheduler."
            )
        members = family([root])
        columns = [c for each in members if each not in known for c in columns_of(each, count)]
        for column in columns:
            if len(column.read()) != count:
                raise ConflictError(
                    f"{type(column.scheduler).__name__}.{column.name} has {len(column.read())} "
                    f"entries for {count} groups: the groups changed after it was built. Attach "
                    "it before changing them, or build it again."
                )

        if not self._roots:
            self._lineage = list(range(count))
        self._roots = [each for each in self._roots if each not in members] + [root]
        self._columns += columns
        self._record_originals()

    def base_rate(self, position: int) -> Rate | None:
        """The base rate of a group (its peak, if it has one), or None if nothing records it."""
        rate: Rate | None = unshared(self._seat_at(position).base)
        return rate

    def seat(self, group: Group, *, like: int | None = None, keep_rate: bool = False) -> Seat:
        """Write the present rate, momentum and marks into a group that is about to be added.

        Nothing else changes until `admit`. The group's `lr` is taken as its base. Its template is
        group `like`, else the first with a non-zero base. With `keep_rate` it continues the rate
        and schedule of group `like` instead. See `forecast` for what this costs.
        """
        if like is not None and keep_rate:
            return follow(self._roots, group, self._seat_at(like))
        positions = range(len(self._groups))
        candidates = positions if like is None else [like, *positions]
        return self._join(group, map(self._seat_at, candidates), given={})

    def admit(self, seat: Seat) -> None:
        """Extend the lists for the group that has just been appended."""
        for column in self._columns:
            column.write([*column.read(), seat.entries[column]])
        self._lineage.append(seat.ancestor)
        self._warn_of_strangers(self._groups[:-1])

    def retire(self, position: int) -> None:
        """Shorten the lists for the group that is about to be deleted."""
        self._warn_of_strangers(self._groups)
        self._remember(self._seat_at(position))
        for column in self._columns:
            entries = list(column.read())
            del entries[position]
            column.write(entries)
        del self._lineage[position]

    def realign(self, previous: list[Group], origins: list[int | None]) -> None:
        """Catch up after `param_groups` was edited from outside.

        Args:
            previous: The groups as they were.
            origins: For each present group its position in `previous`, or None if it is new.
        """
        if origins == list(range(len(previous))):
            return
        resized = len(origins) != len(previous)
        mended = [c for c in self._columns if resized and len(c.read()) == len(origins)]
        unmended = [c for c in self._columns if c not in mended]

        def given(position: int) -> dict[Column, Any]:
            return {c: c.read()[position] for c in mended if c.kind is not Kind.PRESENT}

        before = [self._seat_of(group, index, unmended) for index, group in enumerate(previous)]
        kept = {
            position: Seat(
                before[origin].ancestor,
                self._options(self._groups[position]),
                before[origin].entries | given(position),
            )
            for position, origin in enumerate(origins)
            if origin is not None
        }
        if before and not kept:
            self._remember(before[-1])
        seats = [
            kept.get(position) or self._join(group, kept.values(), given=given(position))
            for position, group in enumerate(self._groups)
        ]
        for column in self._columns:
            if column in unmended:
                column.write(seat.entries[column] for seat in seats)
            elif column.kind is Kind.PRESENT:
                column.write(unshared(group["lr"]) for group in self._groups)
        self._lineage = [seat.ancestor for seat in seats]
        self._warn_of_strangers(previous)

    def lineage(self) -> list[int]:
        """For each group, the original one from which its functions and bounds descend."""
        return list(self._lineage)

    def are_alike(self, ancestor: int, other: int) -> bool:
        """Whether the descendants of two original groups follow the same per-group functions."""
        return ancestor == other or all(
            self._original(ancestor).entries[column] is self._original(other).entries[column]
            for column in self._columns
            if column.kind is Kind.FUNCTION
        )

    def last_removed(self) -> dict[str, Any] | None:
        """As plain data, the seat that the next group takes after, if there is no group now."""
        if self._groups or (seat := self._retired) is None:
            return None
        numbers = [
            None if column.kind is Kind.FUNCTION else unshared(seat.entries[column])
            for column in self._columns
        ]
        return {
            "ancestor": seat.ancestor,
            "options": options_of(seat.options),
            "entries": numbers,
            "position": self._retired_at and list(self._retired_at),
        }

    def rebuild(self, lineage: list[int], last_removed: Mapping[str, Any] | None = None) -> None:
        """Fit the lists to groups that were just loaded. The arguments were saved with them.

        Numbers are only stand-ins until the schedulers' own state is loaded. A list of the right
        length is left alone, since that state may be in it already.
        """
        groups = self._groups
        lineage = [*lineage, *[0] * len(groups)][: len(groups)]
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
            elif len(entries) != len(groups):
                column.write(
                    _inherited(column, self._original(ancestor), group)
                    for ancestor, group in zip(lineage, groups, strict=True)
                )
        self._lineage = lineage
        self._retired_at = None
        if last_removed is not None and len(last_removed["entries"]) == len(self._columns):
            ancestor = last_removed["ancestor"]
            seat_entries = {
                column: self._original(ancestor).entries[column] if n is None else unshared(n)
                for column, n in zip(self._columns, last_removed["entries"], strict=True)
            }
            self._retired = Seat(ancestor, options_of(last_removed["options"]), seat_entries)
            self._retired_at = last_removed["position"]

    @property
    def _groups(self) -> list[Group]:
        return self._optimizer.param_groups

    def _seat_at(self, position: int) -> Seat:
        return self._seat_of(self._groups[position], position, self._columns)

    def _seat_of(self, group: Group, position: int, columns: Sequence[Column]) -> Seat:
        """A seat with its entries in `columns` as they are now, and the rest as its ancestor's."""
        ancestor = self._lineage[position] if position < len(self._lineage) else 0
        entries = dict(self._original(ancestor).entries) if self._originals else {}
        entries |= {c: c.read()[position] for c in columns if position < len(c.read())}
        return Seat(ancestor, self._options(group), entries)

    def _options(self, group: Group) -> Group:
        # An optimizer's own option is not a mark, whatever it is called.
        lookalikes = SCHEDULER_KEYS & self._optimizer.defaults.keys()
        return {key: value for key, value in options_of(group).items() if key not in lookalikes}

    def _original(self, ancestor: int) -> Seat:
        return self._originals.get(ancestor) or next(iter(self._originals.values()))

    def _record_originals(self) -> None:
        """Note each original's entries in the new lists, as its first descendant has them."""
        living = [self._seat_at(position) for position in range(len(self._groups))]
        speakers = {seat.ancestor: seat for seat in reversed(living)}
        for ancestor in sorted(speakers.keys() | self._originals.keys()):
            now = speakers.get(ancestor, living[0])
            then = self._originals.get(ancestor, now)
            self._originals[ancestor] = Seat(
                ancestor, now.options | then.options, now.entries | then.entries
            )
        self._retired = None

    def _remember(self, seat: Seat) -> None:
        self._retired, self._retired_at = seat, self._position()

    def _position(self) -> list[int]:
        return [steps_taken(root) for root in self._roots]

    def _join(
        self, group: Group, candidates: Iterable[Seat], *, given: Mapping[Column, Any]
    ) -> Seat:
        template, up_to_date = self._template(candidates)
        if template is None or (template.base is None and not self._roots):
            return Seat(template.ancestor if template else 0, {}, {})
        return join(self._roots, group, template, up_to_date=up_to_date, given=given)

    def _template(self, candidates: Iterable[Seat]) -> tuple[Seat | None, bool]:
        """The seat for a newcomer to take after, and whether its rate is up to date."""
        first = None
        for seat in map(self._with_base, candidates):
            if seat.options.get("lr") if seat.base is None else seat.base:
                return seat, True
            first = first or seat
        if first is not None:
            return first, True
        if self._retired is not None:
            return self._with_base(self._retired), self._retired_at == self._position()
        return self._original(0) if self._originals else None, False

    def _with_base(self, seat: Seat) -> Seat:
        """ReduceLROnPlateau records no base, but an original's `lr` is still the starting one."""
        return self._original(seat.ancestor) if seat.base is None and self._originals else seat

    def _warn_of_strangers(self, groups: Sequence[Group]) -> None:
        if self._warned:
            return
        attached = [c.scheduler for c in self._columns if c.name == "base_lrs"]
        for key, writers in _WRITERS.items():
            if (
                key not in self._optimizer.defaults
                and any(key in group for group in groups)
                and not any(isinstance(scheduler, writers) for scheduler in attached)
            ):
                self._warned = True
                warn(
                    f"The groups are changing, and their {key!r} shows a scheduler that optimgr "
                    "does not know. It may now fail or give a group another's rate. Pass it in "
                    "`schedulers=` or call `attach(scheduler)` before changing groups.",
                )
                return


def _checked(scheduler: object, owners: tuple[Optimizer, ...]) -> LRScheduler:
    """The torch scheduler in `scheduler`, provided that it schedules one of `owners`."""
    found = (each for each in layers(scheduler, "scheduler") if isinstance(each, LRScheduler))
    root = next(found, None)
    if root is None:
        raise InvalidTypeError(
            f"{type(scheduler).__name__} is not a scheduler. Pass an instance of "
            "torch.optim.lr_scheduler.LRScheduler."
        )
    scheduled = layers(getattr(root, "optimizer", None), "optimizer")
    owned = {id(layer) for owner in owners for layer in layers(owner, "optimizer")}
    if owned.isdisjoint(map(id, scheduled)):
        raise InvalidValueError(
            f"This {type(root).__name__} schedules another optimizer. Build it on the manager or "
            "on the optimizer that the manager wraps."
        )
    return root


def _inherited(column: Column, original: Seat, group: Group) -> Any:
    """The entry that `group` got from `original`, as far as its marks tell."""
    if column.kind is Kind.PRESENT:
        return unshared(group["lr"])
    if "initial_lr" in group and "initial_lr" in original.options:
        original = original.rescaled(original.options["initial_lr"], group["initial_lr"])
    return unshared(original.entries[column])
