"""Which blocks to move, planned on integers.

Survivors go to new chunks, never within their own, so no copy reads what another overwrites and
a failed allocation leaves every block where it was.
"""

from collections.abc import Iterator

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


def batches(ledger: Ledger, chunks: Ints, max_bytes: int | None) -> Iterator[tuple[int, Ints]]:
    """A pool and the blocks that fill one new chunk of it, until `chunks` are empty.

    A batch takes old chunks whole, and they go before the next begins, so the extra memory in use
    never exceeds one chunk.
    """
    for pool, picked in split_by(ledger.chunks.pool[chunks]):
        ids = ledger.residents(chunks[picked])
        homes, ends = ledger.blocks.chunk[ids], np.cumsum(ledger.blocks.size[ids], dtype=np.int64)
        if max_bytes is not None:
            ends = ends[ends <= max_bytes]
            max_bytes -= int(ends[-1]) if len(ends) else 0
        start = 0
        while start < len(ends):
            moved = ends[start - 1] if start else 0
            stop = int(np.searchsorted(ends, moved + ledger.largest_chunk(pool), side="right"))
            if stop < len(ends) and homes[start] != homes[stop]:
                stop = start + int(np.argmax(homes[start : stop + 1] == homes[stop]))
            yield pool, ids[start:stop]
            start = stop
