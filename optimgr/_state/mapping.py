"""What `optimizer.state` is while some state may be packed."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

from optimgr._registry.registry import Registry
from optimgr._state.packing import Entry, Packer


class StateMapping(MutableMapping[Any, Entry]):
    """Acts as torch's `defaultdict(dict)`, and makes loose whatever is looked at."""

    def __init__(self, loose: dict[Any, Entry], registry: Registry, packer: Packer) -> None:
        self.loose = loose
        self._registry = registry
        self._packer: Packer | None = packer

    def dissolve(self) -> None:
        """Make everything loose for good, so that this object no longer needs the manager."""
        for key in self:
            self[key]
        self._packer = None

    def __getitem__(self, key: Any) -> Entry:
        entry = self.loose.get(key)
        if entry is None:
            slot = self._packed_slot(key)
            entry = self.loose[key] = self._packer.lend(slot) if slot and self._packer else {}
        return entry

    def __setitem__(self, key: Any, entry: Entry) -> None:
        if (slot := self._packed_slot(key)) and self._packer:
            self._packer.release(np.array([slot]))
        self.loose[key] = entry

    def __delitem__(self, key: Any) -> None:
        if not self._packed_slot(key):
            del self.loose[key]
        if self._packer:
            self._packer.release(np.array([self._registry.slot_of(key)]))

    def __contains__(self, key: object) -> bool:
        return key in self.loose or bool(self._packed_slot(key))

    def __iter__(self) -> Iterator[Any]:
        # In slot order, whatever the form, so that looking does not change the order.
        keys = [*self.loose, *self._registry.tensors_at(self._packed_slots())]
        return iter(sorted(keys, key=self._registry.slot_of))

    def __len__(self) -> int:
        return len(self.loose) + len(self._packed_slots())

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key) if key in self else self.loose.pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        self.loose.clear()
        if self._packer:
            self._packer.release(self._registry.everything())

    def copy(self) -> defaultdict[Any, Entry]:
        return defaultdict(dict, self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def __repr__(self) -> str:
        return repr(self.copy())

    def _packed_slot(self, key: object) -> int:
        slot = self._registry.slot_of(key)
        return slot if self._packer and self._registry.columns.planes[slot] else 0

    def _packed_slots(self) -> Any:
        return np.flatnonzero(self._registry.columns.planes if self._packer else [])
