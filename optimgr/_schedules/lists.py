"""The lists in which schedulers keep one entry per group, and one group's share of them."""

import enum
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR
from torch.optim.swa_utils import SWALR

from optimgr._native.optimizers import PRESENT_RATES

Scheduler: TypeAlias = Any  # See `is_scheduler`.
Rate: TypeAlias = float | Tensor
Group: TypeAlias = dict[str, Any]
RATE_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr")
MOMENTUM_KEYS = ("base_momentum", "max_momentum")
STEP_METHODS = ("step", "step_update")
SCHEDULER_KEYS = frozenset(RATE_KEYS + MOMENTUM_KEYS)
# A peak of zero has erased the divisors that OneCycleLR was given, so its defaults stand in.
_ONE_CYCLE_SHARES = {"initial_lr": 1 / 25, "min_lr": 1 / 25 / 1e4}


def layers(outer: object, attribute: str) -> Iterator[object]:
    """`outer`, then what it wraps under `attribute`, and so on inwards."""
    seen = set()
    while outer is not None and id(outer) not in seen:
        seen.add(id(outer))
        yield outer
        outer = getattr(outer, attribute, None)


def is_scheduler(thing: object) -> bool:
    """One of torch's, or an object that has an `optimizer` and a `step`, and does not train."""
    if isinstance(thing, LRScheduler):
        return True
    if not (hasattr(thing, "__weakref__") and hasattr(thing, "__dict__")):
        return False
    return (
        hasattr(getattr(thing, "optimizer", None), "param_groups")
        and any(callable(getattr(thing, name, None)) for name in STEP_METHODS)
        and not hasattr(thing, "param_groups")
        and not any(isinstance(held, nn.Module) for held in (thing, *vars(thing).values()))
    )


def is_torchs(definition: object) -> bool:
    """For a class or a function."""
    return str(getattr(definition, "__module__", "")).startswith("torch.optim.")


def children(scheduler: Scheduler) -> Iterator[Scheduler]:
    """The schedulers that this one holds, under whatever name a third party gave them."""
    for name, value in vars(scheduler).items():
        is_list = isinstance(value, list | tuple) and not kind_by_name(scheduler, name)
        yield from filter(is_scheduler, value if is_list else [value])


def family(roots: Iterable[Scheduler]) -> list[Scheduler]:
    """`roots` and all that is nested in them, each once, parents first."""
    found, waiting = dict[int, Scheduler](), list(roots)[::-1]
    while waiting:
        if id(scheduler := waiting.pop()) not in found:
            found[id(scheduler)] = scheduler
            waiting += list(children(scheduler))[::-1]
    return list(found.values())


class Kind(enum.Enum):
    """How a new group's entry follows from its template's."""

    BOUND = enum.auto()  # A rate, scaled by the ratio of the bases.
    SHARED = enum.auto()  # A number that is taken as it is.
    FUNCTION = enum.auto()  # Taken as it is, and not restored by the scheduler's own state.
    PRESENT = enum.auto()  # The group's present rate.
    BASE = enum.auto()  # The group's base, in a third party's list.
    BUILT = enum.auto()  # What a third party's constructor makes of the base, or else as BOUND.
    PASSING = enum.auto()  # A rate to return to, in a list that is at times None.


_SCALED = (Kind.BOUND, Kind.PRESENT, Kind.BASE, Kind.BUILT, Kind.PASSING)


@attrs.frozen(eq=False)
class Column:
    """One such list, by name, because loading a scheduler's state replaces the object.

    A scheduler on a manager of several optimizers has one list for all their groups. Each optimizer
    then has a column of it, which leaves out so many entries `around` its own.
    """

    owner: weakref.ref[Scheduler]
    name: str
    kind: Kind
    around: Callable[[], tuple[int, int]] | None = None

    @property
    def scheduler(self) -> Scheduler:
        return self.owner()

    def read(self) -> Sequence[Any]:
        whole: Sequence[Any] = getattr(self.scheduler, self.name) or ()
        return whole if self.around is None else whole[self._own(len(whole))]

    def write(self, entries: Iterable[Any]) -> None:
        # Never in place: state dicts alias these lists, and SequentialLR shares one with a child.
        if (held := getattr(self.scheduler, self.name)) is not None:
            whole = list(held)
            whole[self._own(len(whole))] = entries
            setattr(self.scheduler, self.name, whole)

    def _own(self, length: int) -> slice:
        before, after = self.around() if self.around else (0, 0)
        return slice(before, max(length - after, before))


