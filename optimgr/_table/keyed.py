"""What a manager knows of the keyed tables, whose weights it may have."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol
from weakref import WeakValueDictionary

from torch import Tensor

from optimgr._table.table import ParamTable


class Directory(Protocol):
    """Which id has which row, and how each was used."""

    def digest(self) -> str:
        """Of the ids, in the order of their rows."""

    def saved(self) -> dict[str, Tensor]:
        """A copy, on the host."""

    def is_same(self, saved: Mapping[str, Tensor]) -> bool:
        """Whether that has the same ids in the same rows."""

    def following(self, saved: Mapping[str, Tensor]) -> Any:
        """What `become` takes, so that it cannot fail."""

    def become(self, other: Any) -> None: ...

    def rows_of(self, saved: Mapping[str, Tensor]) -> Tensor:
        """The present row of each id that was saved, or -1."""

    def unpin(self) -> None: ...

    def shrink(self) -> None: ...


class Keyed(Protocol):
    @property
    def weight(self) -> Tensor: ...

    @property
    def directory(self) -> Directory: ...

    def meet_manager(self) -> bool:
        """Says whether ids came or went while it had none."""

    def merge_ranks(self) -> None:
        """Admit what any rank has looked up. Every rank calls it."""


LIVE: WeakValueDictionary[int, Keyed] = WeakValueDictionary()  # By id.


def of(tensors: Iterable[Tensor]) -> dict[Tensor, Keyed]:
    """Those that are weights of keyed tables, in the order given."""
    if not LIVE:
        return {}
    tables = {id(each.weight): each for each in _live()}
    return {tensor: tables[id(tensor)] for tensor in tensors if id(tensor) in tables}


def among(table: ParamTable) -> dict[int, Keyed]:
    """By slot."""
    return {slot: each for each in _live() if (slot := table.slot_of(each.weight))}


def note_step(table: ParamTable, only: list[Tensor] | None) -> None:
    for each in (among(table) if only is None else of(only)).values():
        each.directory.unpin()


def note_skipped_step(tables: Iterable[ParamTable]) -> None:
    for table in tables:
        note_step(table, None)


def _live() -> list[Keyed]:
    """As of one moment, since threads may add to them."""
    return [each for held in LIVE.valuerefs() if (each := held()) is not None]
