"""The memory that state occupies: measuring it, compacting it, and handing it back."""

from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse, islice

import numpy as np
import torch
from torch import Tensor

from optimgr._copying import bytes_of, cloned, tensors_in
from optimgr._kernels.layout import is_raw
from optimgr._native.tensors import has_aliases, is_unobserved
from optimgr._optimizers.rule import Entry
from optimgr._state import capacity
from optimgr._state.packing import HOW_MANY
from optimgr._state.state_store import StateStore
from optimgr._table import keyed

_RECALLS_PER_DROP = 8  # One forgotten loan pins its whole chunk, so who frees much looks at many.


def live_bytes(store: StateStore) -> int:
    """The size of the state, without step counts and scalars of whole tensors."""
    columns = store.table.columns
    sizes = store.table.layouts.nbytes[columns.layout] * HOW_MANY[columns.planes]
    return int(sizes.sum()) + _bytes_in(_loose_tensors(store))


def reserved_bytes(store: StateStore) -> int:
    """The memory that the state keeps allocated, and all spare rows."""
    apart = filterfalse(_is_in_a_chunk(store), _loose_tensors(store))
    chunks = store.packer.arena.reserved_bytes + store.gatherer.reserved_bytes
    spare = sum(map(capacity.spare_bytes, _roomy(store)))
    return chunks + spare + _bytes_in(apart)


def tidy(store: StateStore) -> None:
    """A portion of compaction, in proportion to what was freed since the last one."""
    loans, count, store.dropped = store.packer.loans, _RECALLS_PER_DROP * (store.dropped + 8), 0
    for slot in (oldest := list(islice(loans, count))):
        loans[slot] = loans.pop(slot)  # In case it is still held.
    _recall(store, oldest)
    store.packer.arena.tidy()


def compact(store: StateStore, max_bytes: int | None) -> int:
    """Returns the bytes moved."""
    _recall(store, list(store.packer.loans))
    moved = store.packer.arena.compact(max_bytes)
    if store.table.rule.declared and not store.backends.captured:
        budget = None if max_bytes is None else max_bytes - moved
        moved += store.gatherer.gather(map(store.entry, _gatherable(store)), budget)
    return moved


@torch.inference_mode(False)
def shrink(store: StateStore, max_bytes: int | None) -> int:
    """Give up spare rows, one tensor at a time. Returns the bytes moved."""
    moved = 0
    for tensor in filter(capacity.spare_bytes, _roomy(store)):
        is_watched = tensor not in store.roomy and has_aliases(tensor)  # State stays for its views.
        if not is_watched and (max_bytes is None or moved + tensor.nbytes <= max_bytes):
            tensor.data, moved = cloned(tensor), moved + tensor.nbytes
    for each in keyed.among(store.table).values():
        each.directory.shrink()
    return moved


def own_copies(store: StateStore) -> dict[int, Entry]:
    """By slot, what must be replaced for each tensor to own its memory, on its device."""
    store.dissolve()
    copies, is_shared = {}, _is_in_a_chunk(store)
    for slot in store.table.everything().tolist():
        entry = store.entry(slot)
        shared = [key for key in entry if is_shared(entry[key])] if type(entry) is dict else []
        if shared or slot in store.offloaded:
            copies[slot] = {key: entry[key].clone() for key in shared} | store.on_device(slot)
    return copies


def _bytes_in(tensors: Iterable[Tensor]) -> int:
    """One that all entries share, such as a quantiser's table, counts once."""
    return sum(map(bytes_of, set(tensors)))


def _recall(store: StateStore, slots: list[int]) -> None:
    """End the loans that nobody is using."""
    if slots:
        store.pack(np.array(slots))
        over = [s for s in slots if s in store.packer.loans and store.packer.loans[s].is_over]
        store.packer.release(np.array(over, np.int64))
    store.packer.collect_strays()


def _is_in_a_chunk(store: StateStore) -> Callable[[object], bool]:
    lent = {storage() for loan in store.packer.loans.values() for storage in loan.storages}

    def test(value: object) -> bool:
        if not isinstance(value, Tensor) or not is_raw(value):
            return False
        storage = value.untyped_storage()
        return (storage in lent or storage in store.gatherer.homes) and not storage.resizable()

    return test


def _loose_tensors(store: StateStore) -> Iterator[Tensor]:
    """Scalars are left out, since they are tensors only once somebody has looked at them."""
    held: Iterable[Entry] = store.loose.values()
    if scalars := store.table.rule.scalar_keys:
        held = ({key: entry[key] for key in entry if key not in scalars} for entry in held)
    return tensors_in([*store.grids(), *held])


def _roomy(store: StateStore) -> Iterator[Tensor]:
    for tensor in list(store.roomy):
        yield tensor
        if slot := store.table.slot_of(tensor):
            cells = store.table.frozen_cells.get(slot)
            yield from tensors_in([store.loose.get(tensor), store.grids_of(slot), cells])


def _gatherable(store: StateStore) -> Iterator[int]:
    table = store.table
    for slot in filter(None, list(map(table.slot_of, store.loose))):
        captured = table.options_of(slot).get("capturable")  # A graph has the addresses built in.
        stays = captured or slot in store.packer.loans or slot in store.offloaded
        if not stays and is_unobserved(store.loose, table.tensors[slot]):
            yield slot
