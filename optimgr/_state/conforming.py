"""Catching up with what was done behind the manager's back.

Users edit `param_groups`, replace `state`, and move or convert a parameter at any time.
"""

import gc
from collections.abc import Iterable
from itertools import islice

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError, warn
from optimgr._kernels.layout import require_memory
from optimgr._state.state_store import StateStore, owner_of
from optimgr._table import ParamTable, check_initialised, follow_groups, keyed


def catch_up(table: ParamTable, store: StateStore, *, settling: bool) -> None:
    """The start of every call. It costs one look at each group unless something was edited.

    Only `settling` loses anything, so a call that only looks leaves it out.
    """
    if table.is_closed:
        raise ConflictError(
            "This manager was unwrapped. Use the optimizer that unwrap() returned, or wrap it anew."
        )
    optimizer = table.optimizer
    if replaced := optimizer.state is not store.mapping:
        store.adopt()
    if not table.groups.mirrors(optimizer.param_groups):
        follow_groups(table)
    if table.lazy:
        table.note_first_shapes()
    if replaced:
        store.pack(table.everything(), even_if_observed=True)
    if settling and (table.unlisted or table.arrivals):
        settle(table, store)


def settle(table: ParamTable, store: StateStore) -> None:
    """Forget the tensors that were unlisted. As in torch, their state stays where it is."""
    if not (table.unlisted or table.arrivals):
        return
    slots = np.fromiter(table.unlisted.values(), np.int64)
    kept = {table.tensors[slot]: store.entry(slot) for slot in slots.tolist()}
    lost = (s for s in slots.tolist() if s in table.frozen_cells or store.had_uneven_clocks(s))
    swapped = [table.describe(table.tensors[slot]) for slot in islice(lost, bool(table.arrivals))]
    store.drop(slots)
    store.loose.update({tensor: entry for tensor, entry in kept.items() if entry})
    if kept:
        table.evict(slots)
    store.begin(table.take_arrivals())
    if table.holds:
        table.holds.release_owners(set(map(id, kept)))
    for name in swapped:
        warn(
            f"{name} was swapped for another tensor in param_groups, which has neither its frozen "
            "regions nor its step counts by row. To keep them, resize it with grow() and prune(), "
            "or call replace()."
        )


def conform(store: StateStore, slots: Ints, tensors: list[Tensor], *, values: bool) -> None:
    """Make state follow its tensors.

    A caller that goes on to use their `values` is refused where the storage has been freed.
    """
    if doubtful := store.table.misfits(slots, tensors):
        for i in doubtful:
            check_shape(store.table, slots[i], values=values)
        for i in doubtful:
            store.convert(int(slots[i]))


def check_unclaimed(table: ParamTable, tensors: Iterable[Tensor]) -> None:
    """A keyed table tells one manager of its changes, so it cannot have two."""
    for tensor in keyed.of(tensors):
        if owner_of(tensor, besides=table):
            gc.collect()  # That manager may be garbage.
        if owner_of(tensor, besides=table):
            raise ConflictError(
                f"{table.describe(tensor)} is the weight of a KeyedEmbedding that already has a "
                "manager. Use that one, or call its remove() or unwrap() first."
            )


def unparked(table: ParamTable, slots: Ints, tensors: list[Tensor]) -> Ints:
    """Refuse a change of shape. Offloading code parks a parameter on empty data, which is none."""
    doubtful = table.misfits(slots, tensors)
    for i in (i for i in doubtful if tensors[i].numel()):
        check_shape(table, slots[i], values=False)
    return np.delete(slots, [i for i in doubtful if not tensors[i].numel()])


def check_shape(table: ParamTable, slot: int, *, values: bool) -> None:
    if slot in table.lazy:
        check_initialised(table, table.tensors[slot])
    if (tensor := table.tensors[slot]).shape != (shape := table.layout_of(slot).shape):
        raise ConflictError(
            f"The shape of {table.describe(tensor)} changed from {tuple(shape)} to "
            f"{tuple(tensor.shape)}, behind the manager's back. Call sync() to start it fresh, or "
            "resize it with grow() and prune(), which keep state."
        )
    if values:
        require_memory(tensor, table.describe)
