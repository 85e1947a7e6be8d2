"""Keeping a table the same on all ranks of DDP. A look-up only takes note, and notes are merged."""

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError
from optimgr._keyed import admission, lookups
from optimgr._keyed.weights import Weights, on_device
from optimgr._regions import parts
from optimgr._regions.gradient import UNSHARED

if TYPE_CHECKING:
    from optimgr._keyed.embedding import KeyedEmbedding


def replica_of(weight: Tensor) -> Any:
    """None unless ranks share it."""
    if not parts.listeners:  # Every look-up asks, and a WeakSet is slow to walk even when empty.
        return None
    return next((each for each in parts.listeners if each.shares(weight)), None)


@attrs.define
class Notes:
    """What this rank has looked up since the last merge."""

    seen: list[Ints] = attrs.Factory(list)
    new: list[tuple[Ints, Tensor]] = attrs.Factory(list)  # With the values that were read.
    checked_era: int = -1  # The last in which the ranks were known to have the same ids.


def merge(weights: Weights, table: "KeyedEmbedding", notes: Notes) -> None:
    """Every rank does the same with the same notes, so all refuse together if one does."""
    weight, directory, none = table.weight, table.directory, np.zeros(0, np.int64)
    unshared = vars(weight.grad).pop(UNSHARED, []) if weight.grad is not None else []
    ids = (np.concatenate([none, *each]) for each in (notes.seen, [new for new, _ in notes.new]))
    values = torch.cat([weight.new_empty(0, table.embedding_dim), *(v for _, v in notes.new)])
    ours = [*map(torch.from_numpy, ids), values]
    notes.seen, notes.new = [], []
    digest = None if notes.checked_era == directory.era else directory.digest()
    digests, theirs = zip(*replica_of(weight).gather(digest, ours), strict=True)
    if len(set(digests)) > 1:
        raise ConflictError(
            "The ranks have different ids in a KeyedEmbedding. Fill or load it alike on all of "
            "them before wrapping the model."
        )
    seen, new, values = (torch.cat(each) for each in zip(*theirs, strict=True))
    if len(seen):
        distinct, first = np.unique(new.cpu().numpy(), return_index=True)
        first = first[directory.find(distinct) < 0]
        values = values.to(weight.device).index_select(0, on_device(first, weight.device))
        admission.look_up(weights, table, seen.cpu().numpy(), values)
    notes.checked_era = directory.era
    for listed, gradient in unshared:
        rows = lookups.rows_now(table, listed, directory.era)
        parts.deposit(weight, lookups.piece_of(weight, rows, gradient))
