"""Asking ahead for the memory of scattered cells, which the processor cannot foresee."""

from typing import Any

from optimgr._kernels.cpu.jobs import SLAB
from optimgr._native.compiler import pointer, prefetch
from optimgr._native.subroutines import inlined

AHEAD = 8  # Cells whose memory is on its way.
_PREFETCHED = 512  # Bytes. The processor's own prefetcher takes over on a longer stretch.


@inlined
def prefetch_lines(address: Any, size: Any) -> None:
    for line in range(address & -64, address + min(size, _PREFETCHED), 64):
        prefetch(line)


@inlined
def prefetch_row(job: Any, order: Any, entry: Any, size: Any) -> None:
    """One that is some way ahead of `entry`, and its place in the index further on."""
    items, end = pointer(order, 0), job.first_entry + job.entries - 1
    prefetch(job.index + 8 * (items[min(entry + 2 * AHEAD, end)] // SLAB))
    row = pointer(job.index, 0)[items[min(entry + AHEAD, end)] // SLAB]
    cell = row if job.row == job.unit else row * job.row // job.unit
    prefetch_state(job, row * job.row, cell, job.row, size)


@inlined
def prefetch_state(job: Any, offset: Any, cell: Any, length: Any, size: Any) -> None:
    if job.ticks:
        prefetch(job.ticks + 4 * cell)
    at, end = offset * size, offset * size + min(length * size, _PREFETCHED)
    while at < end:
        for address in (job.values, job.plane0, job.plane1, job.plane2, job.dense):
            if address:
                prefetch(address + at)
        at = (at | 63) + 1
