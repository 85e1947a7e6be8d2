"""Going between one step count for a tensor and one for each of its cells."""

from typing import Any

import torch
from torch import Tensor

from optimgr._kernels.layout import is_one_stretch
from optimgr._kernels.memory import move_to_huge_pages
from optimgr._schemas import Schema
from optimgr._state import entries
from optimgr._state.cells import Clocks
from optimgr._state.copies import StateCopy
from optimgr._state.packing import Entry
from optimgr._state.store import StateStore


def clocks_from(entry: Entry, tensor: Tensor, schema: Schema) -> Clocks:
    """The depth-0 clocks that ordinary state stands for.

    Where the optimizer counts no steps, 1 says only that the first one has been taken.
    """
    has_state = any(value is not None for value in entry.values())
    with torch.inference_mode(False):
        count = int(entry.get("step", has_state))
        scalars = {
            key: as_grid(value, tensor.device)
            for key, value in entry.items()
            if key != "step" and schema.is_scalar(key, value, tensor.shape)
        }
        return Clocks(torch.tensor(count, dtype=torch.int32, device=tensor.device), scalars)


def as_grid(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().reshape(()).to(device, copy=True)
    dtype = torch.float64 if isinstance(value, float) else None
    return torch.tensor(value, dtype=dtype, device=device)


def like(example: Any, number: Any) -> Any:
    """`number` with the type, dtype and device of an item of state."""
    if isinstance(example, Tensor):
        return torch.full_like(example, number)
    return type(example)(number)


def opened(store: StateStore, slot: int, depth: int) -> tuple[Entry, Clocks]:
    """The slot's live entry and clocks, at least `depth` deep. What they stand for is unchanged."""
    tensor = store.registry.tensors[slot]
    if store.registry.columns.planes[slot]:  # A lasting loan would pin its chunk.
        store.install(slot, store.copy_of(slot))
    entry = store.entry(slot)
    clocks = store.clocks(slot) or clocks_from(entry, tensor, store.schema)
    if depth > clocks.ticks.ndim:
        with torch.inference_mode(False):
            clocks.deepen(tensor.shape, depth)
        for large in filter(is_one_stretch, (tensor, clocks.ticks, *entries.tensors_in(entry))):
            move_to_huge_pages(large)
    return entry, clocks


def show(entry: Entry, values: dict[str, Any]) -> None:
    """Write the oldest cell's scalars into the entry, in place where they are tensors."""
    for key, number in values.items():
        if isinstance(held := entry.get(key), Tensor):
            held.fill_(number)
        elif held is not None:
            entry[key] = type(held)(number)


def close(store: StateStore, slot: int, clocks: Clocks) -> None:
    """Keep the clocks if they say more than the entry does."""
    if clocks.ticks.ndim and store.entry(slot):
        store.set_clocks(slot, clocks)


def recounted(entry: Entry, clocks: Clocks) -> StateCopy:
    """The state to install after clocks went back or cells went away: none, if all is fresh."""
    if not (entry and clocks.ticks.any()):
        return StateCopy({})
    cell, grids = int(clocks.ticks.argmax()), {"step": clocks.ticks, **clocks.scalars}
    show(entry, {key: grid.flatten()[cell].item() for key, grid in grids.items()})
    return StateCopy(entry, clocks if clocks.ticks.ndim else None)
