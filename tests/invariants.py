"""What holds of a manager's table and store between any two calls."""

import numpy as np


def violations(manager):
    return [law for store in manager._team.stores for law in broken_in(store.table, store)]


def broken_in(table, store):
    packed = set(np.flatnonzero(table.columns.planes).tolist())
    blocks = table.columns.block[list(packed)]
    columns, groups, names = table.columns, table.groups, table.names
    listed, regional = set(table.everything().tolist()), set(np.flatnonzero(columns.regional))
    taken = {slot for slot, tensor in enumerate(table.tensors) if tensor is not None}
    vacant = np.setdiff1d(np.arange(len(columns.rows)), list(taken))
    laws = {
        "records mirror param_groups": groups.mirrors(table.optimizer.param_groups),
        "slots are in the order of the lists": table.roster() is not None,
        "places lead to their tensors": table.are_in_place(table.everything()),
        "a slot is listed, unlisted or vacant": taken == listed | set(table.unlisted.values()),
        "tensors find their slots": {table.slot_of(table.tensors[s]) for s in listed} == listed,
        "slots are counted right": len(table) == len(listed) and len(columns) == len(taken),
        "vacant slots are blank": not columns._bytes[vacant].any(),
        "serial numbers differ": len(set(columns.serial[list(taken)])) == len(taken),
        "groups have their keys": groups.by_key == {r.key: r for r in groups.records},
        "groups know their positions": all(r.position == i for i, r in enumerate(groups.records)),
        "schedules have each group": len(table.schedules.lineage()) == len(groups.records),
        "names belong to tensors": {*names.given, *names.last_seen} <= taken,
        "given names are distinct": names.bearers == {n: s for s, n in names.given.items()},
        "regions are flagged": {*table.frozen_cells, *table.restrictions} <= regional,
        "frozen cells fit, and freeze some": all(
            grid.shape == table.layout_of(slot).shape[: grid.ndim] and grid.any()
            for slot, grid in table.frozen_cells.items()
        ),
        "state is packed or loose": not any(table.tensors[slot] in store.loose for slot in packed),
        "no block is shared": len(set(blocks.tolist()) - {0}) == len(packed),
        "clocks are flagged, on loose state": store.all_clocks().keys() <= regional - packed,
        "what is offloaded or lent is loose": {*store.offloaded, *store.packer.loans}
        <= taken - packed,
    }
    return [law for law, holds in laws.items() if not holds]
