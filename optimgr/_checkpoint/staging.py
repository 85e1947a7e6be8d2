"""Copying saved state to where it will live."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimgr._checkpoint import regrouping
from optimgr._checkpoint.fitting import Fit
from optimgr._checkpoint.metadata import dtype_name
from optimgr._checkpoint.reading import Checkpoint
from optimgr._checkpoint.regrouping import Draft
from optimgr._copying import cloned, mapped
from optimgr._edit import Edit
from optimgr._kernels.layout import Layout, require_memory
from optimgr._native.tensors import encoding_of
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
    is_fixed = entries.is_opaque(entry, layout.shape, rule)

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
        if encoding_of(value):
            return cloned(value, tensor.device)
        converts = follows and not is_fixed and not rule.is_scalar(key, value, layout.shape)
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
