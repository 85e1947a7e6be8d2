"""Runs of any length, cut into blocks of one size. Each program of a launch takes one block."""

import numpy as np
import triton
import triton.language as tl

from optimgr._columns import Ints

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
