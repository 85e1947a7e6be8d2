"""Copying saved state to where it will live, and letting a third party's class go over it."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr._checkpoint import regrouping
from optimgr._checkpoint.fitting import Fit
from optimgr._checkpoint.hooks import Hooks, overrides
from optimgr._checkpoint.metadata import dtype_name
from optimgr._checkpoint.reading import Checkpoint
from optimgr._checkpoint.regrouping import Draft
from optimgr._copying import cloned, mapped, tensors_in
from optimgr._edit import Edit
from optimgr._kernels.layout import Layout, require_memory
from optimgr._native.optimizers import hooks_postponed
from optimgr._optimizers.rule import Entry, Group, Rule
from optimgr._state import Clocks, ParamState, StateStore, entries
from optimgr._state.bulk import Delivery
from optimgr._verbs.membership import can_train


class Staged(NamedTuple):
    """A load that is ready to be applied. Its state shares nothing with the checkpoint."""

    checkpoint: Checkpoint
    fit: Fit
    drafts: list[Draft]
    packed: Delivery
    loose: dict[int, ParamState]  # By position.
    other_state: dict[Any, Any]


def stage(edit: Edit, store: StateStore, checkpoint: Checkpoint, fit: Fit) -> Staged:
    table, metadata, rule = store.table, checkpoint.metadata, store.table.rule
    drafts = regrouping.draft(table, checkpoint, fit)
    grids, offloaded = (metadata.clocks, set(metadata.offloaded)) if metadata else ({}, set())
    groups = [d.options for d, n in zip(drafts, checkpoint.sizes, strict=True) for _ in range(n)]
    staged = Staged(checkpoint, fit, drafts, Delivery(store), {}, cloned(checkpoint.other_state))
    for position, tensor in fit.loaded.items():
        entry, group, grid = checkpoint.entries[position], groups[position], grids.get(position)
        if metadata is not None:
            cells = metadata.frozen_cells.get(position)
        else:
            cells = table.frozen_cells.get(table.slot_of(tensor))
            cells = cells if cells is None or cells.shape == tensor.shape[: cells.ndim] else None
        away = position in offloaded and not tensor.is_cpu
        is_plain = grid is None and cells is None and not away
        if is_plain and (not entry or staged.packed.offer(tensor, entry, group)):
            continue
        dtype = metadata.kinds[metadata.kind_of[position]].dtype if metadata else None
        entry = _placed(entry, tensor, group, rule, dtype)
        entry |= entries.suited(entry, tensor, group, rule)
        entry |= (on_host := entries.on_host(entry) if away else {})
        clocks = Clocks(grid.ticks.contiguous(), grid.scalars).copy(tensor.device) if grid else None
        cells = cloned(cells, tensor.device)
        staged.loose[position] = ParamState(entry, clocks, cells, tuple(on_host))
    edit.unless_applied(staged.packed.cancel)
    staged.packed.write()
    return staged


def _placed(entry: Entry, tensor: Tensor, group: Group, rule: Rule, dtype: str | None) -> Entry:
    """A copy of `entry` for `tensor`, whose dtype was `dtype` at the save, where that is known.

    State keeps its dtype, unless it had the parameter's and the parameter has another now.
    """
    layout = Layout.of(tensor)

    def place(key: str, value: Any) -> Any:
        if key == "step" and rule.saves_numbers:
            return rule.new_count(float(value), group, tensor.device)
        if not isinstance(value, Tensor):  # An old torch kept counts as numbers.
            is_due = rule.stock and not rule.by_rows and key in ("step", *rule.scalar_keys)
            return rule.new_count(value, group, tensor.device) if is_due else cloned(value)
        require_memory(value)
        if rule.stock and key in ("step", *rule.scalar_keys):
            return cloned(value, rule.count_device(group, tensor.device))
        if key == "step":
            on_device = group.get("fused") or group.get("capturable")
            return cloned(value, tensor.device if on_device else None)
        follows = dtype_name(value.dtype) == dtype if dtype else rule.stock and can_train(value)
        converts = follows and not rule.is_scalar(key, value, layout.shape)
        wanted = layout._replace(dtype=layout.dtype if converts else value.dtype)
        plain = type(value) is Tensor and value.layout is torch.strided
        if plain and hasattr(tensor, "device_mesh") and value.ndim and value.shape == tensor.shape:
            return _shard_like(tensor, value, wanted.dtype)
        if plain and value.shape == wanted.shape and wanted.lane is not None:
            return entries.relaid(value, wanted)
        return value.detach().to(wanted.device, wanted.dtype, copy=True)

    return {key: mapped(place, value, key) for key, value in entry.items()}


def _shard_like(sharded: Any, whole: Tensor, dtype: torch.dtype) -> Tensor:
    """This rank's share of state that every rank has whole. It takes no collective."""
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    mesh, placements = sharded.device_mesh, sharded.placements
    shard = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
    return shard.to(sharded.device, dtype, copy=True)


def load_by_class(edit: Edit, store: StateStore, hooks: Hooks, staged: Staged) -> None:
    """The last thing that may fail. What the class makes of the state goes back into `staged`."""
    (checkpoint, fit, drafts, *_), optimizer = staged, (table := store.table).optimizer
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
        hooks.postponed += postponed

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
    groups = [{**g, "params": [number[id(p)] for p in g["params"]]} for g in optimizer.param_groups]
    saved = {**cloned(checkpoint.other_keys), "state": state, "param_groups": groups}
    optimizer.load_state_dict(saved)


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
