"""Making a checkpoint."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr._checkpoint import by_class, layers, metadata, several, template
from optimgr._checkpoint.hooks import Hooks, overrides
from optimgr._checkpoint.metadata import Grids, GroupFacts, Kind, Metadata, dtype_name, outline
from optimgr._columns import Ints, collector_paused
from optimgr._copying import cloned
from optimgr._kernels.devices import unless_out_of_memory
from optimgr._native.distributed import checkpoint_being_loaded
from optimgr._state import StateStore, Stores, bulk, catch_up, unparked
from optimgr._table import METADATA_KEY, ParamTable, keyed, model as tree, roster

_TORCHS = ("state", "param_groups")


def save(manager: Optimizer, stores: Stores) -> dict[str, Any]:
    """Hooks run from the outside in, and then back."""
    (hooks := Hooks(manager, "state_dict", stores[0].guard)).before()
    loading = checkpoint_being_loaded()
    if loading and (blank := template.of(loading, manager, stores[0].table.model)) is not None:
        return blank if loading.asked is manager else cast(dict[str, Any], hooks.after(blank))
    parts = [_save_one(store.table, store) for store in stores]
    saved = several.join([store.table for store in stores], parts) if parts[1:] else parts[0]
    return cast(dict[str, Any], hooks.after(saved))


def _save_one(table: ParamTable, store: StateStore) -> dict[str, Any]:
    """State that has yet to follow its parameter to another dtype does so when it is loaded."""
    (hooks := Hooks.of_wrapped(table.optimizer, "state_dict", store.guard)).before()
    catch_up(table, store, settling=False)
    slots, tensors = roster(table)
    unparked(table, slots, tensors)
    saved: dict[str, Any] = {}
    with collector_paused(), torch.inference_mode(False), torch.no_grad():
        with unless_out_of_memory():  # Stock torch copies nothing, so it could have saved.
            saved = _copy(table, store, slots, on_host=False)
        saved = saved or _copy(table, store, slots, on_host=True)
    if saved["param_groups"]:
        # get_optimizer_state_dict drops unknown keys, except inside a group.
        saved["param_groups"][0][METADATA_KEY] = saved[METADATA_KEY]
    return cast(dict[str, Any], hooks.after(saved))


def _copy(table: ParamTable, store: StateStore, slots: Ints, *, on_host: bool) -> dict[str, Any]:
    saved = _as_torch_would(table.optimizer, store, slots, on_host)
    return saved | {METADATA_KEY: _describe(table, store, slots, saved).encode()}


def _as_torch_would(
    optimizer: Optimizer, store: StateStore, slots: Ints, on_host: bool
) -> dict[str, Any]:
    groups, start, device = [], 0, "cpu" if on_host else None
    for group in optimizer.param_groups:
        end = start + len(group["params"])
        groups.append(_plain({**group, "params": None}) | {"params": list(range(start, end))})
        start = end
    if overrides(optimizer, "state_dict"):
        saved = {"state": {}, "param_groups": groups, **optimizer.state_dict()}
        return cast(dict[str, Any], cloned(by_class.completed(store, slots, saved), device))
    copies = bulk.copies_of(store, slots, on_host=on_host)
    state = {position: entry for position, entry in enumerate(copies) if entry}
    others = {key: held for key, held in store.loose.items() if not isinstance(key, Tensor)}
    return {"state": state | cloned(others, device), "param_groups": groups}


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """A copy. Schedules written with numpy leave rates that `weights_only=True` would refuse."""
    return {k: float(v) if isinstance(v, np.float64) else cloned(v) for k, v in options.items()}


def _describe(table: ParamTable, store: StateStore, slots: Ints, saved: dict[str, Any]) -> Metadata:
    state = dict(saved["state"])
    entries = [state.pop(i, {}) for group in saved["param_groups"] for i in group["params"]]
    frozen = np.flatnonzero(table.frozen_now(slots)).tolist()
    # Grids go to the host: every rank loads the metadata, whichever device wrote it.
    clocks = store.all_clocks(on_host=True)
    cells, tables, warmups = table.frozen_cells, keyed.among(table), table.warmups
    order = list(enumerate(slots.tolist())) if cells or clocks or tables or warmups else []
    copies = {i: clocks[slot].copy() for i, slot in order if slot in clocks}
    return Metadata(
        optimizer=table.rule.name,
        **_names(table, slots),
        **_kinds(table, slots, entries),
        other_state={repr(key): outline(held) for key, held in state.items()},
        other_keys={repr(key): outline(saved[key]) for key in saved if key not in _TORCHS},
        steps=metadata.total_steps(entries),
        **_groups(table, saved["param_groups"]),
        frozen=frozen,
        no_grad=[i for i, p in enumerate(table.tensors_at(slots)) if not p.requires_grad],
        offloaded=[i for i in frozen if slots[i] in store.offloaded],
        held=list(layers.held_by_name(table)),
        **layers.describe(table.model),
        regional=np.flatnonzero(table.columns.regional[slots]).tolist(),
        clocks={i: Grids(ticks=copy.ticks, scalars=copy.scalars) for i, copy in copies.items()},
        frozen_cells={i: cloned(cells[slot], "cpu") for i, slot in order if slot in cells},
        ids={i: tables[slot].directory.digest() for i, slot in order if slot in tables},
        warmups={i: list(warmups.of(slot)) for i, slot in order if any(warmups.of(slot))},
    )


def _names(table: ParamTable, slots: Ints) -> dict[str, Any]:
    order, in_model, unmanaged = slots.tolist(), dict[int, str](), {}
    for name, tensor in tree.parameters(table.model):
        if slot := table.slot_of(tensor):
            in_model.setdefault(slot, name)
        else:
            unmanaged[name] = tensor.requires_grad
    outside = [position for position, slot in enumerate(order) if slot not in in_model]
    generated = [position for position in outside if order[position] not in table.names.given]
    return {
        "names": [in_model.get(slot) or table.fallback_name(slot) for slot in order],
        "given": [position for position in outside if order[position] in table.names.given],
        "generated": generated,
        "membership_changed": table.membership_changed,
        # Left out where it is not needed, so that equal runs give equal checkpoints.
        "issuer": table.names.issuer if generated and table.membership_changed else "",
        "unmanaged": unmanaged,
        "departed": sorted(table.names.departed),
    }


def _kinds(table: ParamTable, slots: Ints, entries: list[Any]) -> dict[str, Any]:
    kinds: dict[tuple[torch.Size, str, str], int] = {}
    ids = table.columns.layout[slots].tolist()
    layouts = {i: (table.layouts[i].shape, dtype_name(table.layouts[i].dtype)) for i in set(ids)}
    pairs = zip(ids, map(outline, entries), strict=True)
    kind_of = [kinds.setdefault((*layouts[i], held), len(kinds)) for i, held in pairs]
    listed = [Kind(shape=list(shape), dtype=dtype, state=held) for shape, dtype, held in kinds]
    return {"kinds": listed, "kind_of": kind_of}


def _groups(table: ParamTable, saved_groups: list[dict[str, Any]]) -> dict[str, Any]:
    groups, template = table.groups, table.schedules.last_removed()
    rows = zip(groups.records, saved_groups, table.schedules.lineage(), strict=True)
    return {
        "groups": [
            GroupFacts(record.size, list(group), record.label, _plain(record.start), ancestor)
            for record, group, ancestor in rows
        ],
        "labels_issued": groups.labels_issued,
        "last_start": _plain(groups.last_start),
        "group_state": sorted(groups.state_keys, key=repr),
        "last_removed": template and metadata.Template(**template),
    }
