"""The verbs that take an index."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from optimgr._edit.edit import Edit
from optimgr._errors import ConflictError, InvalidValueError, OptimgrError
from optimgr._kernels.layout import Layout, require_memory
from optimgr._regions.geometry import Region, deepened
from optimgr._regions.indexing import Index, pick
from optimgr._state import clocking
from optimgr._state.conforming import conform
from optimgr._state.state_store import StateStore
from optimgr._table.table import ParamTable
from optimgr._verbs import freezing, targets
from optimgr._verbs.targets import Selection, Target

Regions = Mapping[int, Region]  # By slot.


def named(table: ParamTable, store: StateStore, target: "Target | None", index: Index) -> Regions:
    slots = targets.managed(table, targets.select(table, target))
    conform(store, slots, tensors := table.tensors_at(slots), values=False)
    return {s: _region(table, p, index) for s, p in zip(slots.tolist(), tensors, strict=True)}


def restrict(table: ParamTable, edit: Edit, regions: Regions) -> None:
    for slot, region in regions.items():
        edit.then(table.restrict, slot, [region])


def freeze(table: ParamTable, store: StateStore, edit: Edit, regions: Regions, state: str) -> None:
    freezing.check_state_choice(state)
    if state == "offload":
        raise InvalidValueError(
            "Only the state of whole tensors can be offloaded. Leave index out."
        )
    for slot, region in regions.items():
        tensor = table.tensors[slot]
        edit.freeze_cells(tensor, _marked(table.frozen_cells.get(slot), tensor, region, True))
    if state == "drop":
        reset_state(table, store, edit, regions)


def thaw(table: ParamTable, edit: Edit, selection: Selection, index: Index, *, only: bool) -> None:
    """Freeze again what thawing the whole selection has thawed outside the region.

    With `only`, and in a tensor that was not training at all, that is everything else.
    """
    for tensor in selection.tensors:
        slot, region = table.slot_of(tensor), _region(table, tensor, index)
        before = table.frozen_cells.get(slot)
        if only or not (slot and tensor.requires_grad):
            before = torch.ones((), dtype=torch.bool, device=tensor.device)
        edit.freeze_cells(tensor, _marked(before, tensor, region, False))


@torch.no_grad()
def reset_state(table: ParamTable, store: StateStore, edit: Edit, regions: Regions) -> None:
    for slot, region in regions.items():
        if not region.is_empty and store.peek(slot):
            entry, clocks = clocking.opened(store, slot, region.depth)
            held = {key: value for key, value in entry.items() if isinstance(value, Tensor)}
            for value in held.values():
                require_memory(value)
            edit.bring_back(slot)
            edit.then(store.amend, slot, {k: v.to_dense() for k, v in held.items() if v.is_sparse})
            is_oldest = int(region.read(clocks.ticks).max()) >= int(entry.get("step", 0))
            edit.then(clocking.restart, store, slot, region, clocks, is_oldest)
    edit.then(table.mark_regional, list(regions))


def check_supported(table: ParamTable, tensor: Tensor, depth: int) -> None:
    """Refuse a region of `depth` where it could not train as its own stock optimizer would."""
    cause = table.rule.why_not_regions(depth)
    if cause is None and table.optimizer.defaults.get("differentiable"):
        cause = "differentiable=True needs whole tensors."
    elif cause is None and Layout.of(tensor).strides is None:
        cause = "it is not a plain dense tensor."
    if cause is not None:
        raise ConflictError(f"Cannot treat part of {table.describe(tensor)} apart: {cause}")


@contextmanager
def blaming(table: ParamTable, tensor: Tensor) -> Iterator[None]:
    """Put the parameter's name before what is wrong with an index."""
    try:
        yield
    except OptimgrError as error:
        raise type(error)(f"Cannot index {table.describe(tensor)}: {error}") from None


def _region(table: ParamTable, tensor: Tensor, index: Index) -> Region:
    with blaming(table, tensor):
        region = pick(index, tensor.shape, tensor.device).region
    check_supported(table, tensor, region.depth)
    return region


def _marked(grid: Tensor | None, tensor: Tensor, region: Region, value: bool) -> Tensor:
    """A copy of a boolean grid, which is all False if None, with the region set to `value`."""
    grid = torch.tensor(False, device=tensor.device) if grid is None else grid
    grid = grid.to(tensor.device, copy=True)
    if not region.is_empty:
        grid = deepened(grid, tensor.shape, region.depth)
        region.write(grid, value)
    return grid
