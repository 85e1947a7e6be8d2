"""Finding or making the state that one kernel launch steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError
from optimgr._kernels.tables import COUNT, FRESH, STATE, STEP
from optimgr._state import counting, entries
from optimgr._state.packing import Entry
from optimgr._state.store import StateStore


@contextmanager
def bound(store: StateStore, slots: Ints, needed: Ints, spans: Ints) -> Iterator[None]:
    """Fill in the state and step of one span per slot. `needed` are the planes of each.

    New state and the new step counts take effect only if the body ends without an error.
    """
    columns, packer = store.registry.columns, store.packer
    fresh, loose = _sort_out(store, slots, needed)
    changes = [lacking(store, slot) for slot in slots[loose].tolist()]
    blocks, planes = columns.block[slots], columns.planes[slots]
    spans[STEP] = columns.clock[slots] + 1
    if len(fresh):
        blocks[fresh], planes[fresh] = packer.allocate(slots[fresh], needed[fresh]), needed[fresh]
        spans[STEP, fresh] = spans[FRESH, fresh] = 1
    try:
        spans[STATE:COUNT] = packer.addresses(slots, blocks, planes)
        for i, change in zip(loose.tolist(), changes, strict=True):
            before = store.entry(int(slots[i]))
            spans[STATE:COUNT, i] = plane_addresses(store, {**before, **change})
            spans[STEP, i] = _steps_taken(store, before) + 1
        yield
    except BaseException:
        packer.arena.free(blocks[fresh])
        raise
    if len(fresh):
        packer.commit(slots[fresh], blocks[fresh], planes[fresh], 1)
    columns.clock[slots] = spans[STEP]
    stepped = list(map(store.update, slots[loose].tolist(), changes))
    if stepped and store.schema.counts_steps:
        counting.tick(stepped, spans[STEP, loose].tolist())


def lacking(store: StateStore, slot: int) -> Entry:
    """What loose state needs added or replaced before a kernel can step it."""
    registry = store.registry
    entry, tensor, layout = store.entry(slot), registry.tensors[slot], registry.layout_of(slot)
    change = entries.missing(entry, tensor, registry.record_of(slot).options, store.schema)
    for plane in store.schema.planes:
        value = entry.get(plane.key)
        if value is None or (isinstance(value, Tensor) and layout.fits(value)):
            continue
        if not isinstance(value, Tensor) or value.shape != layout.shape:
            raise ConflictError(
                f"The state {plane.key!r} of {registry.describe(tensor)} is not a tensor of its "
                f"shape, {tuple(layout.shape)}. Assign one that is, or call reset_state()."
            )
        change[plane.key] = entries.relaid(value, layout)
    return change


def plane_addresses(store: StateStore, entry: Entry) -> list[int]:
    """Where the planes of loose state lie. They count as written to from now on."""
    planes = [entry.get(plane.key) for plane in store.schema.planes]
    torch.autograd.graph.increment_version([plane for plane in planes if plane is not None])
    addresses = [0 if plane is None else plane.data_ptr() for plane in planes]
    return addresses + [0] * (COUNT - STATE - len(addresses))


def _sort_out(store: StateStore, slots: Ints, needed: Ints) -> tuple[Ints, Ints]:
    """Pack what can be. Returns the positions that need a new block, and those that stay loose."""
    waiting = np.flatnonzero(needed & ~store.registry.columns.planes[slots])
    if not len(waiting):
        return waiting, waiting
    store.pack(slots[waiting])
    waiting = waiting[(needed[waiting] & ~store.registry.columns.planes[slots[waiting]]) != 0]
    fresh = store.registry.columns.planes[slots[waiting]] == 0
    fresh &= store.packer.are_small(slots[waiting], needed[waiting])
    if store.loose:
        tensors = store.registry.tensors_at(slots[waiting])
        fresh &= np.array([tensor not in store.loose for tensor in tensors], np.bool_)
    return waiting[fresh], waiting[~fresh]


def _steps_taken(store: StateStore, entry: Entry) -> int:
    if store.schema.counts_steps:
        return counting.steps_in(entry)
    # SGD counts nothing, but its first step, which makes the buffer, is unlike the rest.
    return int(any(entry.get(plane.key) is not None for plane in store.schema.planes))
