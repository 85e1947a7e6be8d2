"""Making a checkpoint."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr import _collector
from optimgr._checkpoint import layers
from optimgr._checkpoint.hooks import Hooks, overrides
from optimgr._checkpoint.metadata import (
    Grids,
    GroupFacts,
    Kind,
    Metadata,
    Template,
    dtype_name,
    outline,
    total_steps,
)
from optimgr._columns import Ints
from optimgr._copying import cloned
from optimgr._edit.catching_up import catch_up
from optimgr._state import bulk
from optimgr._state.conforming import unparked
from optimgr._state.state_store import StateStore
from optimgr._table import model as tree
from optimgr._table.groups import METADATA_KEY
from optimgr._table.reconciling import roster
from optimgr._table.table import ParamTable


def save(table: ParamTable, store: StateStore, hooks: Hooks) -> dict[str, Any]:
    """State that has yet to follow its parameter to another dtype does so when it is loaded."""
    hooks.before()
    catch_up(table, store, settling=False)
    slots, tensors = roster(table)
    unparked(table, slots, tensors)
    with _collector.paused(), torch.inference_mode(False), torch.no_grad():
        saved = _as_torch_would(table.optimizer, store, slots)
        saved[METADATA_KEY] = _describe(table, store, slots, saved).encode()
    if saved["param_groups"]:
        # get_optimizer_state_dict drops unknown keys, except inside a group.
        saved["param_groups"][0][METADATA_KEY] = saved[METADATA_KEY]
    result: dict[str, Any] = hooks.after(saved)
    return result


def _as_torch_would(optimizer: Optimizer, store: StateStore, slots: Ints) -> dict[str, Any]:
    groups, start = [], 0
    for group in optimizer.param_groups:
        end = start + len(group["params"])
        groups.append(_plain({**group, "params": None}) | {"params": list(range(start, end))})
        start = end
    if overrides(optimizer, "state_dict"):
        return {"state": {}, "param_groups": groups, **cloned(dict(optimizer.state_dict()))}
    copies = bulk.copies_of(store, slots)
    state = {position: entry for position, entry in enumerate(copies) if entry}
    others = {key: held for key, held in store.loose.items() if not isinstance(key, Tensor)}
    return {"state": state | cloned(others), "param_groups": groups}


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """A copy. Schedules written with numpy leave rates that `weights_only=True` would refuse."""
    return {k: float(v) if isinstance(v, np.float64) else cloned(v) for k, v in options.items()}


def _describe(table: ParamTable, store: StateStore, slots: Ints, saved: dict[str, Any]) -> Metadata:
    state = dict(saved["state"])
    entries = [state.pop(i, {}) for group in saved["param_groups"] for i in group["params"]]
    return Metadata(
        optimizer=table.rule.name,
        **_names(table, slots),
        **_kinds(table, slots, entries),
        other_state={repr(key): outline(held) for key, held in state.items()},
        other_keys={
            repr(key): outline(held)
            for key, held in saved.items()
            if key not in ("state", "param_groups")
        },
        steps=total_steps(entries),
        **_groups(table, saved["param_groups"]),
        **_freezing(table, store, slots),
        **layers.describe(table.model),
        **_regions(table, store, slots),
    )


def _names(table: ParamTable, slots: Ints) -> dict[str, Any]:
    order = slots.tolist()
    in_model, unmanaged = dict[int, str](), {}
    for name, tensor in () if table.model is None else tree.parameters(table.model):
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
    kind_of = [
        kinds.setdefault((*layouts[i], outline(entry)), len(kinds))
        for i, entry in zip(ids, entries, strict=True)
    ]
    return {
        "kinds": [Kind(shape=list(shape), dtype=dtype, state=held) for shape, dtype, held in kinds],
        "kind_of": kind_of,
    }


def _groups(table: ParamTable, saved_groups: list[dict[str, Any]]) -> dict[str, Any]:
    groups, template = table.groups, table.schedules.last_removed()
    rows = zip(groups.records, saved_groups, table.schedules.lineage(), strict=True)
    return {
        "groups": [
            GroupFacts(
                size=record.size,
                keys=list(group),
                label=record.label,
                start=_plain(record.start),
                ancestor=ancestor,
            )
            for record, group, ancestor in rows
        ],
        "labels_issued": groups.labels_issued,
        "last_start": _plain(groups.last_start),
        "group_state": sorted(groups.state_keys, key=repr),
        "last_removed": template and Template(**template),
    }


def _freezing(table: ParamTable, store: StateStore, slots: Ints) -> dict[str, Any]:
    frozen = np.flatnonzero(table.frozen_now(slots)).tolist()
    return {
        "frozen": frozen,
        "no_grad": [i for i, p in enumerate(table.tensors_at(slots)) if not p.requires_grad],
        "offloaded": [i for i in frozen if slots[i] in store.offloaded],
        "held": list(layers.held_by_name(table)),
    }


def _regions(table: ParamTable, store: StateStore, slots: Ints) -> dict[str, Any]:
    """Grids go to the host: every rank loads the metadata, whichever device wrote it."""
    clocks, cells = store.all_clocks(), table.frozen_cells
    order = list(enumerate(slots.tolist())) if clocks or cells else []
    copies = {i: clocks[slot].copy("cpu") for i, slot in order if slot in clocks}
    return {
        "regional": np.flatnonzero(table.columns.regional[slots]).tolist(),
        "clocks": {i: Grids(ticks=copy.ticks, scalars=copy.scalars) for i, copy in copies.items()},
        "frozen_cells": {i: cloned(cells[slot], "cpu") for i, slot in order if slot in cells},
    }
