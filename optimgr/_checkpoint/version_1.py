"""Opening pickles of format version 1, which name private classes that are gone.

Their modules are stood in for, so no module of the package may take one of the names in `_GONE`.
Most classes come back as bags of attributes, from which the migrations read the present fields.
"""

import sys
import weakref
from types import ModuleType
from typing import Any

import numpy as np

from optimgr import _results
from optimgr._formats import MANAGER, SNAPSHOT
from optimgr._schedules.lists import Kind
from optimgr._table.groups import Group, GroupRecord, _Options
from optimgr._verbs.snapshots import Snapshot


class _Bag:
    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _Wiring(_Bag):
    """Hooks that came along with an optimizer that pickles all its attributes."""

    _core: Any

    def __call__(self, param_group: dict[str, Any]) -> None:
        type(self._core.optimizer).add_param_group(self._core.optimizer, param_group)

    def before_step(self, *_: Any) -> None: ...

    after_load = before_step


# These two refer to each other, so either may be unpickled first.


class _Group(Group):
    def __setstate__(self, state: Any) -> None:
        self._record, self.__class__ = state["_record"], Group  # type: ignore[assignment]


class _GroupRecord(GroupRecord):
    def __setstate__(self, state: dict[str, Any]) -> None:
        facts = {key: state[key] for key in ("options", "start", "label", "params", "size")}
        GroupRecord.__init__(self, **facts, seen_as=weakref.ref(state["handle"]))
        self.kept = state["handle"]


def _manager(state: dict[str, Any]) -> dict[str, Any]:
    core = state["_core"]
    registry, store, names = core.registry, core.store, core.registry.names
    slots = [slot for slot, tensor in enumerate(registry.tensors) if tensor is not None]
    rows = np.ascontiguousarray(registry.columns._bytes).view([*_SLOT, ("", "V18")])[slots, 0]
    place, kinds = {slot: i for i, slot in enumerate(slots)}, registry.layouts._layouts

    def by_place(facts: dict[int, Any]) -> dict[int, Any]:
        return {place[slot]: fact for slot, fact in facts.items()}

    return {
        **(vars(registry) | vars(registry.groups) | vars(names)),
        **{key: rows[key].tolist() for key in ("serial", "frozen", "regional")},
        "optimizer": core.optimizer,
        "backend": core.backends.args[0],
        "track_grads": core.tracker is not None,
        "auto_compact": core.auto_compact,
        "unwrapped": core.unwrapped,
        "state_keys": set(),
        "came_trained": True,
        "groups": [vars(record).pop("kept", record.handle) for record in registry.groups.records],
        "tensors": [registry.tensors[slot] for slot in slots],
        "layouts": {kind: tuple(layout) for kind, layout in kinds.items()},
        "layout_of": rows["layout"].tolist(),
        "given": by_place(names.given),
        "last_seen": by_place(names.last_seen),
        "frozen_cells": by_place(core.frozen_cells),
        "clocks": by_place({slot: _grids(clocks) for slot, clocks in store._clocks.items()}),
        "offloaded": by_place(store.offloaded),
        "held": core.holds.held,
        "schedules": _schedules(core.schedules),
    }


def _schedules(old: Any) -> dict[str, Any]:
    def share(seat: Any) -> tuple[int, dict[str, Any], dict[int, Any]]:
        entries = {i: seat.entries[c] for i, c in enumerate(old._columns) if c in seat.entries}
        return seat.ancestor, seat.options, entries

    return {
        "roots": old._roots,
        "lists": [(column.scheduler, column.name, column.kind.name) for column in old._columns],
        "lineage": old._lineage,
        "originals": list(map(share, old._originals.values())),
        "retired": old._retired and share(old._retired),
        "retired_at": old._retired_at,
        "warned": old._warned,
    }


def _snapshot(state: dict[str, Any]) -> dict[str, Any]:
    def saved(item: Any) -> dict[str, Any]:
        held = item.state and (item.state.entry, _grids(item.state.clocks))
        return {**vars(item), "layout": tuple(item.layout), "state": held, "group": None}

    return {"parameters": list(map(saved, state["_parameters"])), "buffers": state["_buffers"]}


def _grids(clocks: Any) -> Any:
    return clocks and (clocks.ticks, clocks.scalars)


_SLOT = [("serial", "i8"), ("", "V8"), ("layout", "i4"), ("frozen", "?"), ("regional", "?")]
_REPORTS = ("BackendShare", "CompactionResult", "Stats")
_BAGS = """
    _kernels.backends.Backends _operations.core.Core _operations.snapshots._Saved
    _registry.groups.Groups _registry.holds.Holds _registry.layouts.Layouts _registry.names.Names
    _registry.registry.Registry _registry.registry.Slots _registry.tracking.Tracker
    _schedules.columns.Column _schedules.schedules.Schedules _schedules.seat.Seat
    _state.cells.Clocks _state.copies.StateCopy _state.store.StateStore
"""
_GONE: dict[str, dict[str, Any]] = {
    **{package: {} for package in ("_operations", "_operations.checkpoints", "_registry")},
    "_operations.checkpoints.fitting": {"LoadResult": _results.LoadResult},
    "_operations.checkpoints.hooks": {"before_own_load": _Wiring.before_step},
    "_operations.reporting": {name: getattr(_results, name) for name in _REPORTS},
    "_operations.snapshots": {"Snapshot": Snapshot},
    "_operations.syncing": {"SyncResult": _results.SyncResult},
    "_operations.wrapping": {"_Wiring": _Wiring},
    "_registry.groups": {"Group": _Group, "GroupRecord": _GroupRecord, "_Options": _Options},
    "_schedules.columns": {"Kind": Kind},
    "lightning._shapes": {"_match_shapes": _Wiring.before_step},
}


def register() -> None:
    MANAGER.migrations[1], SNAPSHOT.migrations[1] = _manager, _snapshot
    for name, _, cls in (path.rpartition(".") for path in _BAGS.split()):
        _GONE.setdefault(name, {})[cls] = _Bag
    for name, members in _GONE.items():
        sys.modules[f"optimgr.{name}"] = module = ModuleType(f"optimgr.{name}")
        vars(module).update(members)
