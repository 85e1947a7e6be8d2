"""Putting new tensors in the places of managed ones."""

from collections.abc import Mapping
from itertools import islice

import attrs
import numpy as np
from torch import Tensor, nn

from optimgr._errors import InvalidValueError
from optimgr._kernels.layout import Layout
from optimgr._native.modules import NormLayer, own_parameters
from optimgr._operations import admission, freezing, membership, targets
from optimgr._operations.core import Core
from optimgr._operations.placement import Placement
from optimgr._operations.resizing import verbs as resizing
from optimgr._operations.resizing.splice import Splice
from optimgr._operations.targets import Selection, Target
from optimgr._regions.indexing import Index
from optimgr._registry import model as tree
from optimgr._registry.names import SEARCH_LIMIT
from optimgr._state.copies import StateCopy


@attrs.frozen(eq=False)
class Heir:
    """The tensor that takes over a slot, and what it inherits besides the group."""

    tensor: Tensor
    state: StateCopy | None = None
    frozen_cells: Tensor | None = None


def replace(
    core: Core, old: Target, new: Target, keep_state: bool, survivors: Index, dim: int
) -> None:
    registry = core.registry
    leaving, coming = targets.select(core, old), targets.select(core, new, naming=True)
    slots = targets.managed(core, leaving)
    staying = {*coming.found, *_tied_elsewhere(core, leaving)}
    arrivals = {key: p for key, p in coming.found.items() if key not in leaving.found}
    if arrivals or len(slots):
        core.refuse_if_coupled("replace any")
    for tensor in arrivals.values():
        if registry.slot_of(tensor):
            raise InvalidValueError(
                f"{registry.describe(tensor)} is already managed, so it cannot replace another "
                "parameter. Call remove() on the old one instead."
            )
    admission.check_trainable(core, arrivals.values())
    heirs: dict[int, Heir] = {}
    for before, after in _pairs(leaving, coming):
        slot = registry.slot_of(before)
        if slot and slot not in heirs and id(before) not in staying and id(after) in arrivals:
            del arrivals[id(after)]
            # Beside a weight that is cut along its columns, a bias stays as it is.
            uncut = before.ndim <= dim and before.shape == after.shape and len(slots) > 1
            if survivors is None or uncut:
                heirs[slot] = heir(core, slot, after, keep_state or survivors is not None)
            else:
                heirs[slot] = _heir_to_survivors(core, slot, after, survivors, dim)
    placement = Placement(core)
    record = registry.record_of(int(slots[0])) if len(slots) else placement.for_new(None, {})
    # What is put around a module that stays, such as an adapter, is there to be trained.
    whole = len(slots) > 0 and leaving.found.keys().isdisjoint(coming.found)
    all_frozen = whole and bool(registry.frozen_now(slots).all())
    held = _held_counterparts(core, leaving, coming, all_frozen)
    for layer in targets.covered_modules(core, leaving) if core.holds else ():
        core.holds.release(layer)
    for slot, successor in heirs.items():
        holder = registry.record_of(slot)
        index = holder.index(int(registry.columns.place[slot]))
        holder.params[index] = successor.tensor
    succeed(core, heirs, coming.given)
    if arrivals:
        added = membership.take_in(core, placement, record, list(arrivals.values()), coming.given)
        freezing.freeze_slots(core, added if all_frozen else added[:0])
    stays = [id(tensor) in staying for tensor in registry.tensors_at(slots)]
    membership.forget(core, slots[~np.array(stays, np.bool_)])
    for layer, parent in held.items():
        core.holds.hold(layer, parent)
    core.tidy()


def heir(core: Core, slot: int, tensor: Tensor, keep_state: bool) -> Heir:
    """Plan a succession. Frozen regions pass on wherever the shape stays."""
    shape = core.registry.layout_of(slot).shape
    if tensor.shape != shape and keep_state:
        raise InvalidValueError(
            f"Cannot keep the state of {core.registry.describe(core.registry.tensors[slot])}: its "
            f"shape is {tuple(shape)} and the new one's is {tuple(tensor.shape)}. Pass "
            "survivors=, or leave keep_state out to start fresh."
        )
    cells = core.frozen_cells.get(slot) if tensor.shape == shape else None
    if not keep_state:
        return Heir(tensor, None, cells)
    state, old = core.store.copy_of(slot), core.registry.layout_of(slot)
    return Heir(tensor, state.moved(old, Layout.of(tensor), core.schema), cells)


