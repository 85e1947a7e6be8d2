"""The state of an optimizer and of those inside it, as if it were one's."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from optimgr._optimizers.rule import Entry
from optimgr._table.nest import Nest

_MARK = "optimizer:"
OUTER = f"{_MARK}self"  # For a checkpoint in which the outer optimizer's own state needs a key.


def is_inner(key: object) -> bool:
    """Whether a key of an entry, or of the state, stands for an optimizer that is named in it."""
    return isinstance(key, str) and key.startswith(_MARK)


class JointState(MutableMapping[Any, Any]):
    """An entry is the outer optimizer's, with each inner one's under a key that names it.

    It is made for the reader, so a change to it counts only once it is assigned. What an inner
    optimizer keeps under a string, and not under a parameter, has its key, a slash and that string.
    """

    def __init__(self, outer: MutableMapping[Any, Any], nest: Nest) -> None:
        self.outer, self._nest = outer, nest

    @property
    def inner(self) -> dict[str, Any]:
        """Loading replaces them."""
        return {_MARK + name: state for name, state in self._nest.states().items()}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            state, own_key = self._place_of(key)
            if own_key in state:  # Looking it up could make it.
                return state[own_key]
        elif any(key in state for state in (self.outer, *self.inner.values())):
            inside = {name: dict(s[key]) for name, s in self.inner.items() if s.get(key)}
            return self.outer.get(key, {}) | inside if inside else self.outer.get(key, {})
        raise KeyError(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str) or not isinstance(value, dict):
            state, own_key = self._place_of(key)
            state[own_key] = value
            return
        own = value.get(OUTER) or {k: item for k, item in value.items() if not is_inner(k)}
        for state, entry in (self.outer, own), *((s, value.get(n)) for n, s in self.inner.items()):
            if entry:
                state[key] = entry
            else:
                state.pop(key, None)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        state, own_key = self._place_of(key)
        for each in [state] if isinstance(key, str) else (self.outer, *self.inner.values()):
            each.pop(own_key, None)

    def __iter__(self) -> Iterator[Any]:
        inside = ((name, key) for name, state in self.inner.items() for key in state)
        keys = (f"{name}/{key}" if isinstance(key, str) else key for name, key in inside)
        return iter(dict.fromkeys([*self.outer, *keys]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return any([self.outer, *self.inner.values()])

    def _place_of(self, key: Any) -> tuple[MutableMapping[Any, Any], Any]:
        if not is_inner(key):
            return self.outer, key
        name, _, own_key = key.partition("/")
        return self.outer if name == OUTER else self.inner[name], own_key


def counted(entry: Entry) -> Entry:
    """The part of a joint entry that has the step count."""
    parts = entry, *(item for key, item in entry.items() if is_inner(key))
    return next((part for part in parts if "step" in part), entry)
