"""Loading: first all that can be refused or run out of memory, then all that changes."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr import _collector
from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._operations import admission, surgery
from optimgr._operations.checkpoints import (
    fitting,
    hooks,
    layers,
    reading,
    regrouping,
    staging,
    third_party,
)
from optimgr._operations.checkpoints.fitting import Fit, LoadResult
from optimgr._operations.checkpoints.metadata import Metadata
from optimgr._operations.checkpoints.staging import Staged
from optimgr._operations.core import Core
from optimgr._operations.stepping import layouts
from optimgr._registry import model as tree


@_collector.paused()
def load(
    core: Core, manager: Optimizer, saved: object, *, strict: bool, by_position: bool
) -> LoadResult:
    if not isinstance(saved, Mapping):
        raise InvalidTypeError(
            f"load_state_dict takes the dict that state_dict() returned, not {saved!r:.80}."
        )
    owners = hooks.outside_in(manager, core.optimizer, "load_state_dict")
    saved = hooks.pass_through(owners, "load_state_dict_pre", dict(saved))
    checkpoint = reading.read(saved, strict=strict)
    metadata = checkpoint.metadata
    if strict and metadata is not None:
        _check_class(core, metadata)
    slots, _ = surgery.roster(surgery.catch_up(core))
    fit = fitting.fit(core, checkpoint, slots, strict=strict, by_position=by_position)
    with torch.inference_mode(False), torch.no_grad():
        drafts = regrouping.draft(core, checkpoint, fit)
        core.registry.columns.reserve(max(len(fit.members) - len(slots), 0))
        staged = staging.stage(core, checkpoint, fit, drafts)

        if metadata is not None:
            _restore_leavers(core, metadata)
        regrouping.commit(core, checkpoint, fit, drafts)
        _install(core, fit, staged)
        if not core.schema.stock:
            third_party.inform(core, checkpoint, fit, staged)
        if metadata is not None:
            _restore_freezing(core, metadata, fit)
            _restore_regions(core, metadata, fit, staged)
            layers.restore_padding(core, metadata.padding_rows, set(map(id, fit.loaded.values())))
        everything = core.registry.everything()
        core.store.begin(everything[~core.registry.frozen_now(everything)])
    core.tidy()
    hooks.notify(owners[::-1], "load_state_dict_post")
    return fit.result


def _check_class(core: Core, metadata: Metadata) -> None:
    if metadata.optimizer != (name := type(core.optimizer).__name__):
        raise InvalidValueError(
            f"This checkpoint is from {metadata.optimizer}, and the manager wraps {name}. Build "
            "the same optimizer, or pass strict=False if its state means the same."
        )


def _restore_leavers(core: Core, metadata: Metadata) -> None:
    """Removed parameters get the `requires_grad` that they had. Others' are not ours to set."""
    if metadata.unmanaged and core.model is not None:
        departed = set(metadata.departed)
        for name, tensor in tree.parameters(core.model):
            if name in metadata.unmanaged and (name in departed or core.registry.slot_of(tensor)):
                _set_requires_grad(tensor, metadata.unmanaged[name])


def _install(core: Core, fit: Fit, staged: Staged) -> None:
    registry, store = core.registry, core.store
    store.drop(registry.slots_of(list(fit.loaded.values())))
    _follow_layouts(core)
    staged.packed.commit(registry)
    for position, state in staged.loose.items():
        store.install(registry.slot_of(fit.loaded[position]), state)
    for key in [key for key in store.loose if not registry.slot_of(key)]:
        del store.loose[key]
    store.loose.update(staged.other_state)


def _follow_layouts(core: Core) -> None:
    """Catch up with tensors that `match_shapes` or `model.to` changed after they were managed."""
    registry = core.registry
    slots, tensors = surgery.roster(core)
    for slot in slots[layouts.locate(core, slots, tensors) < 0].tolist():
        if registry.tensors[slot].shape != registry.layout_of(slot).shape:
            core.store.drop(np.array([slot]))
            core.frozen_cells.pop(slot, None)
            core.restrictions.pop(slot, None)
        layouts.follow(core, slot)


def _restore_freezing(core: Core, metadata: Metadata, fit: Fit) -> None:
    registry, no_grad = core.registry, set(metadata.no_grad)
    positions, slots = list(fit.loaded), registry.slots_of(list(fit.loaded.values()))
    for position, tensor in fit.loaded.items():
        _set_requires_grad(tensor, position not in no_grad)
    registry.columns.frozen[slots] = np.isin(positions, metadata.frozen)
    for tensor in registry.tensors_at(slots[registry.columns.frozen[slots]]):
        tensor.grad = None
    for position in fit.loaded.keys() & metadata.offloaded:
        core.store.offload(registry.slot_of(fit.loaded[position]))

    wanted, strangers = dict(fit.held), set(map(id, registry.tensors_at(fit.missing)))
    for layer, _ in core.holds.items():
        if layer not in wanted and strangers.isdisjoint(map(id, tree.direct_parameters(layer))):
            core.holds.release(layer)
    for layer, parent in fit.held:
        core.holds.hold(layer, parent)


def _restore_regions(core: Core, metadata: Metadata, fit: Fit, staged: Staged) -> None:
    registry, slots = core.registry, core.registry.slots_of(list(fit.loaded.values()))
    for slot in slots.tolist() if core.frozen_cells else ():
        core.frozen_cells.pop(slot, None)
    for position, cells in staged.frozen_cells.items():
        core.frozen_cells[registry.slot_of(fit.loaded[position])] = cells
    registry.columns.regional[slots] = np.isin(list(fit.loaded), metadata.regional)
    registry.columns.regional[list(core.restrictions)] = True  # They go with pending gradients.


def _set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    if tensor.requires_grad != wanted and tensor.is_leaf and admission.can_train(tensor):
        tensor.requires_grad_(wanted)
