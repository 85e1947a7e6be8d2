"""Loading: first all that can be refused or run out of memory, then all that changes."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from optimgr import _collector
from optimgr._checkpoint import fitting, layers, reading, regrouping, staging, third_party
from optimgr._checkpoint.fitting import Fit
from optimgr._checkpoint.hooks import Hooks
from optimgr._checkpoint.metadata import Metadata
from optimgr._checkpoint.staging import Staged
from optimgr._edit.catching_up import catch_up
from optimgr._edit.edit import Edit
from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._results import LoadResult
from optimgr._state.state_store import StateStore
from optimgr._table import model as tree
from optimgr._table.reconciling import roster
from optimgr._table.table import ParamTable
from optimgr._verbs import membership


def load(
    table: ParamTable,
    store: StateStore,
    edit: Edit,
    hooks: Hooks,
    saved: object,
    *,
    strict: bool,
    by_position: bool,
) -> LoadResult:
    if not isinstance(saved, Mapping):
        raise InvalidTypeError(
            f"load_state_dict takes the dict that state_dict() returned, not {saved!r:.80}."
        )
    saved = hooks.before(dict(saved))
    with _collector.paused(), torch.inference_mode(False), torch.no_grad():
        checkpoint = reading.read(saved, strict=strict)
        metadata = checkpoint.metadata
        if strict and metadata is not None and metadata.optimizer != table.rule.name:
            raise InvalidValueError(
                f"This checkpoint is from {metadata.optimizer}, and the manager wraps "
                f"{table.rule.name}. Build the same optimizer, or pass strict=False if its state "
                "means the same."
            )
        catch_up(table, store, settling=False)
        slots, _ = roster(table)
        catch_up(table, store, settling=True)
        fit = fitting.fit(table, checkpoint, slots, strict=strict, by_position=by_position)
        drafts = regrouping.draft(table, checkpoint, fit)
        table.columns.reserve(len(fit.members))
        staged = staging.stage(store, edit, checkpoint, fit, drafts)
        if table.rule.stock:
            edit.then(regrouping.write, table, drafts)
        else:
            third_party.load(table, store, edit, hooks, checkpoint, fit, drafts, staged)

        edit.restart_reshaped(slots.tolist())
        if metadata is not None:
            edit.then(_restore_leavers, table, metadata)
        edit.rearrange(partial(regrouping.commit, table, checkpoint, fit, drafts))
        edit.then(_install, table, store, fit, staged)
        if metadata is not None:
            edit.then(_restore_flags, table, metadata, fit)
            layers.restore(table, edit, metadata, fit)
        edit.then(_begin_those_that_train, table, store)
        edit.apply()
    hooks.after()
    return fit.result


def _restore_leavers(table: ParamTable, metadata: Metadata) -> None:
    """Removed parameters get the `requires_grad` that they had. Others' are not ours to set."""
    if metadata.unmanaged and table.model is not None:
        departed = set(metadata.departed)
        for name, tensor in tree.parameters(table.model):
            if name in metadata.unmanaged and (name in departed or table.slot_of(tensor)):
                _set_requires_grad(tensor, metadata.unmanaged[name])


def _install(table: ParamTable, store: StateStore, fit: Fit, staged: Staged) -> None:
    slots = table.slots_of(tensors := list(fit.loaded.values()))
    store.drop(slots)
    for slot in slots[table.locate(slots, tensors) < 0].tolist():
        table.note_layout(slot)
    for slot in slots.tolist() if table.frozen_cells and staged.replaces_cells else ():
        table.set_frozen_cells(slot, None)
    staged.packed.commit()
    for position, state in staged.loose.items():
        store.put(table.slot_of(fit.loaded[position]), state)
    for key in [key for key in store.loose if not table.slot_of(key)]:
        del store.loose[key]
    store.loose.update(staged.other_state)


def _restore_flags(table: ParamTable, metadata: Metadata, fit: Fit) -> None:
    positions, slots = list(fit.loaded), table.slots_of(list(fit.loaded.values()))
    frozen, no_grad = np.isin(positions, metadata.frozen), set(metadata.no_grad)
    for position, tensor in fit.loaded.items():
        _set_requires_grad(tensor, position not in no_grad)
    for tensor in table.tensors_at(slots[frozen]):
        tensor.grad = None
    regional = np.isin(positions, [*metadata.regional, *metadata.clocks])
    table.set_flags(slots, frozen=frozen, regional=regional)


def _begin_those_that_train(table: ParamTable, store: StateStore) -> None:
    slots = table.everything()
    store.begin(slots[~table.frozen_now(slots)])


def _set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    if tensor.requires_grad != wanted and tensor.is_leaf and membership.can_require_grad(tensor):
        tensor.requires_grad_(wanted)
