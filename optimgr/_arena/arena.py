"""The memory behind the ledger."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from optimgr._arena import ledger
from optimgr._arena.chunks import new_chunk
from optimgr._arena.ledger import Ledger
from optimgr._columns import Ints, Rows, split_by
from optimgr._kernels.devices import unless_out_of_memory
from optimgr._kernels.tables import Transfer

# torch's CUDA allocator cuts requests below 10 MiB from segments that other tensors share, and
# such a segment cannot go back to the driver. Each chunk also costs the host some 0.3 ms,
# in which a GPU copies hundreds of megabytes.
_CUDA_SCALE = 16
_WORTH_A_LOOK = 16 << 10  # Freed bytes. Looking for holes takes as long as a small removal.


class Arena:
    """Blocks of bytes on any number of devices. `copy` carries out its transfers."""

    def __init__(self, copy: Callable[[Transfer], None]) -> None:
        self._copy, self._ledger = copy, Ledger()
        self._memory: dict[int, Tensor] = {}
        self._devices: list[torch.device] = []  # By pool, less one.
        self._freed = 0  # Since `tidy` last looked.

    @property
    def reserved_bytes(self) -> int:
        return int(self._ledger.chunks.capacity.sum())

    def allocate(self, sizes: Ints, device: torch.device) -> Ints:
        """Uninitialised blocks of at most `LARGEST_BLOCK` bytes each: all of them, or none."""
        if device not in self._devices:
            self._devices.append(device)
            self._ledger.scales[len(self._devices)] = _CUDA_SCALE if device.type == "cuda" else 1
        pool = self._devices.index(device) + 1
        return self._ledger.place(sizes, pool, lambda capacity: self._open(pool, capacity))

    def free(self, blocks: Ints) -> None:
        self._freed += self._ledger.free(blocks)

    def addresses(self, blocks: Ints) -> Ints:
        """Valid until the next compaction, unless a block is pinned."""
        rows = self._ledger.blocks
        return self._ledger.chunks.base[rows.chunk[blocks]] + rows.offset[blocks]

    @property
    def tables(self) -> tuple[Rows, Rows]:
        """For a kernel: the rows of the blocks and of the chunks."""
        return self._ledger.blocks.rows, self._ledger.chunks.rows

    def storage(self, block: int, start: int, size: int) -> torch.UntypedStorage:
        """Part of a block as a storage of its own, which keeps its chunk's memory alive."""
        start += int(self._ledger.blocks.offset[block])
        chunk = self._memory[int(self._ledger.blocks.chunk[block])]
        return cast(torch.UntypedStorage, chunk.untyped_storage()[start : start + size])

    def pin(self, block: int) -> None:
        self._ledger.chunks.pins[self._ledger.blocks.chunk[block]] += 1

    def unpin(self, block: int) -> None:
        self._ledger.chunks.pins[self._ledger.blocks.chunk[block]] -= 1

    def write(self, blocks: Ints, starts: Ints, tensors: list[Tensor]) -> None:
        """Copy the memory of each dense tensor into its block, `start` bytes in."""
        rows = self._ledger.blocks
        for chunk, picked in split_by(rows.chunk[blocks]):
            sources = [tensors[i] for i in picked.tolist()]
            sizes = np.array([source.nbytes for source in sources], np.int64)
            offsets = rows.offset[blocks[picked]] + starts[picked]
            origins = np.arange(len(sources))
            self._copy(Transfer(self._memory[chunk], offsets, sources, origins, 0 * sizes, sizes))

    def read(self, blocks: Ints, sizes: Ints, target: Tensor) -> None:
        """Copy the first `sizes` bytes of blocks one after another to `target`, on their device."""
        rows, offsets = self._ledger.blocks, np.cumsum(sizes) - sizes
        chunks = np.flatnonzero(np.bincount(rows.chunk[blocks]))
        sources = [self._memory[chunk] for chunk in chunks.tolist()]
        origins = np.searchsorted(chunks, rows.chunk[blocks])
        self._copy(Transfer(target, offsets, sources, origins, rows.offset[blocks], sizes))

    def compact(self, max_bytes: int | None = None) -> int:
        """Close all holes outside pinned chunks. Returns the bytes moved."""
        self._release_empty()
        return self._evacuate(ledger.all_with_holes(self._ledger), max_bytes)

    def tidy(self) -> None:
        """Compact a portion, if holes have piled up and there is memory to do it in."""
        if self._freed >= _WORTH_A_LOOK or self._ledger.has_empty_chunks:
            freed, self._freed = self._freed, 0
            self._release_empty()
            with unless_out_of_memory():
                self._evacuate(ledger.overdue(self._ledger, freed), None)

    def _evacuate(self, chunks: Ints, max_bytes: int | None) -> int:
        moved = 0
        for batch in ledger.batches(self._ledger, chunks, max_bytes):
            try:
                moved += self._move(batch)
            finally:
                self._release_empty()
        return moved

    def _move(self, batch: ledger.Batch) -> int:
        pool, blocks, sizes, homes, counts, shares = batch
        total, offsets = int(shares.sum()), sizes.cumsum(dtype=sizes.dtype) - sizes
        chunk = self._open(pool, total, at_once=True)
        sources = [self._memory[home] for home in homes.tolist()]
        origins = np.arange(len(homes), dtype=np.int32).repeat(counts)
        starts = self._ledger.blocks.offset[blocks]
        self._copy(Transfer(self._memory[chunk], offsets, sources, origins, starts, sizes))
        for home, share in zip(homes.tolist(), shares.tolist(), strict=True):
            self._ledger.discount(home, share)
        self._ledger.record(blocks, chunk, offsets, sizes)
        return total

    def _open(self, pool: int, capacity: int, *, at_once: bool = False) -> int:
        memory = new_chunk(capacity, self._devices[pool - 1], at_once=at_once)
        chunk = self._ledger.enrol(pool, memory.data_ptr(), capacity)
        self._memory[chunk] = memory
        return chunk

    def _release_empty(self) -> None:
        for chunk in self._ledger.retire_empty():
            memory = self._memory.pop(chunk)
            if memory.is_cuda:  # It may have been made on another stream than still reads it.
                memory.record_stream(torch.cuda.current_stream(memory.device))
