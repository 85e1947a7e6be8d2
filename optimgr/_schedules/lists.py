"""Finding schedulers inside each other, and the lists in which they keep one entry per group."""

import enum
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
from torch.optim.lr_scheduler import LRScheduler

from optimgr._native.schedulers import PRESENT_RATES


def layers(outer: object, attribute: str) -> Iterator[object]:
    """`outer`, then what it wraps under `attribute`, and so on inwards."""
    seen = set()
    while outer is not None and id(outer) not in seen:
        seen.add(id(outer))
        yield outer
        outer = getattr(outer, attribute, None)


def children(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    """The schedulers that this one holds, under whatever name a third party gave them."""
    for name, value in vars(scheduler).items():
        held = value if isinstance(value, list | tuple) and not _kind(scheduler, name) else [value]
        yield from (child for child in held if isinstance(child, LRScheduler))


def family(roots: Iterable[LRScheduler]) -> list[LRScheduler]:
    """`roots` and all that is nested in them, each once, parents first."""
    found, waiting = dict[int, LRScheduler](), list(roots)[::-1]
    while waiting:
        if id(scheduler := waiting.pop()) not in found:
            found[id(scheduler)] = scheduler
            waiting += list(children(scheduler))[::-1]
    return list(found.values())


_TORCH_LISTS = frozenset(
    {"base_lrs", "max_lrs", "min_lrs", "base_momentums", "max_momentums", "lr_lambdas"}
    | {PRESENT_RATES}
)


class Kind(enum.Enum):
    """How a new group's entry follows from its template's."""

    BOUND = enum.auto()  # A rate, scaled by the ratio of the bases.
    SHARED = enum.auto()  # A number that is taken as it is.
    FUNCTION = enum.auto()  # Taken as it is, and not restored by the scheduler's own state.
    PRESENT = enum.auto()  # The group's present rate.


@attrs.frozen(eq=False)
class Column:
    """One such list, by name, because loading a scheduler's state replaces the object."""

    owner: weakref.ref[LRScheduler]
    name: str
    kind: Kind

    @property
    def scheduler(self) -> LRScheduler | None:
        return self.owner()

    def read(self) -> Sequence[Any]:
        entries: Sequence[Any] = getattr(self.scheduler, self.name)
        return entries

    def write(self, entries: Iterable[Any]) -> None:
        # Never in place: state dicts alias these lists, and SequentialLR shares one with a child.
        setattr(self.scheduler, self.name, list(entries))


def columns_of(scheduler: LRScheduler, groups: int) -> list[Column]:
    """torch's per-group lists, and any other that is named like them and has `groups` entries."""
    return [
        Column(weakref.ref(scheduler), name, kind)
        for name, value in vars(scheduler).items()
        if isinstance(value, list | tuple)
        and (name in _TORCH_LISTS or len(value) == groups)
        and (kind := _kind(scheduler, name)) is not None
    ]


def _kind(scheduler: LRScheduler, name: str) -> Kind | None:
    if name == PRESENT_RATES:
        return Kind.PRESENT
    if name == "min_lrs" and getattr(scheduler, "default_min_lr", None) is not None:
        return Kind.SHARED
    if name.endswith("lrs"):
        return Kind.BOUND
    if name.endswith("momentums"):
        return Kind.SHARED
    if name.endswith("lambdas"):
        return Kind.FUNCTION
    return None
