"""`grow`, `prune`, and the state that survives a `replace`."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from optimgr._errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from optimgr._native.modules import own_parameters
from optimgr._operations import regions, targets
from optimgr._operations.core import Core
from optimgr._operations.resizing import owners
from optimgr._operations.resizing.splice import Splice
from optimgr._operations.resizing.storage import resize_in_place
from optimgr._operations.stepping import layouts
from optimgr._operations.targets import Selection, Target
from optimgr._regions import coverage
from optimgr._regions.geometry import Piece, Region, Window
from optimgr._regions.gradient import RegionGradient, pieces_of
from optimgr._regions.indexing import positions_along
from optimgr._regions.merging import union
from optimgr._registry import model as tree
from optimgr._state import clocking, entries
from optimgr._state.cells import Clocks
from optimgr._state.copies import StateCopy


@attrs.frozen(eq=False)
class _Resized:
    """All that a parameter will have, allocated before anything changes."""

    values: Tensor
    state: StateCopy
    frozen_cells: Tensor | None
    restrictions: list[Region] | None
    grad: Tensor | None
    covered: Region | None


def grow(core: Core, target: Target, values: Tensor, dim: int, state_from: Any) -> None:
    selection = targets.select(core, target)
    slots = targets.managed(core, selection).tolist()
    if len(selection.found) != 1:
        raise InvalidValueError(f"grow takes one parameter, not {len(selection.found)}.")
    (tensor,) = selection.tensors
    dim, name = checked_dim(core, tensor, dim), lambda: core.registry.describe(tensor)
    if not isinstance(values, Tensor) or (values.is_complex() and not tensor.is_complex()):
        raise InvalidTypeError(f"The values to add to {name()} must be a tensor of {tensor.dtype}.")
    if not differ_only_along(values.shape, tensor.shape, dim):
        raise InvalidValueError(
            f"Cannot add values of shape {tuple(values.shape)} to {name()}, of shape "
            f"{tuple(tensor.shape)}: they must agree in every dimension but {dim}."
        )
    parents = None if state_from is None else positions(core, tensor, dim, state_from)
    if parents is not None and len(parents) != values.shape[dim]:
        raise InvalidValueError(
            f"state_from picks {len(parents)} slices of {name()} for {values.shape[dim]} new ones."
        )
    splice = Splice(dim, tensor.shape[dim], added=values.shape[dim], parents=parents)
    _resize(core, selection, {slots[0]: splice}, values.to_dense())


def prune(core: Core, target: Target, keep: Any, dim: int) -> None:
    selection = targets.select(core, target)
    splices, picked = {}, {}
    for slot in targets.managed(core, selection).tolist():
        tensor = core.registry.tensors[slot]
        along = checked_dim(core, tensor, dim)
        if (size := tensor.shape[along]) not in picked:
            picked[size] = _each_once(core, tensor, keep, positions(core, tensor, along, keep))
        splices[slot] = Splice(along, size, kept=picked[size])
    _resize(core, selection, splices, 0)


def _each_once(core: Core, tensor: Tensor, keep: Any, kept: Tensor) -> Tensor:
    """Refuse a count, or a mask of zeros and ones, that was passed for indices."""
    if isinstance(keep, int | None) or (len(kept) and kept.bincount().max() > 1):
        raise InvalidValueError(
            f"To prune {core.registry.describe(tensor)}, keep must be a boolean mask or distinct "
            "indices. To copy slices, call grow() with state_from."
        )
    return kept


def checked_dim(core: Core, tensor: Tensor, dim: int) -> int:
    if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
        what = core.registry.describe(tensor)
        raise OutOfRangeError(
            f"There is no dimension {dim!r} in {what}, which has {tensor.ndim}. Name only the "
            "tensors that have it."
        )
    return dim % tensor.ndim


def differ_only_along(first: torch.Size, second: torch.Size, dim: int) -> bool:
    rest = [(*shape[:dim], len(shape), *shape[dim + 1 :]) for shape in (first, second)]
    return rest[0] == rest[1]


def positions(core: Core, tensor: Tensor, dim: int, index: Any) -> Tensor:
    with regions.blaming(core, tensor):
        return positions_along(index, tensor.shape[dim], tensor.device)


def spliced_state(core: Core, slot: int, splice: Splice) -> tuple[StateCopy, Tensor | None]:
    """The slot's state and frozen cells as they will be. New slices are not frozen."""
    schema, tensor = core.schema, core.registry.tensors[slot]
    fresh = splice.added > 0 and splice.parents is None
    regions.check_supported(core, tensor, splice.dim + 1 if fresh else 0)
    layouts.check(core, np.array([slot]), [tensor])
    entry, group = core.store.peek(slot), core.registry.record_of(slot).options
    before = core.store.clocks(slot) or clocking.clocks_from(entry, tensor, schema)
    ticks, *scalars = (splice.apply_to_grid(g, tensor.shape, inherit=True) for g in before.grids)
    after = {
        key: splice.apply(
            value.to_dense(), schema.fresh_value(key, group, value.dtype), inherit=True
        )
        if schema.is_plane(key, value, tensor.shape)
        else entries.cloned(value)
        for key, value in entry.items()
    }
    if (frozen := core.frozen_cells.get(slot)) is not None:
        frozen = splice.apply_to_grid(frozen, tensor.shape, inherit=False)
        frozen = frozen if frozen.any() else None
    clocks = Clocks(ticks, dict(zip(before.scalars, scalars, strict=True)))
    return clocking.recounted(after, clocks), frozen


