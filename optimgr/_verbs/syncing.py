"""Catching up with a model that was edited by hand."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor, nn

from optimgr._edit.edit import Edit
from optimgr._native.modules import NormLayer
from optimgr._results import SyncResult
from optimgr._state.state_store import StateStore
from optimgr._table import model as tree
from optimgr._table.reconciling import roster
from optimgr._table.table import ParamTable
from optimgr._verbs import membership, replacing
from optimgr._verbs.placement import Placement


def sync(table: ParamTable, store: StateStore, edit: Edit, keep_state: bool) -> SyncResult:
    """What was listed and unlisted by hand has not been settled yet, so it shows in the result."""
    names, listed = table.names, roster(table)[0].tolist()
    earlier = sorted({*listed, *table.unlisted.values()} - table.arrivals)
    present = {} if table.model is None else dict(tree.parameters(table.model))
    inside, known = set(map(id, present.values())), {id(table.tensors[slot]) for slot in earlier}
    newcomers = {
        key: tensor
        for tensor in present.values()
        if (key := id(tensor)) not in known
        and key not in names.outsiders
        and membership.can_train(tensor)
    }
    membership.check_trainable(table, newcomers.values())

    heirs, left = {}, []
    for slot in earlier:
        if (name := names.last_seen.get(slot)) is None or id(table.tensors[slot]) in inside:
            continue
        heir = newcomers.get(id(present.get(name)))
        if heir is not None and (table.columns.group[slot] or table.slot_of(heir)):
            heirs[slot] = newcomers.pop(id(heir))
        # The model may still hold a tensor that `replace` was told to give up for this one.
        elif id(present.get(name)) not in names.outsiders:
            left.append(slot)
    added = [tensor for tensor in newcomers.values() if not table.slot_of(tensor)]
    if heirs or left or added:
        table.rule.refuse_if_coupled("follow a change of parameters")

    for slot, heir in heirs.items():
        keep = keep_state and heir.shape == table.layout_of(slot).shape
        edit.replace(slot, heir, replacing.inherited(table, store, slot, heir, keep), None)
    edit.remove(np.array(left, np.int64))
    if added:
        placement = Placement(table)
        membership.take_in(edit, placement, placement.for_new(None, {}), added, {})
    edit.hold(_held_successors(table, heirs))
    replaced = {*heirs, *edit.restart_reshaped(set(listed).difference(heirs, left))}
    serial = table.columns.serial
    before = {int(serial[s]): names.last_seen.get(s) or table.fallback_name(s) for s in earlier}
    edit.apply()
    store.drop_strangers()
    if table.tracker is not None:
        table.tracker.watch()  # A swap of tensors drops their hooks.

    slots = roster(table)[0]
    now = dict(zip(table.columns.serial[slots].tolist(), table.names_of(slots), strict=True))
    named = zip(slots.tolist(), now.values(), strict=True)
    return SyncResult(
        added=tuple(name for serial, name in now.items() if serial not in before),
        removed=tuple(name for serial, name in before.items() if serial not in now),
        replaced=tuple(name for slot, name in named if slot in replaced),
    )


def _held_successors(table: ParamTable, heirs: Mapping[int, Tensor]) -> dict[nn.Module, nn.Module]:
    """The normalisation layers whose parameters take over from those of held ones."""
    if table.model is None or not table.holds:
        return {}
    held = {id(p) for layer in table.holds.layers() for p in tree.direct_parameters(layer)}
    heirs_held = {id(heir) for slot, heir in heirs.items() if id(table.tensors[slot]) in held}
    return {
        layer: parent
        for layer, parent in tree.parents_within(table.model).items()
        if isinstance(layer, NormLayer) and heirs_held & set(map(id, tree.direct_parameters(layer)))
    }
