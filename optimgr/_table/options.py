"""The options of groups: checking and comparing them, and telling which are in truth state."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from itertools import filterfalse
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimgr._copying import cloned
from optimgr._errors import InvalidTypeError, InvalidValueError, UnknownOptionError, suggest
from optimgr._native.tensors import version_of
from optimgr._schedules import SCHEDULER_KEYS
from optimgr._table.groups import MEMBER_KEYS, GroupRecord, Groups
from optimgr._table.table import ParamTable

_NEVER_NEGATIVE = ("lr", "weight_decay", "momentum", "eps")
_FACTORS = ("betas", "alpha", "lr_decay", "rho", "momentum_decay", "lambd", "t0")
_READ_BY_EVERY_STEP = (*_NEVER_NEGATIVE, *_FACTORS)
_NOT_OWN = frozenset({*MEMBER_KEYS, "name", *SCHEDULER_KEYS})


def own_options(defaults: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's options without its members, its name and schedulers' marks, sharing no tensor."""
    return {
        key: cloned(value) if isinstance(value, Tensor | tuple | list) else value
        for key, value in group.items()
        if key in defaults or key not in _NOT_OWN
    }


def starting_options(table: ParamTable, record: GroupRecord) -> dict[str, Any]:
    """What a group began with, where a scheduler's base counts as its `lr`."""
    base = table.schedules.base_rate(record.position) if record.key else None
    return record.start if base is None else {**record.start, "lr": base}


def same(first: Any, second: Any) -> bool:
    """Equal, but for the rounding that a scheduler's arithmetic leaves."""
    if first is second:
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(same, first, second))
    if is_number(first) and is_number(second):
        tensors = isinstance(first, Tensor) or isinstance(second, Tensor)
        return math.isclose(float(first), float(second), rel_tol=1e-6 if tensors else 1e-12)
    if isinstance(first, Tensor | np.ndarray) or isinstance(second, Tensor | np.ndarray):
        return torch.equal(torch.as_tensor(first), torch.as_tensor(second))
    return bool(first == second)


def likeness(value: Any) -> float:
    """A number by which to look options up: it differs by less than 1 if they are the `same`."""
    if isinstance(value, Mapping | tuple | list):
        return sum(map(likeness, value.values() if isinstance(value, Mapping) else value))
    if is_number(value):
        return 1e5 * math.log(size) if 0 < (size := abs(float(value))) < math.inf else 0.5e5
    return hash(value) % 1_000_003 if isinstance(value, str) else 0


def check_usable(record: GroupRecord, defaults: Mapping[str, Any]) -> None:
    """Refuse what would stop one of torch's own steps after it has begun to change state."""
    for key in filter(defaults.__contains__, _READ_BY_EVERY_STEP):
        value = record.options.get(key, 0)
        items = value if key == "betas" and isinstance(value, tuple | list) else [value]
        if any(item is None or isinstance(item, str) for item in items):
            raise InvalidTypeError(f"Group {record.name!r} has {key}={value!r}: it needs a number.")


def has_option(table: ParamTable, key: str) -> bool:
    return key in table.optimizer.defaults or any(key in r.options for r in table.groups.records)


def check_known(table: ParamTable, given: Iterable[str], *, allow_extras: bool = False) -> None:
    """With `allow_extras`, a key of the user's own passes unless it looks like a misspelling."""
    defaults, records = table.optimizer.defaults, table.groups.records
    for key in filterfalse(defaults.__contains__, given):
        known = {*defaults}.union(*(r.options for r in records)) - {*MEMBER_KEYS, "name"}
        near = not allow_extras or difflib.get_close_matches(str(key), defaults, 1, 0.8)
        if near and key not in known:
            hint = " Name a group with group=." if key == "name" else suggest(key, known)
            hint = hint or f" It has {sorted(known)}."
            raise UnknownOptionError(f"{table.title} has no option {key!r}.{hint}")


def check_values(table: ParamTable, given: Mapping[str, Any], merged: Mapping[str, Any]) -> None:
    """Check `given` on its own, and for torch's classes `merged` as their constructor would."""
    cls = type(table.optimizer)
    for key, value in given.items():
        if wanted := _wanted(key, value, table.optimizer.defaults.get(key)):
            raise InvalidValueError(f"The option {key!r} must be {wanted}, not {value!r}.")
    if given and table.rule.stock:
        accepted = inspect.signature(cls).parameters.keys() - MEMBER_KEYS
        try:
            cls([torch.zeros(1, 1)], **{k: v for k, v in merged.items() if k in accepted})
        except (ValueError, TypeError, RuntimeError) as error:
            refusal = f"{cls.__name__} refuses the options {dict(given)}: {error}"
            raise InvalidValueError(refusal) from error


def disagreement(table: ParamTable, record: GroupRecord, given: Mapping[str, Any]) -> str | None:
    """The first given option that is neither the one that the group has now, nor began with."""
    for key, value in given.items():
        present = record.options.get(key)
        if not (same(value, present) or same(value, starting_options(table, record).get(key))):
            return f"Group {record.name!r} has {key}={present!r}, not {value!r}."
    return None


def check_agrees(
    table: ParamTable, record: GroupRecord, given: Mapping[str, Any], remedy: Callable[[], str]
) -> None:
    if cause := disagreement(table, record, given):
        raise InvalidValueError(f"{cause} {remedy()}")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _wanted(key: str, value: Any, default: Any) -> str | None:
    """What `value` should have been, going by the default, or None if it is fine."""
    if isinstance(default, bool):
        return None if value in (True, False) else "True or False"
    if isinstance(default, tuple | list):
        fits = isinstance(value, tuple | list) and len(value) == len(default)
        return None if fits else f"a tuple of {len(default)} values"
    if is_number(default) and not (is_number(value) and value == value):
        return "a number"
    return "at least 0" if is_number(default) and key in _NEVER_NEGATIVE and value < 0 else None


class GroupWatch:
    """Made before the optimizer's own code runs. `learn` is for when it has."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._before = [(record.options, _marks(record.options)) for record in groups.records]

    def learn(self, defaults: Mapping[str, Any]) -> None:
        groups, changed = self._groups, set()
        for options, before in self._before:
            after = _marks(options)
            keys = (before.keys() | after.keys()) - groups.state_keys
            changed |= {key for key in keys if before.get(key) != after.get(key)}
        groups.state_keys |= changed
        # If it had stepped before it was wrapped, the values that we first saw were not fresh.
        for record in groups.records if changed and groups.came_trained else ():
            copy_keys(changed - {"lr"}, own_options(defaults, defaults), record.start)


def copy_keys(keys: set[Any], source: Mapping[str, Any], target: dict[str, Any]) -> None:
    """Make `target` have those of the `keys` that `source` has, and no other of them."""
    for key in keys:
        if key in source:
            target[key] = source[key]
        else:
            target.pop(key, None)


def _marks(value: Any, depth: int = 4) -> Any:
    """What differs after a value was replaced or changed in place, without reading a tensor."""
    if depth and isinstance(value, dict):
        return {k: [_marks(v, depth - 1)] for k, v in value.items() if k not in MEMBER_KEYS}
    if depth and isinstance(value, list | tuple):
        return [_marks(item, depth - 1) for item in value]
    if isinstance(value, Tensor | np.ndarray):
        return id(value), version_of(value) if isinstance(value, Tensor) else value.tobytes()
    return value if isinstance(value, Real | str) else (id(value),)
