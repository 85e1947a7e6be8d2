"""Catching up with a model that was edited by hand."""

import attrs
import numpy as np
from torch import Tensor, nn

from optimgr._native.modules import NormLayer
from optimgr._operations import admission, membership, replacing, surgery, targets
from optimgr._operations.core import Core
from optimgr._operations.placement import Placement
from optimgr._registry import model as tree


@attrs.frozen
class SyncResult:
    """Names, since a removed tensor must not be kept alive. A reshaped one counts as replaced."""

    added: tuple[str, ...]
    removed: tuple[str, ...]
    replaced: tuple[str, ...]


def sync(core: Core, keep_state: bool) -> SyncResult:
    registry, names = core.registry, core.registry.names
    listed = surgery.listed_tensors(core)
    present = {} if core.model is None else dict(tree.parameters(core.model))
    inside = set(map(id, present.values()))
    newcomers = {
        key: tensor
        for tensor in present.values()
        if not registry.slot_of(tensor)
        and (key := id(tensor)) not in names.outsiders
        and admission.can_train(tensor)
    }
    admission.check_trainable(core, newcomers.values())

    heirs, left = {}, []
    for slot, name in names.last_seen.items():
        if id(registry.tensors[slot]) in inside:
            continue
        if (tensor := newcomers.pop(id(present.get(name)), None)) is not None:
            same_shape = tensor.shape == registry.layout_of(slot).shape
            heirs[slot] = replacing.heir(core, slot, tensor, keep_state and same_shape)
        # The model may still hold a tensor that `replace` was told to give up for this one.
        elif id(present.get(name)) not in names.outsiders:
            left.append(registry.tensors[slot])
    added = [tensor for key, tensor in newcomers.items() if key not in listed]
    if heirs or left or added:
        core.refuse_if_coupled("follow a change of parameters")

    held = _held_successors(core, heirs)
    before = {
        int(registry.columns.serial[slot]): names.last_seen.get(slot)
        or registry.fallback_name(slot)
        for slot in registry.everything().tolist()
    }
    _swap_in_lists(core, heirs, listed)
    replacing.succeed(core, heirs, {})
    surgery.follow_groups(core)
    slots = registry.slots_of(left)
    membership.forget(core, slots[slots != 0])
    if added:
        placement = Placement(core)
        membership.take_in(core, placement, placement.for_new(None, {}), added, {})
    for layer, parent in held.items():
        core.holds.hold(layer, parent)
    replaced = {*heirs, *_restart_reshaped(core)}
    _clear_leftovers(core)
    core.tidy()

    slots, _ = surgery.roster(core)
    now = dict(zip(registry.columns.serial[slots].tolist(), registry.names_of(slots), strict=True))
    return SyncResult(
        added=tuple(name for serial, name in now.items() if serial not in before),
        removed=tuple(name for serial, name in before.items() if serial not in now),
        replaced=tuple(
            n for s, n in zip(slots.tolist(), now.values(), strict=True) if s in replaced
        ),
    )


def _swap_in_lists(core: Core, heirs: dict[int, replacing.Heir], listed: dict[int, Tensor]) -> None:
    """Put each heir where its predecessor stands, unless the user has listed it already."""
    swaps = {id(core.registry.tensors[slot]): heir.tensor for slot, heir in heirs.items()}
    for group in core.optimizer.param_groups if swaps else ():
        group["params"][:] = [
            swaps.get(id(tensor), tensor)
            for tensor in group["params"]
            if id(swaps.get(id(tensor))) not in listed
        ]


def _held_successors(
    core: Core, heirs: dict[int, replacing.Heir]
) -> dict[nn.Module, nn.Module | None]:
    """The normalisation layers whose parameters take over from those of held ones."""
    if core.model is None or not core.holds:
        return {}
    held = {id(p) for layer, _ in core.holds.items() for p in tree.direct_parameters(layer)}
    heirs_held = {id(h.tensor) for s, h in heirs.items() if id(core.registry.tensors[s]) in held}
    return {
        layer: parent
        for layer, parent in targets.parents_within(core.model).items()
        if isinstance(layer, NormLayer) and heirs_held & set(map(id, tree.direct_parameters(layer)))
    }


def _restart_reshaped(core: Core) -> list[int]:
    registry = core.registry
    everything = registry.everything().tolist()
    reshaped = [s for s in everything if registry.tensors[s].shape != registry.layout_of(s).shape]
    slots = np.array(reshaped, np.int64)
    core.store.drop(slots)
    admission.forget_regions(core, slots)
    for slot, tensor in zip(reshaped, registry.tensors_at(slots), strict=True):
        registry.note_layout(slot)
        if tensor.grad is not None and tensor.grad.shape != tensor.shape:
            tensor.grad = None
    core.store.begin(slots)
    return reshaped


def _clear_leftovers(core: Core) -> None:
    """Drop the state of tensors that no group lists, and put back hooks that were lost."""
    for key in list(core.store.loose):
        if isinstance(key, Tensor) and not core.registry.slot_of(key):
            del core.store.loose[key]
    if core.tracker is not None:
        core.tracker.watch(core.registry.tensors_at(core.registry.everything()))
