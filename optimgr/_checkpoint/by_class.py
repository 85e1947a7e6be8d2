"""Checkpoints of a third party's class, which may have a format, and optimizers, of its own."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.optim import Optimizer

from optimgr._checkpoint import regrouping
from optimgr._checkpoint.hooks import Hooks, overrides
from optimgr._checkpoint.reading import Checkpoint
from optimgr._checkpoint.staging import Staged
from optimgr._columns import Ints
from optimgr._copying import cloned, tensors_in
from optimgr._edit import Edit
from optimgr._errors import InvalidValueError
from optimgr._native.optimizers import hooks_postponed
from optimgr._state import ParamState, StateStore
from optimgr._state.joint import OUTER, JointState, is_inner
from optimgr._table import ParamTable
from optimgr._table.nest import held_by


def completed(store: StateStore, slots: Ints, saved: dict[str, Any]) -> dict[str, Any]:
    """What a wrapper's own `state_dict` gave, with the state of each optimizer that it left out."""
    if not isinstance(joint := store.loose, JointState):
        return saved
    present, state = set(tensors_in(saved)), dict(saved["state"])
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    number_of = dict(zip(store.table.tensors_at(slots), numbers, strict=False))
    for name, held in {OUTER: joint.outer, **joint.inner}.items():
        for key, entry in held.items() if present.isdisjoint(tensors_in([*held.values()])) else ():
            if isinstance(key, str):
                state[f"{name}/{key}"] = entry
            elif entry and key in number_of:
                state[number_of[key]] = {**state.get(number_of[key], {}), name: dict(entry)}
    return saved | {"state": state}


def with_groups(table: ParamTable, saved: dict[str, Any]) -> dict[str, Any]:
    """A wrapper that saved without a manager may have them only in its inner optimizer's part."""
    if table.nest and "param_groups" not in saved:
        for part in saved.values():
            if isinstance(part, Mapping) and "param_groups" in part:
                return {"state": {}, "param_groups": part["param_groups"], **saved}
    return saved


def load(edit: Edit, store: StateStore, hooks: Hooks, staged: Staged) -> None:
    """The last thing that may fail. What the class makes of the state goes back into `staged`."""
    (checkpoint, fit, drafts, *_), optimizer = staged, (table := store.table).optimizer
    _check_fits(store, staged)
    for container in _containers(optimizer):
        edit.unless_applied(_refill, container, copy.copy(container))
    entries = {fit.loaded[position]: state.entry for position, state in staged.loose.items()}
    additions = {p: _take_additions(e) for p, e in [*entries.items(), (None, staged.other_state)]}
    before = {tensor: dict(entry) for tensor, entry in entries.items()}
    others = {p for draft in drafts for p in draft.members}.difference(fit.loaded.values())
    kept = {tensor: store.loose[tensor] for tensor in others if tensor in store.loose}
    entries |= {tensor: optimizer.state[tensor] for tensor in kept if tensor in optimizer.state}
    with edit.unseen(), hooks_postponed(optimizer, "load_state_dict_post") as postponed:
        regrouping.write(table, drafts)
        for state in table.nest.states().values():
            state.clear()
        _refill(optimizer.state, {p: e for p, e in entries.items() if e} | staged.other_state)
        _call(table, checkpoint)
        table.nest.share_groups()
    if overrides(optimizer, "load_state_dict"):
        hooks.postponed += postponed

    states = optimizer.state, *table.nest.states().values()
    for tensor, held in ((p, state[p]) for state in states for p in before if p in state):
        _undo_casts(held, before[tensor], tensor.dtype)
    joint: Any = optimizer.state
    if table.nest.has_state_apart:
        (joint := JointState(joint, table.nest)).update(additions.pop(None) | kept)
        joint.update({p: joint.get(p, {}) | more for p, more in additions.items() if more})
    for position, tensor in fit.loaded.items():
        entry = joint.get(tensor, {})
        staged.loose[position] = attrs.evolve(staged.loose.get(position, ParamState()), entry=entry)
    staged.other_state.clear()
    staged.other_state.update({k: v for k, v in joint.items() if not isinstance(k, torch.Tensor)})
    groups = {id(group["params"]): group for group in optimizer.param_groups}
    for record in (draft.record for draft in drafts):
        edit.then(setattr, record, "options", groups.get(id(record.params), record.options))
    edit.then(store.adopt)


def _check_fits(store: StateStore, staged: Staged) -> None:
    (checkpoint, fit, *_), table = staged, store.table
    known = {OUTER, *store.loose.inner} if isinstance(store.loose, JointState) else set()
    keys = (key for held in (*checkpoint.entries, checkpoint.other_state) for key in held)
    for name in {key.partition("/")[0] for key in keys if is_inner(key)} - known:
        raise InvalidValueError(
            f"This checkpoint has the state of an inner {name}, which this {table.title} lacks. "
            "Build it as it was when saved."
        )
    is_whole = len(fit.loaded) == len(checkpoint.entries) and not len(fit.missing)
    if table.nest and not is_whole and any(t.ndim for t in tensors_in(checkpoint.other_keys)):
        raise InvalidValueError(
            f"{table.title} saves its parameters' state in a format of its own, which only loads "
            "whole. Build the model and the optimizer as they were when saved."
        )


def _take_additions(held: dict[Any, Any]) -> dict[str, Any]:
    """What the class knows nothing of."""
    return {key: held.pop(key) for key in list(filter(is_inner, held))}


def _call(table: ParamTable, checkpoint: Checkpoint) -> None:
    optimizer = table.optimizer
    if not overrides(optimizer, "load_state_dict"):
        # torch's own would hook the class, whose other instances may have no tables for that.
        if overrides(optimizer, "__setstate__"):
            held = {"state": optimizer.state, "param_groups": optimizer.param_groups}
            optimizer.__setstate__(held)
        return
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    number = {id(tensor): position for position, tensor in enumerate(tensors)}
    state = {number.get(id(key), key): held for key, held in optimizer.state.items()}
    groups = [{**g, "params": [number[id(p)] for p in g["params"]]} for g in optimizer.param_groups]
    saved = {**cloned(checkpoint.other_keys), "state": state, "param_groups": groups}
    if table.nest:
        optimizer.state.clear()  # The class may hand all of it to the optimizer inside.
    optimizer.load_state_dict(saved)


def _containers(outer: Optimizer) -> Iterator[Any]:
    """The dicts and lists that a load may write to, also in optimizers that this one holds."""
    for optimizer in outer, *dict(held_by(outer)).values():
        yield vars(optimizer)
        for group in getattr(optimizer, "param_groups", ()):
            yield from (group, group["params"])
        yield from (value for value in vars(optimizer).values() if isinstance(value, dict | list))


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
