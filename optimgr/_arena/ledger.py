"""Where each block lies, and which blocks to move. No memory is touched here."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from optimgr._columns import Columns, Ints, column, split_by

CHUNK_BYTES = 16 << 20  # Compaction pays some 0.6 ms per chunk, against 3 ms for its copy.
LARGEST_BLOCK = 512 << 10  # So that little of a chunk goes unused at its end.
_SMALLEST_CHUNK = 16 << 10
_ALIGNMENT = 16  # The widest dtype, and a GPU's vector load.
_Holes = tuple[int, list[list[int]]]  # A chunk, and the start and stop of each.
_TOLERATED_SHARE = 0.15  # Of the used bytes. Below it, reuse fills holes as fast as they come.
_TOLERATED_BYTES = 64 << 10
Sizes = TypeVar("Sizes", int, Ints)


class Blocks(Columns):
    chunk = column(np.int32)
    offset = column(np.int32)
    size = column(np.int32)


class Chunks(Columns):
    pool = column(np.int64)  # Blocks never move between pools; one is a device.
    base = column(np.int64)  # The address of the first byte.
    capacity = column(np.int64)
    used = column(np.int64)
    top = column(np.int64)  # Nothing above this has been handed out yet.
    freed = column(np.int64)  # Bytes freed since the chunk was last swept.
    pins = column(np.int64)  # Blocks that must not move.


def aligned(sizes: Sizes) -> Sizes:
    return -(-sizes // _ALIGNMENT) * _ALIGNMENT


def pitch_of(size: int, device: torch.device) -> int:
    """The room for one of several planes. Only a GPU needs them aligned, to load vectors."""
    return size if device.type == "cpu" else aligned(size)


class Ledger:
    """Places blocks, and reuses freed space without free lists.

    Freeing only counts. When the holes at hand run out, the chunk where most was freed is swept:
    the gaps between its blocks are the next holes, and neighbours have merged by construction.
    """

    def __init__(self) -> None:
        self.blocks, self.chunks = Blocks(), Chunks()
        self.has_empty_chunks = False  # Perhaps.
        self.scales: dict[int, int] = {}  # For pools whose chunks are a multiple of the usual.
        self._holes: dict[int, _Holes] = {}  # By pool.

    def largest_chunk(self, pool: int) -> int:
        return CHUNK_BYTES * self.scales.get(pool, 1)

    def place(self, sizes: Ints, pool: int, open_chunk: Callable[[int], int]) -> Ints:
        """New blocks. `open_chunk(capacity)` is asked for more room; if it raises, none is made."""
        sizes = aligned(sizes)
        ids, done = self.blocks.take(len(sizes)), 0
        self.blocks.size[ids] = sizes
        try:
            while done < len(ids):
                if pool not in self._holes:
                    rest = sizes[done:]
                    self._holes[pool] = self._sweep(pool) or self._open(pool, rest, open_chunk)
                chunk, holes = self._holes[pool]
                most = int(self.chunks.capacity[chunk] // sizes[done:].min()) + 1
                offsets = _fill(holes, sizes[done : done + most])
                placed = slice(done, done + len(offsets))
                self.record(ids[placed], chunk, offsets, sizes[placed])
                done = placed.stop
                if not holes:
                    del self._holes[pool]
        except BaseException:
            self.free(ids[:done])
            self.blocks.give_back(ids[done:])
            raise
        return ids

    def record(self, ids: Ints, chunk: int, offsets: Ints, sizes: Ints) -> None:
        """Note where blocks now lie. `offsets` rise."""
        if len(ids):
            self.blocks.chunk[ids] = chunk
            self.blocks.offset[ids] = offsets
            self.chunks.used[chunk] += sizes.sum(dtype=sizes.dtype)
            self.chunks.top[chunk] = max(self.chunks.top[chunk], offsets[-1] + sizes[-1])

    def discount(self, chunk: int, size: int) -> None:
        """Count so many bytes of a chunk as free."""
        self.chunks.used[chunk] = used = self.chunks.used.item(chunk) - size
        self.chunks.freed[chunk] = self.chunks.freed.item(chunk) + size
        self.has_empty_chunks |= not used

    def free(self, ids: Ints) -> int:
        """Returns how many bytes the blocks took."""
        freed: dict[int, int] = {}
        sizes = self.blocks.size[ids].tolist()
        for i, chunk in enumerate(self.blocks.chunk[ids].tolist()):
            freed[chunk] = freed.get(chunk, 0) + sizes[i]
        for chunk, size in freed.items():
            self.discount(chunk, size)
        self.blocks.give_back(ids)
        return sum(sizes)

    def enrol(self, pool: int, base: int, capacity: int) -> int:
        """A new empty chunk."""
        (chunk,) = self.chunks.take(1).tolist()
        self.chunks.pool[chunk], self.chunks.base[chunk] = pool, base
        self.chunks.capacity[chunk] = capacity
        return int(chunk)

    def retire_empty(self) -> list[int]:
        """Forget the chunks that hold no block, and return them."""
        self.has_empty_chunks = False
        empty = np.flatnonzero((self.chunks.capacity > 0) & (self.chunks.used == 0))
        self.chunks.give_back(empty)
        self._holes = {p: held for p, held in self._holes.items() if self.chunks.capacity[held[0]]}
        return list(empty.tolist())

    def residents(self, chunks: Ints) -> tuple[Ints, Ints]:
        """The blocks in `chunks`, chunk by chunk, and the bounds of each chunk's among them."""
        homes = self.blocks.chunk[: self.blocks.end]
        if len(chunks) == 1:
            ids = (homes == chunks.item()).nonzero()[0]
            return ids, np.array([0, len(ids)])
        rank = np.zeros(
            self.chunks.end, np.min_scalar_type(len(chunks) + 1)
        )  # Narrow ones sort fast.
        rank[chunks] = np.arange(1, len(chunks) + 1)
        ids = ((ranks := rank.take(homes)) != 0).nonzero()[0]
        order = (ranks := ranks.take(ids)).argsort(kind="stable")
        firsts = np.arange(1, len(chunks) + 2, dtype=rank.dtype)
        return ids.take(order), ranks.searchsorted(firsts, sorter=order)

    def _sweep(self, pool: int) -> _Holes | None:
        # A sweep reads every block's row, so it waits until there is something to win.
        worthwhile = (self.chunks.pool == pool) & (self.chunks.freed * 16 > self.chunks.capacity)
        if not worthwhile.any():
            return None
        chunk = int(np.argmax(self.chunks.freed * worthwhile))
        ids = self.residents(np.array([chunk]))[0]
        ids = ids[self.blocks.offset[ids].argsort()]
        starts = np.append(0, self.blocks.offset[ids] + self.blocks.size[ids])
        stops = np.append(self.blocks.offset[ids], self.chunks.capacity[chunk])
        self.chunks.freed[chunk] = 0
        return chunk, np.stack([starts, stops], axis=1)[stops > starts][::-1].tolist()

    def _open(self, pool: int, sizes: Ints, open_chunk: Callable[[int], int]) -> _Holes:
        # Chunks grow with the pool, so that a small model reserves little.
        eighth = aligned(self.chunks.capacity[self.chunks.pool == pool].sum(keepdims=True) // 8)
        capacity = int(min(max(sizes.sum(), eighth[0], _SMALLEST_CHUNK), self.largest_chunk(pool)))
        return open_chunk(capacity), [[0, capacity]]


def _fill(holes: list[list[int]], sizes: Ints) -> Ints:
    """Offsets for as many leading `sizes` as fit. Holes are used up from the end of the list."""
    offsets = []
    for size in sizes.tolist():
        while holes and holes[-1][1] - holes[-1][0] < size:
            holes.pop()
        if not holes:
            break
        offsets.append(holes[-1][0])
        holes[-1][0] += size
    return np.array(offsets, np.int64)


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

    Survivors go to new chunks, so no copy reads what another overwrites, and a failed allocation
    moves nothing. Old chunks go before the next batch begins, so at most one is extra.
    """
    for pool, picked in split_by(ledger.chunks.pool[chunks]):
        homes = chunks[picked]
        ids, bounds = ledger.residents(homes)
        sizes, shares = ledger.blocks.size[ids], ledger.chunks.used[homes]
        if max_bytes is not None:
            ends = np.append(0, sizes.cumsum())
            bounds = np.minimum(bounds, ends.searchsorted(max_bytes, side="right") - 1)
            shares = np.diff(ends[bounds])
            max_bytes -= int(shares.sum())
        counts, totals, first = np.diff(bounds), shares.cumsum(), 0
        while bounds[first] < bounds[-1]:
            room = (totals[first - 1] if first else 0) + ledger.largest_chunk(pool)
            last = max(int(totals.searchsorted(room, side="right")), first + 1)
            blocks, old = slice(bounds[first], bounds[last]), slice(first, last)
            yield Batch(pool, ids[blocks], sizes[blocks], homes[old], counts[old], shares[old])
            first = last
