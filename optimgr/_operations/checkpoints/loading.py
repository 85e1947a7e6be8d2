"""Loading: first all that can be refused or run out of memory, then all that changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._operations import admission, surgery
from optimgr._operations.checkpoints import fitting, hooks, layers, reading, regrouping, staging
from optimgr._operations.checkpoints.fitting import Fit, LoadResult
from optimgr._operations.checkpoints.metadata import Metadata
from optimgr._operations.checkpoints.reading import Checkpoint
from optimgr._operations.checkpoints.staging import Staged
from optimgr._operations.core import Core
from optimgr._operations.stepping import layouts
from optimgr._registry import model as tree
from optimgr._state.entries import cloned, tensors_in


def load(
    core: Core, manager: Optimizer, saved: dict[str, Any], *, strict: bool, by_position: bool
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
            _inform_optimizer(core, checkpoint, fit, staged)
        if metadata is not None:
            _restore_freezing(core, metadata, fit, staged)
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
    """Parameters that are about to be removed get the `requires_grad` that they had."""
    if metadata.unmanaged and core.model is not None:
        for name, tensor in tree.parameters(core.model):
            if name in metadata.unmanaged and core.registry.slot_of(tensor):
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
        core.store.follow(slot)
        if core.tracker is not None:
            core.tracker.watch([registry.tensors[slot]])


def _inform_optimizer(core: Core, checkpoint: Checkpoint, fit: Fit, staged: Staged) -> None:
    """Let a third-party class do what it does on a load, now that groups and state are in place."""
    optimizer = core.optimizer
    if not hooks.overrides(optimizer, "load_state_dict"):
        optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})
        surgery.catch_up(core)
        return
    before = {tensor: dict(optimizer.state.get(tensor, {})) for tensor in fit.loaded.values()}
    tensors = surgery.roster(core)[1]
    number = {id(tensor): position for position, tensor in enumerate(tensors)}
    state = {number.get(id(key), key): held for key, held in optimizer.state.items()}
    groups = [
        {**group, "params": [number[id(tensor)] for tensor in group["params"]]}
        for group in optimizer.param_groups
    ]
    optimizer.load_state_dict(
        {**cloned(checkpoint.other_keys), "state": state, "param_groups": groups}
    )
    surgery.catch_up(core)
    for tensor, entry in before.items():
        _undo_casts(optimizer.state.get(tensor, {}), entry, tensor.dtype)
    for position, copy in staged.loose.items():
        if copy.clocks is not None:
            core.store.set_clocks(core.registry.slot_of(fit.loaded[position]), copy.clocks)


def _undo_casts(entry: dict[str, Any], before: dict[str, Any], dtype: torch.dtype) -> None:
    """torch's loading casts all state to the parameter's `dtype`, and garbles strings."""
    for key in entry.keys() & before.keys():
        was, now = ({t.dtype for t in tensors_in(held[key])} for held in (before, entry))
        if isinstance(before[key], str) or (now == {dtype} and was - now):
            entry[key] = before[key]


def _restore_freezing(core: Core, metadata: Metadata, fit: Fit, staged: Staged) -> None:
    registry, no_grad = core.registry, set(metadata.no_grad)
    positions, slots = list(fit.loaded), registry.slots_of(list(fit.loaded.values()))
    for position, tensor in fit.loaded.items():
        _set_requires_grad(tensor, position not in no_grad)
    registry.columns.frozen[slots] = np.isin(positions, metadata.frozen)
    registry.columns.regional[slots] = np.isin(positions, metadata.regional)
    for tensor in registry.tensors_at(slots[registry.columns.frozen[slots]]):
        tensor.grad = None
    for position in fit.loaded.keys() & metadata.offloaded:
        core.store.offload(registry.slot_of(fit.loaded[position]))

    for slot in slots.tolist() if core.frozen_cells else ():
        core.frozen_cells.pop(slot, None)
    for position, cells in staged.frozen_cells.items():
        core.frozen_cells[registry.slot_of(fit.loaded[position])] = cells

    wanted, strangers = dict(fit.held), set(map(id, registry.tensors_at(fit.missing)))
    for layer, _ in core.holds.items():
        if layer not in wanted and strangers.isdisjoint(map(id, tree.direct_parameters(layer))):
            core.holds.release(layer)
    for layer, parent in fit.held:
        core.holds.hold(layer, parent)


def _set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    if tensor.requires_grad != wanted and tensor.is_leaf and admission.can_train(tensor):
        tensor.requires_grad_(wanted)
