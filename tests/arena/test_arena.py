"""Blocks of bytes, under both ways of copying them."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimgr._arena.arena import Arena
from optimgr._kernels import reference
from optimgr._kernels.cpu.backend import NumbaBackend
from optimgr._optimizers.known import ADAM
from tests.operations.support import threads

CPU = torch.device("cpu")


class Filled:
    """An arena, and what each of its blocks should hold."""

    def __init__(self, copy):
        self.arena, self.contents, self.random = Arena(copy), {}, np.random.default_rng(0)

    @property
    def live(self):
        return sum(-(-len(data) // 16) * 16 for data in self.contents.values())

    def add(self, count, largest=4096, smallest=1):
        """Sizes are spread evenly on a logarithmic scale."""
        sizes = np.exp(self.random.uniform(np.log(smallest), np.log(largest), count)).astype(int)
        blocks = self.arena.allocate(sizes, CPU)
        data = [torch.from_numpy(self.random.integers(256, size=n, dtype=np.uint8)) for n in sizes]
        self.arena.write(blocks, 0 * sizes, data)
        assert self.contents.keys().isdisjoint(blocks.tolist())
        self.contents.update(zip(blocks.tolist(), data, strict=True))

    def free(self, count):
        blocks = self.random.choice(list(self.contents), count, replace=False)
        self.arena.free(blocks)
        for block in blocks.tolist():
            del self.contents[block]

    def addresses(self):
        return self.arena.addresses(np.array(list(self.contents)))

    def check(self):
        assert not (self.addresses() % 16).any()
        for block, data in self.contents.items():
            held = torch.empty(0, dtype=torch.uint8).set_(self.arena.storage(block, 0, len(data)))
            assert torch.equal(held, data)


@pytest.fixture(params=[reference.copy, NumbaBackend(ADAM).copy], ids=["torch", "numba"])
def filled(request):
    return Filled(request.param)


def test_compaction_keeps_contents_and_needs_one_chunk_more(filled, small_chunks, allocator):
    filled.add(3000)
    filled.free(1500)
    before = filled.arena.reserved_bytes
    assert 0 < filled.arena.compact() <= filled.live
    filled.check()
    assert filled.arena.reserved_bytes == allocator.bytes == filled.live
    assert allocator.peak <= before + small_chunks
    assert filled.arena.compact() == 0


def test_compaction_of_few_holes_needs_one_chunk_more(filled, small_chunks, allocator):
    filled.add(3000)
    filled.arena.compact()
    filled.free(60)
    before = allocator.peak = allocator.bytes
    filled.arena.compact()
    assert allocator.peak <= before + small_chunks


def test_full_size_chunks_and_threaded_copies_keep_contents(filled):
    filled.add(150, largest=512 << 10, smallest=16 << 10)
    filled.free(50)
    with threads(2):
        filled.arena.compact()
    filled.check()
    assert filled.arena.reserved_bytes == filled.live


def test_freed_space_is_reused_without_moving_anything(filled, small_chunks):
    filled.add(2000, 256, 256)
    before = filled.arena.reserved_bytes
    for _ in range(30):
        filled.free(200)
        filled.add(200, 256, 256)
    filled.check()
    assert filled.arena.reserved_bytes <= 1.1 * before + small_chunks


@pytest.mark.parametrize("drift", ["steady", "to large", "to small", "shrinking"])
def test_reserved_bytes_stay_bounded_under_churn(filled, small_chunks, allocator, drift):
    ranges = {"to large": [(128, 16), (4096, 1024)], "to small": [(4096, 1024), (128, 16)]}
    first, later = ranges.get(drift, [(4096, 1)] * 2)
    filled.add(2000, *first)
    for _ in range(90):
        filled.free(40)
        filled.arena.tidy()
        filled.add(20 if drift == "shrinking" else 40, *later)
        assert filled.arena.reserved_bytes == allocator.bytes
        assert filled.arena.reserved_bytes <= 1.5 * filled.live + 2 * small_chunks
    filled.check()


@pytest.mark.parametrize("budget", [0, 5000, 100_000])
def test_portions_keep_to_max_bytes_and_finish_the_job(filled, small_chunks, budget):
    filled.add(1000)
    filled.free(500)
    for _ in range(200):
        before = filled.addresses()
        moved = filled.arena.compact(budget)
        assert moved <= budget
        assert (filled.addresses() != before).any() == (moved > 0)
    filled.check()
    assert (filled.arena.reserved_bytes == filled.live) == (budget > 0)


def test_a_pinned_block_stays_until_it_is_unpinned(filled, small_chunks):
    filled.add(1000)
    filled.free(500)
    block, address = next(iter(filled.contents)), filled.addresses()[0]
    filled.arena.pin(block)
    filled.arena.compact()
    assert filled.addresses()[0] == address
    assert filled.live < filled.arena.reserved_bytes <= filled.live + small_chunks
    filled.arena.unpin(block)
    filled.arena.compact()
    filled.check()
    assert filled.arena.reserved_bytes == filled.live


@pytest.mark.parametrize("grants", [0, 2])
@pytest.mark.parametrize("call", ["allocate", "compact"])
def test_a_failed_allocation_loses_nothing(filled, small_chunks, allocator, grants, call):
    filled.add(2000)
    filled.free(1000)
    allocator.grants_left = grants
    with pytest.raises(torch.OutOfMemoryError):
        filled.add(3000) if call == "allocate" else filled.arena.compact()
    filled.check()
    allocator.grants_left = float("inf")
    filled.add(1000)
    filled.arena.compact()
    filled.check()
    assert allocator.bytes == filled.live


def test_launches_do_not_grow_with_the_number_of_blocks():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    counts = []
    for blocks in (100, 3000):
        filled = Filled(reference.copy)
        filled.add(blocks, 256)
        filled.free(blocks // 2)
        with Counting() as mode:
            filled.arena.compact()
        counts.append(mode.calls)
    assert counts[0] == counts[1] > 0
