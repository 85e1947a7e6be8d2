"""Runs of any length, cut into a block for each program, and the kernel that copies them."""

import numpy as np
import triton
import triton.language as tl
from triton.language import tensor

from optimgr._columns import Ints
from optimgr._kernels.tables import Transfer

THREADS = tl.constexpr(256)  # Of one program.
VECTOR = tl.constexpr(16)  # Bytes in the widest load, and the alignment that it needs.


def cut(lengths: Ints, block: int) -> tuple[Ints, int]:
    """The first block of each run, and the number of blocks. An empty run has one too."""
    if lengths.max() <= block:
        return np.arange(len(lengths)), len(lengths)
    counts = np.maximum((lengths + (block - 1)) // block, 1)
    ends = np.cumsum(counts)
    return ends - counts, int(ends[-1])


@triton.jit
def find(firsts: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """The run that this program works on, and which of that run's blocks it takes."""
    block = tl.program_id(0).to(tl.int64)
    # Every run has a block, which leaves nothing to search when no run has two.
    low = tl.maximum(block - (tl.num_programs(0) - runs), 0)
    high = tl.minimum(block, runs - 1)
    while low < high:
        middle = (low + high + 1) >> 1
        reached = tl.load(firsts + middle) <= block
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle - 1)
    return low, block - tl.load(firsts + low)


BLOCK = THREADS * VECTOR * 2  # Bytes: each thread has two loads in flight.
TARGET, SOURCE, SIZE, FIRST_BLOCK = map(tl.constexpr, range(4))


def tabulate(transfer: Transfer) -> tuple[Ints, int]:
    """The table for `copy_runs` and its number of blocks. Copies that adjoin become one run."""
    writes, reads, origins = transfer.target_offsets, transfer.source_offsets, transfer.origins
    ends, apart = writes + transfer.sizes, np.ones(len(writes) + 1, np.bool_)
    np.not_equal(writes[1:], ends[:-1], out=apart[1:-1])
    for column in (reads - writes, origins):
        apart[1:-1] |= column[1:] != column[:-1]
    bounds = apart.nonzero()[0]
    heads, table = bounds[:-1], np.empty((4, len(bounds) - 1), np.int64)
    table[TARGET], table[SOURCE] = writes.take(heads), reads.take(heads)
    np.subtract(ends.take(bounds[1:] - 1), table[TARGET], out=table[SIZE])
    table[TARGET] += transfer.target.data_ptr()
    table[SOURCE] += transfer.bases().take(origins.take(heads))
    table[FIRST_BLOCK], blocks = cut(table[SIZE], BLOCK.value)
    return table, blocks


@triton.jit(do_not_specialize=["runs"])
def copy_runs(table: tensor, runs: tl.int64) -> None:
    run, block = find(table + runs * FIRST_BLOCK, runs)
    fields, start = table + run, block * BLOCK
    target = tl.load(fields + runs * TARGET) + start
    source = tl.load(fields + runs * SOURCE) + start
    size = tl.minimum(tl.load(fields + runs * SIZE) - start, BLOCK).to(tl.int32)
    if (target | source | size) % VECTOR == 0:
        _copy(target, source, size // VECTOR * (VECTOR // 4), tl.int32, VECTOR)
    else:
        _copy(target, source, size, tl.int8, 1)


@triton.jit
def _copy(
    target: tensor, source: tensor, n: tensor, word: tl.constexpr, alignment: tl.constexpr
) -> None:
    i = tl.arange(0, BLOCK * 8 // word.primitive_bitwidth)
    written = tl.multiple_of(target.to(tl.pointer_type(word)), alignment) + i
    read = tl.multiple_of(source.to(tl.pointer_type(word)), alignment) + i
    tl.store(written, tl.load(read, i < n), i < n)
