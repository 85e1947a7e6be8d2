"""Copying saved state to where it will live, while the manager is still as it was."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from optimgr._kernels.layout import Layout
from optimgr._operations.checkpoints.fitting import Fit
from optimgr._operations.checkpoints.metadata import dtype_name
from optimgr._operations.checkpoints.reading import Checkpoint
from optimgr._operations.checkpoints.regrouping import Draft
from optimgr._operations.core import Core
from optimgr._schemas import Schema, new_step
from optimgr._state.bulk import Delivery
from optimgr._state.cells import Clocks
from optimgr._state.copies import StateCopy
from optimgr._state.entries import cloned, relaid
from optimgr._state.packing import Entry


@attrs.frozen(kw_only=True, eq=False)
class Staged:
    """It shares nothing with the checkpoint. The dicts go by position."""

    packed: Delivery
    loose: dict[int, StateCopy]
    frozen_cells: dict[int, Tensor]
    other_state: dict[Any, Any]


def stage(core: Core, checkpoint: Checkpoint, fit: Fit, drafts: list[Draft]) -> Staged:
    metadata, schema = checkpoint.metadata, core.schema
    grids, cells = (metadata.clocks, metadata.frozen_cells) if metadata else ({}, {})
    groups = [d.options for d, n in zip(drafts, checkpoint.sizes, strict=True) for _ in range(n)]
    staged = Staged(
        packed=Delivery(core.store, core.backends),
        loose={},
        frozen_cells={i: cloned(cells[i], t.device) for i, t in fit.loaded.items() if i in cells},
        other_state=cloned(checkpoint.other_state),
    )
    for position, tensor in fit.loaded.items():
        entry, group, grid = checkpoint.entries[position], groups[position], grids.get(position)
        if entry and (grid is not None or not staged.packed.offer(tensor, entry, group)):
            dtype = metadata.kinds[metadata.kind_of[position]].dtype if metadata else None
            staged.loose[position] = StateCopy(
                _placed(entry, tensor, group, schema, dtype),
                Clocks(grid.ticks, grid.scalars).copy(tensor.device) if grid else None,
            )
    try:
        staged.packed.write()
    except BaseException:
        staged.packed.cancel()
        raise
    return staged


def _placed(
    entry: Entry, tensor: Tensor, group: Mapping[str, Any], schema: Schema, dtype: str | None
) -> Entry:
    """A copy of `entry` for `tensor`, whose dtype was `dtype` at the save, where that is known.

    State keeps its dtype, unless it had the parameter's and the parameter has another now.
    """
    layout = Layout.of(tensor)

    def follows(value: Tensor) -> bool:
        if dtype is None:
            return schema.stock and (value.is_floating_point() or value.is_complex())
        return dtype_name(value) == dtype

    def place(key: str, value: Any) -> Any:
        if type(value) is dict:
            return {name: place(name, item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(place(key, item) for item in value)
        if key == "step" and schema.rule is not None:
            return new_step(float(value), group, tensor.device)
        if not isinstance(value, Tensor):
            return cloned(value)
        if key == "step":
            on_device = group.get("fused") or group.get("capturable")
            return cloned(value, tensor.device if on_device else None)
        converts = follows(value) and not schema.is_scalar(key, value, layout.shape)
        wanted = layout._replace(dtype=layout.dtype if converts else value.dtype)
        plain = type(value) is Tensor and value.layout is torch.strided
        if plain and hasattr(tensor, "device_mesh") and value.ndim and value.shape == tensor.shape:
            return _shard_like(tensor, value, wanted.dtype)
        if plain and value.shape == wanted.shape and wanted.lane is not None:
            return relaid(value, wanted)
        return value.detach().to(wanted.device, wanted.dtype, copy=True)

    return {key: place(key, value) for key, value in entry.items()}


def _shard_like(sharded: Any, whole: Tensor, dtype: torch.dtype) -> Tensor:
    """This rank's share of state that every rank has whole. It takes no collective."""
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    mesh, placements = sharded.device_mesh, sharded.placements
    shard = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
    return shard.to(sharded.device, dtype, copy=True)