def kind_by_name(scheduler: Scheduler, name: str) -> Kind | None:
    if name == PRESENT_RATES:
        return Kind.PRESENT
    if name == "min_lrs" and getattr(scheduler, "default_min_lr", None) is not None:
        return Kind.SHARED
    endings = {"lrs": Kind.BOUND, "momentums": Kind.SHARED, "lambdas": Kind.FUNCTION}
    return next((kind for ending, kind in endings.items() if name.endswith(ending)), None)


@attrs.frozen(eq=False)
class Share:
    """All that the schedulers know of one group. It refers to no parameter."""

    ancestor: int  # The original group from which its functions and bounds descend.
    options: Group  # Marks included.
    entries: dict[Column, Any]  # One in each per-group list.

    @property
    def base(self) -> Rate | None:
        """The rate that its whole schedule is proportional to: the peak, if it has one."""
        bases: list[Rate] = []
        for column, entry in self.entries.items():
            if column.name == "max_lrs" and isinstance(column.scheduler, CyclicLR):
                bases.insert(0, entry)
            elif column.name == "base_lrs" and isinstance(column.scheduler, OneCycleLR):
                bases.insert(0, self.options.get("max_lr", entry))
            elif isinstance(column.scheduler, SWALR) and has_lost_base(self.options):
                continue
            elif column.kind is Kind.BASE or (column.name, column.kind) == ("base_lrs", Kind.BOUND):
                bases.append(entry)
        marked = None if has_lost_base(self.options) else self.options.get("initial_lr")
        return bases[0] if bases else self.options.get("max_lr", marked)

    @property
    def marks(self) -> frozenset[str]:
        return SCHEDULER_KEYS.intersection(self.options)

    def rescaled(self, old: Rate, new: Rate) -> "Share":
        """This share, had its base been `new` and not `old`."""
        rates = {key: self.options[key] for key in ("lr", *RATE_KEYS) if key in self.options}
        marks, entries = {k: _rescale(v, old, new) for k, v in rates.items()}, dict(self.entries)
        if not old and "max_lr" in marks:
            marks |= {key: new * share for key, share in _ONE_CYCLE_SHARES.items()}
        for column, entry in self.entries.items():
            if column.kind not in _SCALED or entry is None:
                continue
            if not old and (column.name == "base_lrs" or column.kind is Kind.BASE):
                entries[column] = unshared(marks.get("initial_lr", new))
            elif old or column.name != "min_lrs":
                entries[column] = _rescale(entry, old, new)
        return Share(self.ancestor, self.options | marks, entries)


def has_lost_base(group: Mapping[str, Any]) -> bool:
    """Lightning's weight averaging writes `swa_lr` over `initial_lr`."""
    return "swa_lr" in group and bool(group["swa_lr"] == group.get("initial_lr"))


def options_of(group: Mapping[str, Any]) -> Group:
    """A copy of a group's options that later steps do not change."""
    return {key: unshared(v) for key, v in group.items() if key not in ("params", "param_names")}


def unshared(value: Any) -> Any:
    """Schedulers write tensor rates in place, so no two places may hold the same one."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def shaped_like(model: Rate, value: float) -> Rate:
    """`value` as a new tensor where `model` is one."""
    return torch.full_like(model, value) if isinstance(model, Tensor) else value


def _rescale(rate: Rate, old: Rate, new: Rate) -> Rate:
    if not old:
        return shaped_like(new, float(rate) or float(new))
    if float(old) == float(new):
        return shaped_like(new, float(rate))
    # Dividing first keeps a rate that equals the old base exactly equal to the new one.
    return shaped_like(new, float(new) * (float(rate) / float(old)))
