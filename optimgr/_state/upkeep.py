"""The memory that state occupies: measuring it, compacting it, and handing it back."""

from collections.abc import Callable, Iterator
from itertools import filterfalse, islice
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._kernels.layout import Layout
from optimgr._native.tensors import is_unobserved
from optimgr._state import entries
from optimgr._state.packing import Entry
from optimgr._state.store import StateStore

# One forgotten loan pins its whole chunk, so a call that frees much must look at many.
_RECALLS_PER_CALL, _RECALLS_PER_DROP = 64, 8


def live_bytes(store: StateStore) -> int:
    """The size of the state, without step counts of whole tensors."""
    planes = store.registry.columns.planes
    packed = np.flatnonzero(planes)
    sizes = store.packer.sizes(packed, planes[packed])
    return int(sizes.sum()) + sum(map(entries.size_of, _loose_tensors(store)))


def reserved_bytes(store: StateStore) -> int:
    """The memory that the state keeps allocated."""
    apart = filterfalse(_is_in_a_chunk(store), _loose_tensors(store))
    chunks = store.packer.arena.reserved_bytes + store.gatherer.reserved_bytes
    return chunks + sum(map(entries.size_of, apart))


def tidy(store: StateStore) -> None:
    """A portion of compaction, in proportion to what was freed since the last one."""
    loans = store.packer.loans
    if loans:
        oldest = list(islice(loans, _RECALLS_PER_CALL + _RECALLS_PER_DROP * store.dropped))
        for slot in oldest:  # To the back of the queue, in case it is still held.
            loans[slot] = loans.pop(slot)
        _recall(store, oldest)
    store.dropped = 0
    store.packer.collect_strays()
    store.packer.arena.tidy()


def compact(store: StateStore, max_bytes: int | None) -> int:
    """Returns the bytes moved."""
    _recall(store, list(store.packer.loans))
    store.packer.collect_strays()
    moved = store.packer.arena.compact(max_bytes)
    if store.schema.declared and not store.backends.captured:
        budget = None if max_bytes is None else max_bytes - moved
        moved += store.gatherer.gather(_entries_to_gather(store), budget)
    return moved


def hand_back(store: StateStore) -> None:
    """Leave the optimizer with a plain dict of tensors that each own their memory."""
    for slot in list(store.offloaded):
        store.bring_back(slot)
    store.dissolve()
    shared = _is_in_a_chunk(store)
    for entry in store.loose.values():
        if isinstance(entry, dict):
            entry.update({key: value.clone() for key, value in entry.items() if shared(value)})
    store.optimizer.state = store.loose  # type: ignore[assignment]


def _recall(store: StateStore, slots: list[int]) -> None:
    """End the loans that nobody is using."""
    packer = store.packer
    store.pack(np.array(slots, np.int64))
    over = [slot for slot in slots if slot in packer.loans and packer.loans[slot].is_over]
    packer.release(np.array(over, np.int64))


def _entries_to_gather(store: StateStore) -> Iterator[Entry]:
    for tensor in list(store.loose):
        slot = store.registry.slot_of(tensor)
        if not slot or slot in store.packer.loans or slot in store.offloaded:
            continue
        # A captured graph has the addresses of its state built in.
        if store.registry.record_of(slot).options.get("capturable"):
            continue
        if is_unobserved(store.loose, tensor):
            yield store.loose[tensor]


def _loose_tensors(store: StateStore) -> Iterator[Tensor]:
    grids = [clocks.grids for clocks in store.all_clocks().values()]
    return entries.tensors_in([grids, *store.loose.values()])


def _is_in_a_chunk(store: StateStore) -> Callable[[Any], bool]:
    lent = {storage() for loan in store.packer.loans.values() for storage in loan.storages}

    def test(value: Any) -> bool:
        if not isinstance(value, Tensor) or Layout.of(value).strides is None:
            return False
        return value.untyped_storage() in lent or store.gatherer.holds(value)

    return test
