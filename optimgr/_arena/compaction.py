"""Which blocks to move, planned on integers.

Survivors go to new chunks, never within their own, so no copy reads what another overwrites and
a failed allocation leaves every block where it was.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optimgr._arena.ledger import Ledger
from optimgr._columns import Ints, split_by

_TOLERATED_SHARE = 0.15  # Of the used bytes. Below it, reuse fills holes as fast as they come.
_TOLERATED_BYTES = 64 << 10


def all_with_holes(ledger: Ledger) -> Ints:
    """Every chunk that is not full and can be emptied, sparsest first."""
    chunks = ledger.chunks
    found = np.flatnonzero((chunks.used < chunks.capacity) & (chunks.pins == 0))
    return found[np.argsort(chunks.used[found] / chunks.capacity[found], kind="stable")]


def overdue(ledger: Ledger, freed: int) -> Ints:
    """The chunks to empty unasked after `freed` bytes were freed: work in proportion to that."""
    chunks = ledger.chunks
    holes = chunks.top - chunks.used
    if holes.sum() <= _TOLERATED_SHARE * chunks.used.sum() + _TOLERATED_BYTES:
        return np.zeros(0, np.int64)
    found = all_with_holes(ledger)
    found = found[holes[found] > _TOLERATED_SHARE * chunks.used[found]]
    one_chunk = max(map(ledger.largest_chunk, set(chunks.pool[found].tolist())), default=0)
    return found[np.cumsum(chunks.used[found]) <= one_chunk + freed / _TOLERATED_SHARE]


class Batch(NamedTuple):
    """The blocks that fill one new chunk, in order.

    Each of `homes` gives up `counts` of them, which take `shares` bytes.
    """

    pool: int
    blocks: Ints
    sizes: Ints
    homes: Ints
    counts: Ints
    shares: Ints


def batches(ledger: Ledger, chunks: Ints, max_bytes: int | None) -> Iterator[Batch]:
    """Batches until `chunks` are empty.

    A batch takes old chunks whole, and they go before the next begins, so the extra memory in use
    never exceeds one chunk.
    """
    for pool, picked in split_by(ledger.chunks.pool[chunks]):
        homes = chunks[picked]
        ids = ledger.residents(homes)
        sizes = ledger.blocks.size[ids].astype(np.int64)
        ends, totals = sizes.cumsum(), ledger.chunks.used[homes].cumsum()
        if max_bytes is not None:
            ends = ends[ends <= max_bytes]
            max_bytes -= int(ends[-1]) if len(ends) else 0
        # Where each old chunk's blocks start, and where the last one's end.
        bounds, first = np.append(0, ends.searchsorted(totals, side="right")), 0
        counts, shares = np.diff(bounds), np.diff(np.append(0, ends)[bounds])
        while bounds[first] < len(ends):
            room = (totals[first - 1] if first else 0) + ledger.largest_chunk(pool)
            last = max(int(totals.searchsorted(room, side="right")), first + 1)
            blocks, old = slice(bounds[first], bounds[last]), slice(first, last)
            yield Batch(pool, ids[blocks], sizes[blocks], homes[old], counts[old], shares[old])
            first = last
