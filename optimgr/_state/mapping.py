"""What `optimizer.state` is while some state may be packed, or behind its clocks."""

from collections import defaultdict
from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any, TypeVar

import numpy as np

from optimgr._guard import Guard
from optimgr._optimizers.rule import Entry
from optimgr._state.clocks import Clocks
from optimgr._state.packing import Packer
from optimgr._table import ParamTable

T = TypeVar("T")


class StateMapping(MutableMapping[Any, Entry]):
    """Acts as torch's `defaultdict(dict)`, and makes loose whatever is looked at.

    Any thread may use it. It waits for a call that is at work on another.
    """

    def __init__(
        self,
        loose: dict[Any, Entry],
        clocks: dict[int, Clocks],
        table: ParamTable,
        packer: Packer,
        guard: Guard,
    ) -> None:
        self._loose, self._clocks, self._table, self._guard = loose, clocks, table, guard
        self._packer: Packer | None = packer
        self.on_lending: Callable[[int, Entry], None] | None = None  # Sees packed state go.

    def lend(self, slot: int) -> Entry:
        assert self._packer is not None
        entry = self._loose[self._table.tensors[slot]] = self._packer.lend(slot)
        if self.on_lending is not None:
            self.on_lending(slot, entry)
        return entry

    def dissolve(self) -> None:
        """Make everything loose for good, so that this object no longer needs the manager."""
        for slot in self._packed_slots().tolist():
            self.lend(slot)
        for clocks in self._clocks.values():
            clocks.catch_up()
        self._packer, self._clocks = None, {}

    def __getitem__(self, key: Any) -> Entry:
        with self._guard.lock:
            if (entry := self._loose.get(key)) is not None:
                if self._clocks and (clocks := self._clocks.get(self._slot(key))) and clocks.behind:
                    self._guarded(clocks.catch_up)
                return entry
            slot = self._packed_slot(key)
            return self._guarded(self.lend, slot) if slot else self._loose.setdefault(key, {})

    def __setitem__(self, key: Any, entry: Entry) -> None:
        with self._guard.lock:
            if slot := self._packed_slot(key):
                self._guarded(self._overwrite, np.array([slot]), {key: entry})
            self._loose[key] = entry

    def __delitem__(self, key: Any) -> None:
        with self._guard.lock:
            if key in self:
                self[key] = {}
            del self._loose[key]

    def __contains__(self, key: object) -> bool:
        with self._guard.lock:
            return key in self._loose or bool(self._packed_slot(key))

    def __iter__(self) -> Iterator[Any]:
        # In slot order, whatever the form, so that looking does not change the order.
        with self._guard.lock:
            keys = [*self._loose, *self._table.tensors_at(self._packed_slots())]
            keys.sort(key=self._table.slot_of)
        return iter(keys)

    def __len__(self) -> int:
        with self._guard.lock:
            return len(self._loose) + len(self._packed_slots())

    def get(self, key: Any, default: Any = None) -> Any:
        with self._guard.lock:
            return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> "_Items":
        return _Items(self)

    def values(self) -> "_Values":
        return _Values(self)

    def pop(self, key: Any, *default: Any) -> Any:
        with self._guard.lock:
            self.get(key)
            return self._loose.pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        with self._guard.lock:
            return self[key] if key in self else self._loose.setdefault(key, default)

    def clear(self) -> None:
        with self._guard.lock:
            self._guarded(self._overwrite, self._packed_slots(), {})
            self._loose.clear()

    def copy(self) -> defaultdict[Any, Entry]:
        """All entries as of one moment."""
        with self._guard.lock:
            return defaultdict(dict, self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def __repr__(self) -> str:
        return repr(self.copy())

    def _guarded(self, act: Callable[..., T], *args: Any) -> T:
        if not self._guard.is_mine:
            return self._guard.run(False, act, *args)
        self._guard.check(changes=False)
        return act(*args)

    def _overwrite(self, slots: Any, entries: dict[Any, Entry]) -> None:
        for slot in slots.tolist() if self.on_lending else ():
            self.lend(slot)
        if self._packer is not None:
            self._packer.release(slots)
        self._loose.update(entries)

    def _slot(self, key: object) -> int:
        return self._table.slot_of(key) or self._table.unlisted.get(id(key), 0)

    def _packed_slot(self, key: object) -> int:
        slot = self._slot(key)
        return slot if self._packer and self._table.columns.planes[slot] else 0

    def _packed_slots(self) -> Any:
        return np.flatnonzero(self._table.columns.planes if self._packer else [])


class _Items(ItemsView[Any, Entry]):
    """It skips what another thread removes meanwhile, where `state[key]` would put it back."""

    def __init__(self, state: StateMapping) -> None:
        super().__init__(state)
        self._state = state

    def __iter__(self) -> Iterator[tuple[Any, Entry]]:
        state = self._state
        return ((key, entry) for key in state if (entry := state.get(key, ...)) is not ...)


class _Values(ValuesView[Entry]):
    def __init__(self, state: StateMapping) -> None:
        super().__init__(state)
        self._state = state

    def __iter__(self) -> Iterator[Entry]:
        return (entry for _, entry in _Items(self._state))