def _resize(core: Core, selection: Selection, splices: dict[int, Splice], fill: Any) -> None:
    registry = core.registry
    with torch.inference_mode(False), torch.no_grad():
        plans = {slot: _plan(core, slot, splice, fill) for slot, splice in splices.items()}
        layers = _owners(core, selection, splices)
        buffers = [b for layer, s in layers.items() for b in owners.spliced_statistics(layer, s)]
    for slot, plan in plans.items():
        tensor = registry.tensors[slot]
        core.store.drop(np.array([slot]))
        resize_in_place(tensor, plan.values)
        registry.note_layout(slot)
        core.store.install(slot, plan.state)
        core.set_frozen_cells(slot, plan.frozen_cells)
        tensor.grad = plan.grad
        if plan.restrictions is not None:
            core.restrictions[slot] = plan.restrictions
            coverage.end_with_gradient(tensor, core.restrictions, slot)
        if plan.covered is not None:
            coverage.limit(tensor, plan.covered)
            registry.columns.regional[slot] = True
    for buffer, values in buffers:
        resize_in_place(buffer, values)
    for layer, splice in layers.items():
        owners.refit(layer)
        owners.follow_padding(layer, splice)
    core.tidy()


def _plan(core: Core, slot: int, splice: Splice, fill: Any) -> _Resized:
    tensor = core.registry.tensors[slot]
    state, frozen = spliced_state(core, slot, splice)
    values, grad, covered = splice.apply(tensor, fill), tensor.grad, None
    restrictions = core.restrictions.get(slot)
    if restrictions is not None:
        distinct = union(restrictions, tensor.device)
        restrictions = [splice.apply_to_region(region, tensor.device) for region in distinct]
    if isinstance(grad, RegionGradient):
        grad = RegionGradient.of(values, map(splice.apply_to_piece, grad.pieces))
    elif grad is not None and grad.is_sparse:
        grad = _as_sparse(list(map(splice.apply_to_piece, pieces_of(grad))), values)
    elif grad is not None:
        if (covered := coverage.of(grad)) is not None:
            covered = splice.apply_to_region(covered, tensor.device)
        elif splice.added:
            covered = Window(values.shape, Window.whole(tensor.shape).ranges)
        grad = splice.apply(grad, 0)
    return _Resized(values, state, frozen, restrictions, grad, covered)


def _as_sparse(pieces: list[Piece], like: Tensor) -> Tensor:
    if not pieces:
        return torch.zeros(
            like.shape, dtype=like.dtype, device=like.device, layout=torch.sparse_coo
        )
    cells, values = pieces[0].as_cells(pieces[0].region.depth)
    indices = torch.stack(cells.coordinates())
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def _owners(
    core: Core, selection: Selection, splices: dict[int, Splice]
) -> dict[nn.Module, Splice]:
    """The layers whose weight is being resized. A layer goes by its weight, never by its bias."""
    roots = [root for root in (core.model, *(m for m, _ in selection.modules)) if root is not None]
    return {
        layer: splices[slot]
        for root in roots
        for _, layer in tree.modules(root)
        if (slot := core.registry.slot_of(own_parameters(layer).get("weight"))) in splices
    }
