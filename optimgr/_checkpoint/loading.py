"""Loading: first all that can be refused or run out of memory, then all that changes."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr._checkpoint import by_class, fitting, layers, reading, regrouping, several, staging
from optimgr._checkpoint.fitting import Fit, Matching
from optimgr._checkpoint.hooks import Hooks
from optimgr._checkpoint.metadata import Metadata
from optimgr._checkpoint.reading import Checkpoint
from optimgr._checkpoint.staging import Staged
from optimgr._columns import Ints, collector_paused
from optimgr._edit import Edit
from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._results import LoadResult
from optimgr._schedules import fitting_strangers
from optimgr._state import StateStore, catch_up
from optimgr._table import ParamTable, model as tree, roster
from optimgr._verbs import membership


def load(edit: Edit, manager: Optimizer, saved: object, how: Matching) -> LoadResult:
    """Hooks run from the outside in, and then back."""
    guard, method = edit.store.guard, "load_state_dict"
    outer = Hooks(manager, method, guard)
    inner = [Hooks.of_wrapped(table.optimizer, method, guard) for table in edit.tables]
    saved = outer.before(dict(saved)) if isinstance(saved, Mapping) else saved
    parts = list(map(Hooks.before, inner, map(_as_dict, several.split(edit.tables, saved))))
    with collector_paused(), torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        checkpoints = [
            _read(t, part, how.strict) for t, part in zip(edit.tables, parts, strict=True)
        ]
        sizes = [len(checkpoint.sizes) for checkpoint in checkpoints]
        if is_regrouped := sizes != [len(table.groups.records) for table in edit.tables]:
            stack.enter_context(fitting_strangers(edit.table.schedules.among, manager))
        rosters = list(map(_present, edit.stores))
        fits = fitting.fit_all(edit.tables, checkpoints, rosters, how)
        for job in zip(edit.each, inner, checkpoints, fits, rosters, strict=True):
            _write(*job)
        if any(checkpoint.metadata for checkpoint in checkpoints):
            layers.restore_holds(edit, fits)
        if is_regrouped:
            for column, entries in edit.table.schedules.lists_loaded_early(sum(sizes)):
                edit.then(column.write, entries)
        edit.apply()
    for hooks in (*inner, outer):
        hooks.after()
    by_kind = zip(*(attrs.astuple(fit.result, recurse=False) for fit in fits), strict=True)
    return LoadResult(*(tuple(dict.fromkeys(chain(*names))) for names in by_kind))


def _as_dict(saved: object) -> dict[str, Any]:
    if not isinstance(saved, Mapping):
        raise InvalidTypeError(f"Loading takes the dict from state_dict(), not {saved!r:.80}.")
    return dict(saved)


def _read(table: ParamTable, saved: dict[str, Any], strict: bool) -> Checkpoint:
    metadata = (
        checkpoint := reading.read(by_class.with_groups(table, saved), strict=strict)
    ).metadata
    if strict and metadata is not None and metadata.optimizer != table.rule.name:
        raise InvalidValueError(
            f"This checkpoint is from {metadata.optimizer}, and the manager wraps {table.title}. "
            "Build the same optimizer, or pass strict=False if its state means the same."
        )
    return checkpoint


def _present(store: StateStore) -> Ints:
    """The slots in order, after whatever the hooks have done."""
    catch_up(store.table, store, settling=False)
    slots, _ = roster(store.table)
    catch_up(store.table, store, settling=True)
    return slots


def _write(edit: Edit, hooks: Hooks, checkpoint: Checkpoint, fit: Fit, slots: Ints) -> None:
    table, store, metadata = edit.table, edit.store, checkpoint.metadata
    table.columns.reserve(len(fit.members))
    staged = staging.stage(edit, store, checkpoint, fit)
    if table.rule.stock:
        edit.then(regrouping.write, table, staged.drafts)
    else:
        by_class.load(edit, store, hooks, staged)

    edit.restart_reshaped(slots.tolist())
    if metadata is not None:
        edit.then(_restore_leavers, table, metadata)
    edit.rearrange(partial(regrouping.commit, table, checkpoint, fit, staged.drafts))
    edit.then(_install, table, store, staged)
    edit.warm_up(list(fit.loaded.values()) if table.warmups else [], (0, 0))
    if metadata is not None:
        edit.then(_restore_flags, table, metadata, fit)
        layers.restore_sizes(edit, metadata, fit)
        if warming := sorted(metadata.warmups.keys() & fit.loaded.keys()):
            table.warmups.reserve(len(table.tensors) + len(fit.members))
            edit.warm_up([fit.loaded[i] for i in warming], [metadata.warmups[i] for i in warming])
    edit.then(lambda: store.begin((now := table.everything())[~table.frozen_now(now)]))


def _restore_leavers(table: ParamTable, metadata: Metadata) -> None:
    """Removed parameters get the `requires_grad` that they had. Others' are not ours to set."""
    departed = set(metadata.departed)
    for name, tensor in tree.parameters(table.model if metadata.unmanaged else None):
        if name in metadata.unmanaged and (name in departed or table.slot_of(tensor)):
            _set_requires_grad(tensor, metadata.unmanaged[name])


def _install(table: ParamTable, store: StateStore, staged: Staged) -> None:
    slots = table.slots_of(tensors := list(staged.fit.loaded.values()))
    store.drop(slots)
    for slot in slots[table.misfits(slots, tensors)].tolist():
        table.note_layout(slot)
    # A stock optimizer's checkpoint says nothing of frozen regions.
    for slot in slots.tolist() if table.frozen_cells and staged.checkpoint.metadata else ():
        table.set_frozen_cells(slot, None)
    staged.packed.commit()
    for position, state in staged.loose.items():
        store.put(table.slot_of(staged.fit.loaded[position]), state)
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


def _set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    if tensor.requires_grad != wanted and tensor.is_leaf and membership.can_require_grad(tensor):
        tensor.requires_grad = wanted
