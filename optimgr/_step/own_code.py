"""Stepping some tensors with the wrapped optimizer's own code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints, split_by
from optimgr._guard import Admits, Guard
from optimgr._native.optimizers import has_patched_step, step_hooks_wrapped, step_without_hooks
from optimgr._state import StateStore
from optimgr._table import MEMBER_KEYS, GroupWatch, ParamTable


def step(store: StateStore, guard: Guard, slots: Ints, *, everyone: bool, alone: bool) -> Any:
    """`everyone` if no other tensor has a gradient, and `alone` if no other work is waiting."""
    table, result = store.table, None
    batches: list[list[Tensor] | None] = [None if everyone else table.tensors_at(slots)]
    if len(slots) and table.rule.needs_equal_ages(table.optimizer.param_groups):
        started = np.array([bool(store.entry(slot)) for slot in slots.tolist()], np.int64)
        batches = [table.tensors_at(slots[picked]) for _, picked in split_by(started)]
    for tensors in batches:
        with showing(table, guard, tensors, Admits.CHANGES if alone else Admits.LOOKS):
            result = step_without_hooks(table.optimizer)
    return result


@contextmanager
def showing(
    table: ParamTable, guard: Guard, tensors: list[Tensor] | None, admits: int
) -> Iterator[None]:
    """Let own code run, and see only `tensors` in the groups, unless that is None.

    Closures, hooks, calls of the manager and other threads still see all.
    """
    listing, optimizer = _Listing(table, tensors), table.optimizer

    def whole_for(hook: Callable[..., Any]) -> Callable[..., Any]:
        whole = partial(guard.aside, hook) if admits == Admits.CHANGES else listing.paused()(hook)
        return lambda *args: (whole if guard.is_mine else hook)(*args)

    try:
        listing.show()
        with guard.admitting(admits, listing.paused), step_hooks_wrapped(optimizer, whole_for):
            yield
    finally:
        listing.hide()


class _Listing:
    """The groups' dicts stay, since optimizers write there. What they write is state."""

    def __init__(self, table: ParamTable, tensors: list[Tensor] | None) -> None:
        self._table, self._tensors = table, tensors
        self._hidden: list[tuple[dict[str, Any], str, list[Any]]] | None = None
        self._watch: GroupWatch | None = None

    def show(self) -> None:
        table, self._hidden = self._table, []
        is_own = not (table.rule.stock or has_patched_step(table.optimizer))
        self._watch = GroupWatch(table.groups) if is_own else None
        if self._tensors is None:
            return
        slots = table.slots_of(self._tensors)
        members = dict(table.by_group(slots[np.argsort(table.columns.place[slots])]))
        for record in table.groups.records:
            shown, group = members.get(record, slots[:0]), record.options
            for name in filter(group.__contains__, MEMBER_KEYS):
                some = table.tensors_at(shown) if name == "params" else table.listed_names(shown)
                self._hidden.append((group, name, group[name]))
                group[name] = _Some(some, group[name])

    def hide(self) -> None:
        hidden, watch, self._hidden, self._watch = self._hidden, self._watch, None, None
        for group, name, everyone in hidden or ():
            group[name] = everyone
        if watch is not None:
            watch.learn(self._table.optimizer.defaults)

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_shown = self._hidden is not None
        self.hide()
        try:
            yield
        finally:
            if was_shown:
                self.show()


class _Some(list[Any]):
    """A list of some members to the thread that made it, and of `everyone` to any other."""

    def __init__(self, some: list[Any], everyone: list[Any]) -> None:
        super().__init__(some)
        self.everyone, self.thread = everyone, get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self.copy()


def _by_thread(method: Any) -> Any:
    return lambda some, *args: method(some if some.thread == get_ident() else some.everyone, *args)


for _name in ("iter", "len", "getitem", "contains", "reversed", "repr", "add", "eq"):
    setattr(_Some, f"__{_name}__", _by_thread(getattr(list, f"__{_name}__")))
for _name in ("copy", "count", "index"):
    setattr(_Some, _name, _by_thread(getattr(list, _name)))
