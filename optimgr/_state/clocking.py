"""Working on some cells of one parameter's state and clocks."""

import numpy as np
import torch

from optimgr._arena.chunks import move_to_huge_pages
from optimgr._copying import tensors_in
from optimgr._kernels.layout import is_one_stretch
from optimgr._optimizers.rule import Entry
from optimgr._regions.geometry import Region
from optimgr._state.clocks import Clocks
from optimgr._state.state_store import StateStore


def opened(store: StateStore, slot: int, depth: int) -> tuple[Entry, Clocks]:
    """The slot's live entry, and clocks at least `depth` deep, for `set_clocks` to take back."""
    if store.table.columns.planes[slot]:  # A lasting loan would pin its chunk.
        state = store.take(slot).copy()
        store.drop(np.array([slot]))
        store.put(slot, state)
    tensor, entry = store.table.tensors[slot], store.entry(slot)
    before = store.clocks(slot) or Clocks.of(entry, tensor, store.table.rule)
    if depth <= before.ticks.ndim:
        return entry, Clocks(before.ticks, dict(before.scalars))
    with torch.inference_mode(False):
        clocks = before.deepened(tensor.shape, depth)
    for large in filter(is_one_stretch, (tensor, clocks.ticks, *tensors_in(entry))):
        move_to_huge_pages(large)
    return entry, clocks


@torch.no_grad()
def restart(store: StateStore, slot: int, region: Region, clocks: Clocks, is_oldest: bool) -> None:
    """Make a region's state as newly built. Unless it `is_oldest`, no other cell is read."""
    table, entry = store.table, store.entry(slot)
    for key, value in entry.items():
        if table.rule.is_plane(key, value, region.shape):
            region.write(value, table.rule.fresh_value(key, table.options_of(slot), value.dtype))
    for grid in clocks.grids:
        region.write(grid, 0)
    if is_oldest and not clocks.recount(entry):
        store.drop(slots := np.array([slot]))
        store.begin(slots)
    else:
        store.set_clocks(slot, clocks)
