"""Finding or making the state that one kernel launch steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError
from optimgr._kernels.tables import COUNT, FRESH, STATE, STEP
from optimgr._native.tensors import increment_versions
from optimgr._schemas import Schema
from optimgr._state import counting, entries
from optimgr._state.packing import HAS, Entry
from optimgr._state.store import StateStore


@contextmanager
def bound(store: StateStore, slots: Ints, needed: Ints, spans: Ints) -> Iterator[None]:
    """Fill in the state and step of the spans whose slots lack the `needed` planes, packed.

    New state and the new step counts take effect only if the body ends without an error.
    """
    fresh, loose = _sort_out(store, slots, needed, spans)
    with ExitStack() as stack:
        for bind, picked in (_loose, loose), (_fresh, fresh):
            if len(picked):
                stack.enter_context(bind(store, slots[picked], needed[picked], spans, picked))
        yield
    store.registry.columns.clock[slots] = spans[STEP]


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
    increment_versions([plane for plane in planes if plane is not None])
    addresses = [0 if plane is None else plane.data_ptr() for plane in planes]
    return addresses + [0] * (COUNT - STATE - len(addresses))


def _sort_out(store: StateStore, slots: Ints, needed: Ints, spans: Ints) -> tuple[Ints, Ints]:
    """Pack what can be. Returns the positions that need a new block, and those that stay loose."""
    planes, tensors = store.registry.columns.planes, store.registry.tensors
    waiting = (needed & ~planes[slots]).nonzero()[0]
    fresh = store.packer.are_small(slots[waiting], needed[waiting])
    if store.loose and np.count_nonzero(fresh):
        small = waiting[fresh]
        store.pack(slots[small])
        store.packer.describe(slots[small], spans, small)
        fresh[fresh] = [tensors[slot] not in store.loose for slot in slots[small].tolist()]
    held = planes[slots[waiting]]
    fresh &= held == 0
    return waiting[fresh], waiting[~fresh & (needed[waiting] & ~held != 0)]


@contextmanager
def _fresh(store: StateStore, slots: Ints, needed: Ints, spans: Ints, at: Ints) -> Iterator[None]:
    blocks = store.packer.allocate(slots, needed)
    try:
        spans[STATE:COUNT, at] = store.packer.addresses(slots, blocks, needed)
        spans[STEP, at] = spans[FRESH, at] = 1
        yield
    except BaseException:
        store.packer.arena.free(blocks)
        raise
    store.packer.commit(slots, blocks, needed, 1)


@contextmanager
def _loose(store: StateStore, slots: Ints, needed: Ints, spans: Ints, at: Ints) -> Iterator[None]:
    registry, schema, listed = store.registry, store.schema, slots.tolist()
    held = list(map(store.entry, listed))
    rows, owners = HAS[:, needed].nonzero()
    places = [
        (i, schema.planes[row].key) for i, row in zip(owners.tolist(), rows.tolist(), strict=True)
    ]
    planes: list[Any] = [held[i].get(key) for i, key in places]
    addresses = registry.layouts.locate(planes, registry.columns.layout[slots[owners]], store.probe)
    unfit = {i for i, entry in enumerate(held) if schema.counts_steps and "step" not in entry}
    changes = {i: lacking(store, listed[i]) for i in unfit.union(owners[addresses < 0].tolist())}
    if changes:
        planes = [{**held[i], **changes.get(i, {})}[key] for i, key in places]
        addresses[:] = [plane.data_ptr() for plane in planes]
    counts = [_steps_taken(schema, entry) + 1 for entry in held]
    spans[STATE:COUNT, at], spans[STEP, at] = 0, counts
    spans[STATE + rows, at[owners]] = addresses
    increment_versions(planes)
    yield
    for i, change in changes.items():
        held[i] = store.update(listed[i], change)
    if schema.counts_steps:
        counting.tick(held, counts)


def _steps_taken(schema: Schema, entry: Entry) -> int:
    if schema.counts_steps:
        return counting.steps_in(entry)
    # SGD counts nothing, but its first step, which makes the buffer, is unlike the rest.
    return int(any(entry.get(plane.key) is not None for plane in schema.planes))
