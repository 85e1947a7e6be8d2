"""Catching up with what was done to the wrapped optimizer behind the manager's back."""

import numpy as np

from optimgr._columns import Ints
from optimgr._errors import ConflictError, warn
from optimgr._state.state_store import StateStore
from optimgr._table.reconciling import follow_groups
from optimgr._table.table import ParamTable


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
    loss = _loss_in_a_swap(table, store, slots) if table.arrivals else None
    store.drop(slots)
    store.loose.update({tensor: entry for tensor, entry in kept.items() if entry})
    if kept:
        table.evict(slots)
    store.begin(table.take_arrivals())
    if table.holds:
        table.holds.release_owners(set(map(id, kept)))
    if loss:
        warn(loss)


def _loss_in_a_swap(table: ParamTable, store: StateStore, slots: Ints) -> str | None:
    for slot in slots.tolist():
        if slot in table.frozen_cells or store.had_uneven_clocks(slot):
            return (
                f"{table.describe(table.tensors[slot])} was swapped for another tensor in "
                "param_groups, which has neither its frozen regions nor its step counts by row. To "
                "keep them, resize it with grow() and prune(), or call replace()."
            )
    return None
