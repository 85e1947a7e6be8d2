"""A manager's facts as the fields of a pickle: plain data, and the user's own objects.

The optimizer pickles its groups and state itself. Nothing here reads the model on the way back,
since one that holds its manager is then only half unpickled.
"""

from typing import Any

import numpy as np

from optimgr._state import Clocks, StateStore
from optimgr._table import ParamTable, follow_groups

TABLE_FIELDS = ("serials_issued", "founders", "membership_changed")
GROUPS_FIELDS = ("named", "last_start", "labels_issued", "state_keys", "came_trained")
COLUMNS = ("serial", "frozen", "regional")


def to_fields(table: ParamTable, store: StateStore) -> dict[str, Any]:
    """A *parameter's* facts are listed, or keyed by its place in that list."""
    slots, names = table.everything(), table.names
    place = {slot: i for i, slot in enumerate(slots.tolist())}

    def by_place(facts: dict[int, Any]) -> dict[int, Any]:
        return {place[slot]: fact for slot, fact in facts.items() if slot in place}

    kinds = table.columns.layout[slots].tolist()
    clocks = {slot: (each.ticks, each.scalars) for slot, each in store.all_clocks().items()}
    return {
        **{key: getattr(table, key) for key in TABLE_FIELDS},
        **{key: getattr(table.groups, key) for key in GROUPS_FIELDS},
        **{key: table.columns.rows[key][slots].tolist() for key in COLUMNS},
        "groups": [record.handle for record in table.groups.records],
        "tensors": table.tensors_at(slots),
        "layouts": {kind: tuple(table.layouts[kind]) for kind in set(kinds)},
        "layout_of": kinds,
        "given": by_place(names.given),
        "last_seen": by_place(names.last_seen),
        "outsiders": [
            *names.outsiders.values(),
            *(table.tensors[s] for s in table.unlisted.values()),
        ],
        "departed": sorted(names.departed),
        "issuer": names.issuer,
        "frozen_cells": by_place(table.frozen_cells),
        "clocks": by_place(clocks),
        "warmups": by_place({s: table.warmups.of(s) for s in table.warmups.slots().tolist()}),
        "offloaded": by_place(store.offloaded),
        "held": [(k, up, table.holds.mode_of(k)) for k, up in table.holds.layers().items()],
        "schedules": table.schedules.to_plain(),
    }


def from_fields(table: ParamTable, store: StateStore, fields: dict[str, Any]) -> None:
    """For a new table and store."""
    slots = table.enrol(fields["tensors"], map(fields["layouts"].get, fields["layout_of"]))
    table.recall(slots, {k: fields[k] for k in TABLE_FIELDS}, {k: fields[k] for k in COLUMNS})

    def by_slot(key: str) -> dict[int, Any]:
        return {int(slots[place]): fact for place, fact in fields.get(key, {}).items()}

    table.names.recall(by_slot("given"), by_slot("last_seen"), fields["departed"], fields["issuer"])
    table.names.forget([], fields["outsiders"])
    table.groups.recall(fields["groups"], {key: fields[key] for key in GROUPS_FIELDS})
    table.schedules.take_plain(fields["schedules"])
    follow_groups(table)
    for slot, grid in by_slot("frozen_cells").items():
        table.set_frozen_cells(slot, grid)
    for slot, grids in by_slot("clocks").items():
        store.set_clocks(slot, Clocks(*grids))
    if warmups := by_slot("warmups"):
        table.warmups.set(np.array(list(warmups)), list(warmups.values()))
    for slot, keys in by_slot("offloaded").items():
        store.amend(slot, {}, tuple(keys))
    for layer, parent, mode in fields["held"]:
        table.holds.hold({layer: parent})
        layer.train(mode)
