import weakref

import pytest
import torch

from optimgr._arena import arena, ledger


@pytest.fixture
def small_chunks(monkeypatch):
    """Scale the arena down, so that a small test spans many chunks. Gives a chunk's size."""
    monkeypatch.setattr(ledger, "CHUNK_BYTES", 64 << 10)
    monkeypatch.setattr(ledger, "LARGEST_BLOCK", 4 << 10)
    return ledger.CHUNK_BYTES


class Allocator:
    """Counts the chunks that are really alive, poisons new ones, and can run out of memory."""

    def __init__(self, allocate):
        self._allocate, self._storages = allocate, weakref.WeakSet()
        self.peak, self.grants_left = 0, float("inf")

    @property
    def bytes(self):
        return sum(storage.nbytes() for storage in self._storages)

    def __call__(self, capacity, device, **options):
        if self.grants_left <= 0:
            raise torch.OutOfMemoryError
        self.grants_left -= 1
        chunk = self._allocate(capacity, device, **options).fill_(255)
        self._storages.add(chunk.untyped_storage())
        self.peak = max(self.peak, self.bytes)
        return chunk


@pytest.fixture
def allocator(monkeypatch):
    monkeypatch.setattr(arena, "new_chunk", Allocator(arena.new_chunk))
    return arena.new_chunk
