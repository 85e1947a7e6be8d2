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
    (targets, sources), sizes = transfer.addresses(), transfer.sizes.astype(np.int64)
    apart = (np.diff(targets) != sizes[:-1]) | (np.diff(sources) != sizes[:-1])
    heads = np.flatnonzero(np.append(True, apart))
    sizes = np.add.reduceat(sizes, heads)
    firsts, blocks = cut(sizes, BLOCK.value)
    return np.stack([targets[heads], sources[heads], sizes, firsts]), blocks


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
