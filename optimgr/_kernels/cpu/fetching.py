"""Asking ahead for the memory of scattered cells, which the processor cannot foresee."""

from typing import Any

from optimgr._kernels.cpu.jobs import SLAB
from optimgr._native.compiler import pointer, prefetch, prefetch_far
from optimgr._native.subroutines import inlined

AHEAD = 16  # Cells whose memory is on its way.
_PREFETCHED = 512  # Bytes. The processor's own prefetcher takes over on a longer stretch.


@inlined
def prefetch_lines(address: Any, size: Any) -> None:
    for line in range(address & -64, address + min(size, _PREFETCHED), 64):
        prefetch_far(line)


@inlined
def prefetch_rows(job: Any, order: Any, entry: Any, count: Any, size: Any) -> None:
    """The last `count` of the rows that follow `entry`, and places in the index further on."""
    items, end = pointer(order, 0), job.first_entry + job.entries - 1
    for ahead in range(entry + AHEAD - count, entry + AHEAD):
        prefetch_far(job.index + 8 * (items[min(ahead + AHEAD, end)] // SLAB))
        row = pointer(job.index, 0)[items[min(ahead, end)] // SLAB]
        cell = row if job.row == job.unit else row * job.row // job.unit
        prefetch_state(job, row * job.row, cell, job.row, size)


@inlined
def prefetch_state(job: Any, offset: Any, cell: Any, length: Any, size: Any) -> None:
    if job.ticks:
        _fetch(job, job.ticks + 4 * cell)
    at, end = offset * size, offset * size + min(length * size, _PREFETCHED)
    while at < end:
        for address in (job.values, job.plane0, job.plane1, job.plane2, job.dense):
            if address:
                _fetch(job, address + at)
        at = (at | 63) + 1


@inlined
def _fetch(job: Any, address: Any) -> None:
    """More lines can be on their way to the second-level cache, which speeds rows up on Zen 4.

    On Zen 5 it would slow cells under a mask by a tenth, and many small tensors by up to a quarter.
    """
    if job.entries:
        prefetch_far(address)
    else:
        prefetch(address)
