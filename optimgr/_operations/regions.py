"""The verbs that take an index."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optimgr._errors import ConflictError, InvalidValueError, OptimgrError
from optimgr._kernels.layout import Layout
from optimgr._operations import freezing, targets
from optimgr._operations.core import Core
from optimgr._operations.placement import GroupRef
from optimgr._operations.stepping import layouts
from optimgr._operations.targets import Selection, Target
from optimgr._regions import coverage
from optimgr._regions.geometry import Region
from optimgr._regions.indexing import Index, pick
from optimgr._state import clocking
from optimgr._state.cells import deepened


def restrict(core: Core, target: Target, index: Index) -> None:
    for slot, region in _regions(core, target, index).items():
        coverage.restrict(core.registry.tensors[slot], core.restrictions, slot, region)
        core.registry.columns.regional[slot] = True


def freeze(core: Core, target: Target, index: Index, state: str) -> None:
    freezing.check_state_choice(state)
    if state == "offload":
        raise InvalidValueError(
            "Only the state of whole tensors can be offloaded. Leave index out."
        )
    regions = _regions(core, target, index)
    grids = {
        slot: _marked(core.frozen_cells.get(slot), core.registry.tensors[slot], region, True)
        for slot, region in regions.items()
    }
    if state == "drop":
        _reset(core, regions)
    _set_frozen(core, grids)


def thaw(
    core: Core, selection: Selection, index: Index, group: GroupRef | None, given: Mapping[str, Any]
) -> None:
    """Of a tensor that was not training at all, only the region starts to."""
    grids = []
    for tensor in selection.tensors:
        slot, region = core.registry.slot_of(tensor), _region(core, tensor, index)
        before = core.frozen_cells.get(slot) if slot and tensor.requires_grad else _all(tensor)
        grids.append(_marked(before, tensor, region, False))
    freezing.thaw(core, selection, group, given)
    _set_frozen(core, dict(zip(map(core.registry.slot_of, selection.tensors), grids, strict=True)))


@contextmanager
def only_training(core: Core, selection: Selection, index: Index) -> Iterator[None]:
    """After the body has thawed the selection, freeze all of it but the region."""
    tensors = [] if index is None else selection.tensors
    grids = [_marked(_all(p), p, _region(core, p, index), False) for p in tensors]
    yield
    _set_frozen(core, dict(zip(map(core.registry.slot_of, tensors), grids, strict=True)))


def reset_state(core: Core, target: "Target | None", index: Index) -> None:
    _reset(core, _regions(core, target, index))
    core.tidy()


def check_supported(core: Core, tensor: Tensor, depth: int) -> None:
    """Refuse a region of `depth` where it could not train as its own stock optimizer would."""
    schema, name = core.schema, type(core.optimizer).__name__
    if not schema.elementwise:
        cause = (
            f"{name} couples the elements of a tensor. Use whole tensors, or Adam or the like."
            if schema.stock or schema.declared or schema.couples_tensors
            else f"{name} is not known to update each element on its own. If it does, call "
            f"optimgr.register_optimizer({name}, elementwise=True)."
        )
    elif schema.by_rows and depth > 1:
        cause = f"{name} works by rows. Pick whole rows, or use Adam."
    elif core.optimizer.defaults.get("differentiable"):
        cause = "differentiable=True needs whole tensors."
    elif Layout.of(tensor).strides is None:
        cause = "it is not a plain dense tensor."
    else:
        return
    raise ConflictError(f"Cannot treat part of {core.registry.describe(tensor)} apart: {cause}")


@contextmanager
def blaming(core: Core, tensor: Tensor) -> Iterator[None]:
    """Put the parameter's name before what is wrong with an index."""
    try:
        yield
    except OptimgrError as error:
        what = core.registry.describe(tensor)
        raise type(error)(f"Cannot index {what}: {error}") from None


def _region(core: Core, tensor: Tensor, index: Index) -> Region:
    with blaming(core, tensor):
        region = pick(index, tensor.shape, tensor.device).region
    check_supported(core, tensor, region.depth)
    return region


def _regions(core: Core, target: "Target | None", index: Index) -> dict[int, Region]:
    slots = targets.managed(core, targets.select(core, target))
    tensors = core.registry.tensors_at(slots)
    layouts.check(core, slots, tensors)
    return {s: _region(core, p, index) for s, p in zip(slots.tolist(), tensors, strict=True)}


def _all(tensor: Tensor) -> Tensor:
    return torch.ones((), dtype=torch.bool, device=tensor.device)


def _marked(grid: Tensor | None, tensor: Tensor, region: Region, value: bool) -> Tensor:
    """A copy of a boolean grid, which is all False if None, with the region set to `value`."""
    grid = ~_all(tensor) if grid is None else grid.to(tensor.device, copy=True)
    if not region.is_empty:
        grid = deepened(grid, tensor.shape, region.depth)
        region.write(grid, value)
    return grid


def _set_frozen(core: Core, grids: Mapping[int, Tensor]) -> None:
    for slot, grid in grids.items():
        core.registry.columns.regional[slot] = True
        core.set_frozen_cells(slot, grid if grid.any() else None)


@torch.no_grad()
def _reset(core: Core, regions: Mapping[int, Region]) -> None:
    store, registry, schema = core.store, core.registry, core.schema
    work = {}
    for slot, region in regions.items():
        if not region.is_empty and store.peek(slot):
            store.bring_back(slot)
            entry, clocks = work[slot] = clocking.opened(store, slot, region.depth)
            entry.update({k: v.to_dense() for k, v in entry.items() if isinstance(v, Tensor)})
    for slot, (entry, clocks) in work.items():
        region, group = regions[slot], registry.record_of(slot).options
        for key, value in entry.items():
            if schema.is_plane(key, value, region.shape):
                region.write(value, schema.fresh_value(key, group, value.dtype))
        oldest_stays = int(region.read(clocks.ticks).max()) < int(entry.get("step", 0))
        for grid in clocks.grids:
            region.write(grid, 0)
        if oldest_stays:  # Which spares a search through all cells.
            clocking.close(store, slot, clocks)
        else:
            store.install(slot, clocking.recounted(entry, clocks))
    registry.columns.regional[list(regions)] = True
