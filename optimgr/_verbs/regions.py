"""The verbs that take an index."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._edit import Edit
from optimgr._errors import ConflictError, InvalidValueError, OptimgrError, check_choice
from optimgr._kernels.layout import is_raw, require_memory
from optimgr._regions import Index, Masked, Region, columns_of, deepened, region_of
from optimgr._state import conform
from optimgr._table import ParamTable, check_initialised
from optimgr._verbs import targets

STATE_CHOICES = ("keep", "drop", "offload")


def _named(edit: Edit, slots: Ints, index: Index, eager: bool = False) -> dict[int, Region]:
    table = edit.table
    conform(edit.store, slots, tensors := table.tensors_at(slots), values=False)
    found, region = dict[int, Region](), None
    for slot, tensor in zip(slots.tolist(), tensors, strict=True):
        found[slot] = region = _region(table, tensor, index, eager, region)
    return found


def restrict(edit: Edit, target: Any, index: Index) -> None:
    for each, slots in zip(edit.each, targets.slots_named(edit.tables, target), strict=True):
        for slot, region in _named(each, slots, index, eager=True).items():
            each.then(each.table.restrict, slot, [region])


def freeze(edit: Edit, target: Any, index: Index, state: str) -> None:
    check_choice("state", state, STATE_CHOICES)
    if state == "offload":
        raise InvalidValueError("Only whole tensors' state can be offloaded. Leave index out.")
    for each, slots in zip(edit.each, targets.slots_named(edit.tables, target), strict=True):
        for slot, region in _named(each, slots, index).items():
            tensor, before = each.table.tensors[slot], each.table.frozen_cells.get(slot)
            each.freeze_cells(tensor, _marked(before, tensor, region, True))
        if state == "drop":
            reset_state(each, slots, index)


def thaw(edit: Edit, tensors: list[Tensor], index: Index, *, only: bool) -> None:
    """Freeze again what thawing whole tensors has thawed outside the region.

    With `only`, and in a tensor that was not training at all, that is everything else.
    """
    for tensor in tensors:
        owner = next((table for table in edit.tables if table.slot_of(tensor)), edit.table)
        slot, region = owner.slot_of(tensor), _region(edit.table, tensor, index)
        before = owner.frozen_cells.get(slot)
        if only or not (slot and tensor.requires_grad):
            before = torch.ones((), dtype=torch.bool, device=tensor.device)
        edit.freeze_cells(tensor, _marked(before, tensor, region, False))


@torch.no_grad()
def reset_state(edit: Edit, slots: Ints, index: Index) -> None:
    table, store = edit.table, edit.store
    conform(store, slots, tensors := table.tensors_at(slots), values=False)
    for slot, tensor in zip(slots.tolist(), tensors, strict=True):
        check_initialised(table, tensor)
        with blaming(table, tensor):
            region, clocks = columns_of(index, tensor.shape, tensor.device), None
        if region is not None and store.peek(slot):
            check_supported(table, tensor, region.depth + 1)
            clocks = store.open_columns(slot, region.depth)
        if region is None or clocks is None:
            region = _region(table, tensor, index)
        if all(region.extent) and store.peek(slot):
            entry, clocks = store.loosened(slot), clocks or store.open_cells(slot, region.depth)
            held = {key: value for key, value in entry.items() if isinstance(value, Tensor)}
            for value in held.values():
                require_memory(value)
            edit.bring_back(slot)
            edit.then(store.amend, slot, {k: v.to_dense() for k, v in held.items() if v.is_sparse})
            is_oldest = int(region.read(clocks.ticks).max()) >= int(entry.get("step", 0))
            edit.then(store.restart_cells, slot, region, clocks, is_oldest)
    edit.then(table.mark_regional, slots)


def check_supported(table: ParamTable, tensor: Tensor, depth: int) -> None:
    """Refuse a region of `depth` where it could not train as its own stock optimizer would."""
    cause = table.rule.why_not_regions(depth)
    if cause is None and table.optimizer.defaults.get("differentiable"):
        cause = "differentiable=True needs whole tensors."
    elif cause is None and not is_raw(tensor):
        cause = "it is not a plain dense tensor."
    elif cause is None and not (table.rule.stock or _has_divisible_state(table, tensor)):
        cause = "its state is not one plain value for each element, as when it is quantised."
    if cause is not None:
        raise ConflictError(f"Cannot treat part of {table.describe(tensor)} apart: {cause}")


def _has_divisible_state(table: ParamTable, tensor: Tensor) -> bool:
    shape = table.layout_of(slot).shape if (slot := table.slot_of(tensor)) else tensor.shape
    return table.rule.divides(table.optimizer.state.get(tensor, {}), shape)


@contextmanager
def blaming(table: ParamTable, tensor: Tensor) -> Iterator[None]:
    """Put the parameter's name before what is wrong with an index."""
    try:
        yield
    except OptimgrError as error:
        raise type(error)(f"Cannot index {table.describe(tensor)}: {error}") from None


def _region(
    table: ParamTable, tensor: Tensor, index: Index, eager: bool = False, last: Region | None = None
) -> Region:
    """`last` is what the same index picked of another tensor. They share one copy of a mask."""
    if table.lazy:
        check_initialised(table, tensor)
    grid = last.grid if isinstance(last, Masked) and isinstance(index, Tensor) else None
    if grid is not None and (grid.shape, grid.device) == (tensor.shape[: grid.ndim], tensor.device):
        region: Region = Masked(tensor.shape, grid)
    else:
        with blaming(table, tensor):
            region = region_of(index, tensor.shape, tensor.device, eager)
    check_supported(table, tensor, region.depth)
    return region


def _marked(grid: Tensor | None, tensor: Tensor, region: Region, value: bool) -> Tensor:
    """A copy of a boolean grid, which is all False if None, with the region set to `value`."""
    grid = torch.zeros((), dtype=torch.bool, device=tensor.device) if grid is None else grid
    grid = grid.to(tensor.device, copy=True)
    if not region.is_empty:
        grid = deepened(grid, tensor.shape, region.depth)
        region.write(grid, value)
    return grid
