"""State that an optimizer keeps in its groups' dicts: the keys that its `step` itself changes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from optimgr._native.tensors import version_of
from optimgr._table.groups import MEMBER_KEYS, Groups
from optimgr._table.options import own_options, same

_ABSENT = object()


class GroupWatch:
    """Made before the optimizer's own code runs. `learn` is for when it has."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._before = [(record.options, _marks(record.options)) for record in groups.records]

    def learn(self, defaults: Mapping[str, Any]) -> None:
        groups, changed = self._groups, set()
        for options, before in self._before:
            after = _marks(options)
            for key in (before.keys() | after.keys()) - groups.state_keys - {*MEMBER_KEYS}:
                if not same(before.get(key, _ABSENT), after.get(key, _ABSENT)):
                    changed.add(key)
        groups.state_keys |= changed
        # If it had stepped before it was wrapped, the values that we first saw were not fresh.
        for record in groups.records if changed and groups.came_trained else ():
            write(changed, own_options(defaults, defaults), record.start)


def write(keys: set[Any], source: Mapping[str, Any], target: dict[str, Any]) -> None:
    """Make `target` have those of the `keys` that `source` has, and no other of them."""
    for key in keys:
        if key in source:
            target[key] = source[key]
        else:
            target.pop(key, None)


def _marks(options: Mapping[str, Any]) -> dict[str, Any]:
    """What differs after a value was replaced or changed in place, without reading a tensor."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return str((id(value), version_of(value)))
        if isinstance(value, dict):
            return _marks(value)
        return list(map(mark, value)) if isinstance(value, list | tuple) else value

    return {key: mark(value) for key, value in options.items() if key not in MEMBER_KEYS}
