"""Stepping some tensors with the wrapped optimizer's own code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from optimgr._columns import Ints, split_by
from optimgr._native.optimizers import step_without_hooks
from optimgr._operations.core import Core
from optimgr._operations.stepping.gradients import Found
from optimgr._registry.groups import MEMBER_KEYS


def step(core: Core, found: Found) -> Any:
    if found.whole and not _mixes_ages(core):
        return step_without_hooks(core.optimizer)
    ages = np.zeros(len(found), np.int64)
    if _mixes_ages(core):
        ages[:] = [bool(core.store.entry(slot)) for slot in found.slots.tolist()]
    result = None
    for _, picked in list(split_by(ages)) or [(0, ages)]:
        with listing(core, members_of(core, found.slots[picked])):
            result = step_without_hooks(core.optimizer)
    return result


def step_through(
    core: Core, step: Callable[..., Any], closure: Callable[[], Any] | None, slots: Ints | None
) -> Any:
    """Call a `step` that decides itself when to run `closure`, and show it only `slots`."""
    if slots is None:
        return step() if closure is None else step(closure)
    everyone = {key: _lists(record.options) for key, record in core.registry.groups.by_key.items()}
    with listing(core, members_of(core, slots)):
        return step() if closure is None else step(listing(core, everyone)(closure))


def members_of(core: Core, slots: Ints) -> dict[int, dict[str, list[Any]]]:
    """By group key, the lists that hold only `slots`, in the order of the full ones."""
    registry, members = core.registry, {}
    slots = slots[np.argsort(registry.columns.place[slots])]
    for key, picked in split_by(registry.columns.group[slots]):
        members[key] = {"params": registry.tensors_at(slots[picked])}
        if registry.groups.named:
            members[key]["param_names"] = registry.listed_names(slots[picked])  # type: ignore[assignment]
    return members


@contextmanager
def listing(core: Core, members: dict[int, dict[str, list[Any]]]) -> Iterator[None]:
    """Make the groups list only `members` for a while. The dicts stay: optimizers write there."""
    groups = {key: record.options for key, record in core.registry.groups.by_key.items()}
    before = {key: _lists(group) for key, group in groups.items()}
    try:
        for key, group in groups.items():
            group.update(members.get(key) or {name: [] for name in before[key]})
        yield
    finally:
        for key, group in groups.items():
            group.update(before[key])


def _lists(group: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: group[name] for name in MEMBER_KEYS if name in group}


def _mixes_ages(core: Core) -> bool:
    """Fused SGD cannot take a first step and a later one in the same call."""
    schema = core.schema
    return (
        schema.elementwise
        and not schema.counts_steps
        and any(group.get("fused") for group in core.optimizer.param_groups)
    )
