"""Letting a class that is not torch's do what it does on a load, and undoing that if it fails."""

import copy
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch.optim import Optimizer

from optimgr._checkpoint import regrouping
from optimgr._checkpoint.fitting import Fit
from optimgr._checkpoint.hooks import Hooks, overrides
from optimgr._checkpoint.reading import Checkpoint
from optimgr._checkpoint.regrouping import Draft
from optimgr._checkpoint.staging import Staged
from optimgr._copying import cloned, tensors_in
from optimgr._edit.edit import Edit
from optimgr._native.optimizers import hooks_postponed
from optimgr._state.param_state import ParamState
from optimgr._state.state_store import StateStore
from optimgr._table.table import ParamTable


def load(
    table: ParamTable,
    store: StateStore,
    edit: Edit,
    hooks: Hooks,
    checkpoint: Checkpoint,
    fit: Fit,
    drafts: list[Draft],
    staged: Staged,
) -> None:
    """The last thing that may fail. What the class makes of the state goes back into `staged`."""
    optimizer = table.optimizer
    for container in _containers(optimizer, set()):
        edit.unless_applied(_refill, container, copy.copy(container))
    entries = {fit.loaded[position]: state.entry for position, state in staged.loose.items()}
    before = {tensor: dict(entry) for tensor, entry in entries.items()}
    others = {p for draft in drafts for p in draft.members}.difference(fit.loaded.values())
    entries |= {tensor: optimizer.state[tensor] for tensor in others if tensor in optimizer.state}
    with edit.unseen(), hooks_postponed(optimizer, "load_state_dict_post") as postponed:
        regrouping.write(table, drafts)
        _refill(optimizer.state, {p: e for p, e in entries.items() if e} | staged.other_state)
        _call(optimizer, checkpoint)
    if overrides(optimizer, "load_state_dict"):
        hooks.postponed += [(optimizer, hook) for hook in postponed]

    state, groups = optimizer.state, {id(g["params"]): g for g in optimizer.param_groups}
    for position, tensor in fit.loaded.items():
        _undo_casts(entry := state.get(tensor, {}), before.get(tensor, {}), tensor.dtype)
        staged.loose[position] = attrs.evolve(staged.loose.get(position, ParamState()), entry=entry)
    staged.other_state.clear()
    staged.other_state.update({k: v for k, v in state.items() if not isinstance(k, torch.Tensor)})
    for record in (draft.record for draft in drafts):
        edit.then(setattr, record, "options", groups.get(id(record.params), record.options))
    edit.then(store.adopt)


def _call(optimizer: Optimizer, checkpoint: Checkpoint) -> None:
    if not overrides(optimizer, "load_state_dict"):
        optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})
        return
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    number = {id(tensor): position for position, tensor in enumerate(tensors)}
    state = {number.get(id(key), key): held for key, held in optimizer.state.items()}
    groups = [
        {**group, "params": [number[id(tensor)] for tensor in group["params"]]}
        for group in optimizer.param_groups
    ]
    optimizer.load_state_dict(
        {**cloned(checkpoint.other_keys), "state": state, "param_groups": groups}
    )


def _containers(optimizer: Optimizer, seen: set[int]) -> Iterator[Any]:
    """The dicts and lists that a load may write to, also in optimizers that this one holds."""
    seen.add(id(optimizer))
    yield vars(optimizer)
    for group in getattr(optimizer, "param_groups", ()):
        yield from (group, group["params"])
    for value in list(vars(optimizer).values()):
        if isinstance(value, dict | list):
            yield value
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, Optimizer) and id(inner) not in seen:
                yield from _containers(inner, seen)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    for key in [key for key in container if key not in contents]:
        del container[key]
    container.update(contents)


def _undo_casts(entry: dict[str, Any], before: dict[str, Any], dtype: torch.dtype) -> None:
    """torch's loading casts all state to the parameter's `dtype`, and garbles strings."""
    for key in entry.keys() & before.keys():
        was, now = ({t.dtype for t in tensors_in(held[key])} for held in (before, entry))
        if isinstance(before[key], str) or (now == {dtype} and was - now):
            entry[key] = before[key]
