"""Names: the present one in the model, else a given one, else a generated one."""

from collections.abc import Iterable, Mapping
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

from torch import Tensor, nn

from optimgr._registry import model as tree

# How far a verb looks for a tensor in the model. It covers whole networks of the usual size,
# and keeps one more node of a huge tree cheap. What it misses, the next full walk finds.
SEARCH_LIMIT = 4096


class Names:
    """The names that cannot be read off the model, by slot, and what the model last held."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = model
        self.given: dict[int, str] = {}
        self.bearers: dict[str, int] = {}  # The inverse of `given`.
        self.last_seen: dict[int, str] = {}  # Where in the model each slot was last found.
        # Tensors left out on purpose, which `sync` must not take for new ones.
        self.outsiders: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        # Of removed tensors that a resumed run would otherwise manage again, or find unfrozen.
        self.departed: set[str] = set()
        self.issuer = uuid4().hex  # Tells the generated names of this manager from another's.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "outsiders": list(self.outsiders.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, outsiders=WeakValueDictionary())
        self.outsiders.update({id(tensor): tensor for tensor in state["outsiders"]})

    def give(self, slot: int, name: str, serial: int) -> None:
        """A name that is taken gets the slot's serial number after a `#`."""
        self.bearers.pop(self.given.get(slot, ""), None)
        if name in self.bearers:
            name = f"{name}#{serial}"
        self.given[slot], self.bearers[name] = name, slot

    def forget(self, slots: list[int], tensors: Iterable[Tensor]) -> None:
        if self.given:
            for slot in slots:
                self.bearers.pop(self.given.pop(slot, ""), None)
        if self.model is not None:
            for slot, tensor in zip(slots, tensors, strict=True):
                self.last_seen.pop(slot, None)
                self.outsiders[id(tensor)] = tensor

    def note_departure(self, slots: list[int]) -> None:
        for table in (self.given, self.last_seen):
            self.departed.update(filter(None, map(table.get, slots)))

    def look_for(self, slots: Mapping[int, int]) -> None:
        """Note where in the model some new tensors are. `slots` is keyed by their ids."""
        if self.model is None:
            return
        missing = dict(slots)
        for name, tensor in tree.newest_first(self.model, SEARCH_LIMIT + 4 * len(slots)):
            if slot := missing.pop(id(tensor), 0):
                self.last_seen[slot] = name
            if not missing:
                return

    def survey(self, slots: Mapping[int, int]) -> dict[int, str]:
        """Walk the whole model, and return the first name of each slot that is in it now."""
        found: dict[int, str] = {}
        if self.model is not None:
            for name, tensor in tree.parameters(self.model):
                if slot := slots.get(id(tensor)):
                    found.setdefault(slot, name)
            self.last_seen.update(found)
        return found


def generated(serial: int) -> str:
    return f"param{serial}"
