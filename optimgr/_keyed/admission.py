"""Giving ids rows, and taking them away."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError
from optimgr._kernels.cpu import keys
from optimgr._kernels.devices import sent
from optimgr._keyed import checks
from optimgr._keyed.weights import Weights, on_device
from optimgr._state import Splice, Swap

if TYPE_CHECKING:
    from optimgr._keyed.embedding import KeyedEmbedding


@torch.no_grad()
def first_values(table: "KeyedEmbedding", ids: Ints) -> Tensor:
    weight, shape = table.weight, (len(ids), table.embedding_dim)
    if table.init is None:
        keys.standard_normal(table.seed, ids, drawn := np.empty(shape))
        values = torch.from_numpy(drawn)
    else:
        values = checks.values(
            table.init(on_device(ids.copy(), weight.device)), shape, "init must return"
        )
    return sent(values, weight.device, weight.dtype)


def look_up(
    weights: Weights, table: "KeyedEmbedding", ids: Ints, values: Tensor | None = None
) -> Ints:
    """Their rows, pinned. `values` are the first ones of the unseen ids, in rising order of id."""
    rows = table.directory.find(ids)
    if len(absent := (rows < 0).nonzero()[0]):
        unseen = np.sort(ids[absent])
        new = unseen[np.append(True, unseen[1:] != unseen[:-1])]  # np.unique takes thrice as long.
        leaving = _choose(weights, table, len(new), rows)
        _admit(weights, table, new, first_values(table, new) if values is None else values, leaving)
        rows[absent] = table.directory.find(ids[absent])
    table.directory.touch(rows)
    table.directory.advance()
    return rows


def put(weights: Weights, table: "KeyedEmbedding", ids: Ints, values: Tensor) -> None:
    """For distinct ids."""
    rows = table.directory.find(ids)
    new, old = np.flatnonzero(rows < 0), np.flatnonzero(rows >= 0)
    leaving = _choose(weights, table, len(new), rows[old])
    first, again = (values.index_select(0, on_device(at, values.device)) for at in (new, old))
    _admit(weights, table, ids[new], first, leaving)
    if len(old):
        done = partial(table.directory.replace, rows[old], ids[old], least_used=False)
        weights.overwrite(rows[old], again, done)
    table.directory.advance()


def remove(weights: Weights, table: "KeyedEmbedding", ids: Ints) -> None:
    rows = table.directory.find(ids)
    if len(rows := np.unique(rows[rows >= 0])):
        table.prepare(weights)
        cut = Swap.removing(torch.from_numpy(rows), 0, len(table))
        done = partial(table.directory.remove, rows, cut.sources.numpy(), cut.destinations.numpy())
        there = (
            sent(each, table.weight.device) for each in (cut.removed, cut.sources, cut.destinations)
        )
        weights.resize(Swap(0, len(table), *there), 0, None, done)


def _choose(weights: Weights, table: "KeyedEmbedding", count: int, spared: Ints) -> Ints:
    """The rows that must be given up for so many newcomers. -1 among `spared` is no row."""
    table.prepare(weights)
    if table.max_rows is None or (lacking := len(table) + count - table.max_rows) <= 0:
        return spared[:0]
    found = spared[:0]
    if table.evict is not None and (table.weight.requires_grad or not weights.is_frozen):
        found = table.directory.least_used(
            lacking, table.evict == "lfu", spared, weights.frozen_cells
        )
    if len(found) == lacking:
        return found
    if (distinct := count + len(np.unique(spared[spared >= 0]))) > table.max_rows:
        cause, fix = f"this call has {distinct:,} distinct ids", "use smaller batches"
    elif table.evict is None:
        cause, fix = "evict=None lets none leave", "call remove()"
    else:
        cause, fix = (
            "the others are frozen, or pinned until the manager's next step",
            "step more often",
        )
    raise ConflictError(
        f"A KeyedEmbedding with max_rows={table.max_rows:,} has no room for {count:,} new ids: "
        f"{cause}. Raise max_rows, or {fix}."
    )


def _admit(
    weights: Weights, table: "KeyedEmbedding", ids: Ints, values: Tensor, leaving: Ints
) -> None:
    directory, appended = table.directory, len(ids) - len(leaving)
    if appended:
        directory.reserve(directory.size + appended, table.max_rows)
        done = partial(directory.append, ids[:appended])
        weights.resize(
            Splice(0, directory.size, added=appended), values[:appended], table.max_rows, done
        )
    if len(leaving):
        done = partial(directory.replace, leaving, ids[appended:], least_used=True)
        weights.overwrite(leaving, values[appended:], done)