def _heir_to_survivors(core: Core, slot: int, tensor: Tensor, survivors: Index, dim: int) -> Heir:
    old = core.registry.tensors[slot]
    dim = resizing.checked_dim(core, old, dim)
    kept = resizing.positions(core, old, dim, survivors)
    if not resizing.differ_only_along(old.shape, tensor.shape, dim) or len(kept) > tensor.size(dim):
        raise InvalidValueError(
            f"{len(kept)} slices along dimension {dim} of {core.registry.describe(old)}, of shape "
            f"{tuple(old.shape)}, cannot lead a tensor of shape {tuple(tensor.shape)}."
        )
    splice = Splice(dim, old.size(dim), kept, added=tensor.size(dim) - len(kept))
    state, cells = resizing.spliced_state(core, slot, splice)
    before = Layout.of(old)._replace(shape=tensor.shape)
    return Heir(tensor, state.moved(before, Layout.of(tensor), core.schema), cells)


def succeed(core: Core, heirs: Mapping[int, Heir], names: Mapping[int, str]) -> None:
    """Hand slots over. The caller puts the new tensors in the groups' lists."""
    registry, slots = core.registry, np.fromiter(heirs, np.int64)
    frozen = slots[registry.frozen_now(slots)]
    admission.let_go(core, slots)
    core.store.drop(slots)
    for slot, successor in heirs.items():
        registry.tensors[slot].grad = None
        registry.rebind(slot, successor.tensor)
        registry.note_layout(slot)
        if name := names.get(id(successor.tensor)):
            registry.rename(slot, name)
        if successor.state is not None:
            core.store.install(slot, successor.state)
        if successor.frozen_cells is not None:
            core.set_frozen_cells(slot, successor.frozen_cells.to(successor.tensor.device))
    registry.columns.frozen[slots] = False
    freezing.freeze_slots(core, frozen)
    admission.welcome(core, slots)


def _tied_elsewhere(core: Core, leaving: Selection) -> set[int]:
    """The ids of the old modules' parameters that the rest of the model goes on using."""
    if core.model is None or not leaving.modules:
        return set()
    inside = targets.covered_modules(core, leaving)
    return leaving.found.keys() & {
        id(tensor)
        for _, module in islice(tree.modules(core.model), SEARCH_LIMIT)
        if module not in inside
        for tensor in islice(own_parameters(module).values(), SEARCH_LIMIT)
    }


def _sole_module(selection: Selection) -> nn.Module | None:
    if len(selection.modules) == 1:
        module = selection.modules[0][0]
        if len({id(tensor) for _, tensor in tree.parameters(module)}) == len(selection.found):
            return module
    return None


def _pairs(leaving: Selection, coming: Selection) -> list[tuple[Tensor, Tensor]]:
    """By relative name between two modules, else by position."""
    old, new = _sole_module(leaving), _sole_module(coming)
    if old is None or new is None:
        return list(zip(leaving.tensors, coming.tensors, strict=False))
    theirs = dict(tree.parameters(new))
    return [(tensor, theirs[name]) for name, tensor in tree.parameters(old) if name in theirs]


def _held_counterparts(
    core: Core, leaving: Selection, coming: Selection, all_frozen: bool
) -> dict[nn.Module, nn.Module | None]:
    """The new normalisation layers that stand where held ones stood, with their parents."""
    if not core.holds:
        return {}
    parents = targets.covered_modules(core, coming)
    held: dict[nn.Module, nn.Module | None] = {}
    for (old, _), (new, _) in zip(leaving.modules, coming.modules, strict=False):
        paths = {path for path, layer in tree.modules(old) if layer in core.holds}
        for path, layer in tree.modules(new):
            if isinstance(layer, NormLayer) and (path in paths or (paths and all_frozen)):
                held[layer] = parents[layer]
    return held
