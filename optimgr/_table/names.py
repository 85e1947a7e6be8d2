"""Names: the present one in the model, else a given one, else a generated one."""

from collections.abc import Iterable, Mapping
from uuid import uuid4
from weakref import WeakValueDictionary

from torch import Tensor, nn

from optimgr._table import model as tree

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
        self.prefix = ""  # Of generated names, among several optimizers.
        self.issuer = uuid4().hex  # Tells the generated names of this manager from another's.

    def give(self, slot: int, name: str, serial: int) -> None:
        """A name that is taken gets the slot's serial number after a `#`."""
        self.bearers.pop(self.given.get(slot, ""), None)
        name += f"#{serial}" if name in self.bearers else ""
        self.given[slot], self.bearers[name] = name, slot

    def recall(
        self, given: dict[int, str], last_seen: dict[int, str], departed: Iterable[str], issuer: str
    ) -> None:
        self.given, self.bearers = given, {name: slot for slot, name in given.items()}
        self.last_seen, self.departed, self.issuer = last_seen, set(departed), issuer

    def forget(self, slots: list[int], tensors: Iterable[Tensor]) -> None:
        """The names of `slots` go, and `tensors` count as left out on purpose."""
        for slot in slots if self.given or self.last_seen else ():
            self.bearers.pop(self.given.pop(slot, ""), None)
            self.last_seen.pop(slot, None)
        if self.model is not None:
            self.outsiders.update({id(tensor): tensor for tensor in tensors})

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

    def survey(self, slots: Mapping[int, int], present: Mapping[str, Tensor]) -> dict[int, str]:
        """The first name of each slot among the model's `present` parameters."""
        found: dict[int, str] = {}
        for name, tensor in present.items():
            if slot := slots.get(id(tensor)):
                found.setdefault(slot, name)
        self.last_seen.update(found)
        return found

    def generated(self, serial: int) -> str:
        return f"{self.prefix}param{serial}"
