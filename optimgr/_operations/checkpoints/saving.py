"""Making a checkpoint."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr import _collector
from optimgr._columns import Ints
from optimgr._operations import surgery
from optimgr._operations.checkpoints import hooks, layers
from optimgr._operations.checkpoints.metadata import (
    Grids,
    GroupFacts,
    Kind,
    Metadata,
    Template,
    dtype_name,
    outline,
    total_steps,
)
from optimgr._operations.core import Core
from optimgr._operations.stepping import layouts
from optimgr._registry import model as tree
from optimgr._registry.groups import METADATA_KEY
from optimgr._state import bulk
from optimgr._state.entries import cloned, tensors_in


@_collector.paused()
def save(core: Core, manager: Optimizer) -> dict[str, Any]:
    owners = hooks.outside_in(manager, core.optimizer, "state_dict")
    hooks.notify(owners, "state_dict_pre")
    slots, tensors = surgery.roster(surgery.catch_up(core))
    layouts.check(core, slots, tensors)
    with torch.inference_mode(False), torch.no_grad():
        saved = _as_torch_would(core, slots)
        saved[METADATA_KEY] = _describe(core, slots, tensors, saved).encode()
    if saved["param_groups"]:
        # get_optimizer_state_dict drops unknown keys, except inside a group.
        saved["param_groups"][0][METADATA_KEY] = saved[METADATA_KEY]
    return hooks.pass_through(owners[::-1], "state_dict_post", saved)


def _as_torch_would(core: Core, slots: Ints) -> dict[str, Any]:
    groups, start = [], 0
    for group in core.optimizer.param_groups:
        end = start + len(group["params"])
        groups.append(_plain({**group, "params": None}) | {"params": list(range(start, end))})
        start = end
    if hooks.overrides(core.optimizer, "state_dict"):
        return {"state": {}, "param_groups": groups, **cloned(dict(core.optimizer.state_dict()))}
    copies = bulk.copies_of(core.store, core.registry, slots)
    state = {position: entry for position, entry in enumerate(copies) if entry}
    others = {key: held for key, held in core.store.loose.items() if not isinstance(key, Tensor)}
    return {"state": state | cloned(others), "param_groups": groups}


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """A copy. Schedules written with numpy leave rates that `weights_only=True` would refuse."""
    return {k: float(v) if isinstance(v, np.float64) else cloned(v) for k, v in options.items()}


def _describe(core: Core, slots: Ints, tensors: list[Tensor], saved: dict[str, Any]) -> Metadata:
    state = dict(saved["state"])
    entries = [state.pop(i, {}) for group in saved["param_groups"] for i in group["params"]]
    return Metadata(
        optimizer=type(core.optimizer).__name__,
        **_names(core, slots),
        **_kinds(tensors, entries),
        other_state={repr(key): outline(held) for key, held in state.items()},
        other_keys={
            repr(key): outline(held)
            for key, held in saved.items()
            if key not in ("state", "param_groups")
        },
        steps=total_steps(entries),
        **_groups(core, saved["param_groups"]),
        **_freezing(core, slots, tensors),
        padding_rows=layers.padding_rows(core),
        **_regions(core, slots),
    )


def _names(core: Core, slots: Ints) -> dict[str, Any]:
    registry, order = core.registry, slots.tolist()
    in_model, unmanaged = dict[int, str](), {}
    for name, tensor in () if core.model is None else tree.parameters(core.model):
        if slot := registry.slot_of(tensor):
            in_model.setdefault(slot, name)
        else:
            unmanaged[name] = tensor.requires_grad
    outside = [position for position, slot in enumerate(order) if slot not in in_model]
    generated = [position for position in outside if order[position] not in registry.names.given]
    return {
        "names": [in_model.get(slot) or registry.fallback_name(slot) for slot in order],
        "given": [position for position in outside if order[position] in registry.names.given],
        "generated": generated,
        "membership_changed": registry.membership_changed,
        # Left out where it is not needed, so that equal runs give equal checkpoints.
        "issuer": registry.names.issuer if generated and registry.membership_changed else "",
        "unmanaged": unmanaged,
        "departed": sorted(registry.names.departed),
    }


def _kinds(tensors: list[Tensor], entries: list[Any]) -> dict[str, Any]:
    kinds: dict[tuple[torch.Size, str, str], int] = {}
    kind_of = [
        kinds.setdefault((tensor.shape, dtype_name(tensor), outline(entry)), len(kinds))
        for tensor, entry in zip(tensors, entries, strict=True)
    ]
    return {
        "kinds": [Kind(shape=list(shape), dtype=dtype, state=held) for shape, dtype, held in kinds],
        "kind_of": kind_of,
    }


def _groups(core: Core, saved_groups: list[dict[str, Any]]) -> dict[str, Any]:
    table, template = core.registry.groups, core.schedules.last_removed()
    rows = zip(table.records, saved_groups, core.schedules.lineage(), strict=True)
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
        "labels_issued": table.labels_issued,
        "last_start": _plain(table.last_start),
        "last_removed": template and Template(**template),
    }


def _freezing(core: Core, slots: Ints, tensors: list[Tensor]) -> dict[str, Any]:
    frozen = np.flatnonzero(core.registry.frozen_now(slots)).tolist()

    def is_offloaded(tensor: Tensor) -> bool:
        held = () if tensor.is_cpu else tensors_in(core.store.loose.get(tensor))
        return any(value.is_cpu and value.ndim for value in held)

    return {
        "frozen": frozen,
        "no_grad": [i for i, tensor in enumerate(tensors) if not tensor.requires_grad],
        "offloaded": [i for i in frozen if is_offloaded(tensors[i])],
        "held": list(layers.held_by_name(core)),
    }


def _regions(core: Core, slots: Ints) -> dict[str, Any]:
    """Grids go to the host: every rank loads the metadata, whichever device wrote it."""
    clocks, cells = core.store.all_clocks(), core.frozen_cells
    order = list(enumerate(slots.tolist())) if clocks or cells else []
    copies = {i: clocks[slot].copy("cpu") for i, slot in order if slot in clocks}
    return {
        "regional": np.flatnonzero(core.registry.columns.regional[slots]).tolist(),
        "clocks": {i: Grids(ticks=copy.ticks, scalars=copy.scalars) for i, copy in copies.items()},
        "frozen_cells": {i: cloned(cells[slot], "cpu") for i, slot in order if slot in cells},
    }
