"""A region step through the kernels: regions become spans of the same update as a dense step."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels.tables import CLOCK, COUNT, FIELDS, GRAD, GROUP, PARAM, REPEAT, STATE
from optimgr._operations.core import Core
from optimgr._operations.stepping import dense
from optimgr._regions.geometry import Piece, Region, Window
from optimgr._state import binding, clocking

_SPANS_AT_ONCE = 1 << 17  # Keeps the table at some megabytes, however ragged a region is.


def plan(core: Core, slot: int, pieces: list[Piece]) -> Callable[[], None] | None:
    """Allocate all that the step needs, and return the step. None if no kernel covers it."""
    registry, store = core.registry, core.store
    tensor, record = registry.tensors[slot], registry.record_of(slot)
    lane = registry.layouts.lanes[registry.layouts.lane[registry.columns.layout[slot]]]
    if lane is None or not tensor.is_contiguous() or dense.obstacle(record.options):
        return None
    if (backend := core.backends.get(lane, clocked=True)) is None:
        return None
    options, _ = dense.read_options(core)
    stateful = core.schema.needed(record.options) != 0
    depth = max(piece.region.depth for piece in pieces) if stateful else 0
    entry, clocks = clocking.opened(store, registry, slot, depth)
    change = binding.lacking(store, registry, slot)
    ticks = clocks.ticks if stateful else torch.ones((), dtype=torch.int32, device=tensor.device)
    values = [_raw(piece.values, tensor) for piece in pieces]
    runs = [_runs(piece.region) for piece in pieces]

    def step() -> None:
        live = store.update(slot, change) if change else entry
        oldest = max(_tick(piece.region, ticks) for piece in pieces) if stateful else 0
        planes = np.array(binding.plane_addresses(store, live))[:, None]
        size, reals = tensor.element_size(), tensor.element_size() // lane.dtype.itemsize
        cell = math.prod(tensor.shape[ticks.ndim :])
        starts, counts = (np.concatenate(column) for column in zip(*runs, strict=True))
        grads = [
            v.data_ptr() + (np.cumsum(n) - n) * size for v, (_, n) in zip(values, runs, strict=True)
        ]
        addresses = np.concatenate(grads)
        for first in range(0, len(starts), _SPANS_AT_ONCE):
            batch = slice(first, first + _SPANS_AT_ONCE)
            offsets = starts[batch] * size
            spans = np.zeros((FIELDS, len(offsets)), np.int64)
            spans[PARAM], spans[GRAD] = tensor.data_ptr() + offsets, addresses[batch]
            spans[STATE:COUNT] = (planes + offsets) * (planes != 0)
            spans[COUNT], spans[GROUP] = counts[batch] * reals, record.key
            spans[CLOCK] = ticks.data_ptr() + starts[batch] // cell * ticks.element_size()
            spans[REPEAT] = cell * reals
            backend.step(spans, options, lane, clocked=True)
        torch.autograd.graph.increment_version(tensor)
        if stateful and not core.schema.counts_steps:
            for piece in pieces:
                piece.region.write(ticks, 1)
        elif stateful and oldest > live["step"]:
            clocking.show(live, {"step": oldest})
        clocking.close(store, slot, clocks)

    return step


def _raw(values: Tensor, tensor: Tensor) -> Tensor:
    """The values in one stretch of memory that holds just what they say."""
    values = values.to(tensor.device, tensor.dtype).resolve_conj().resolve_neg().contiguous()
    return values if values.data_ptr() else values.clone()


def _tick(region: Region, ticks: Tensor) -> int:
    """Count one more step for each cell, and return the highest count among them."""
    counts = region.read(ticks).add_(1)
    if not isinstance(region, Window):
        region.write(ticks, counts)
    return int(counts.max())


def _runs(region: Region) -> tuple[Ints, Ints]:
    """Where each stretch of consecutive elements starts, and its length, in the region's order."""
    shape, depth = region.shape, region.depth
    cell = math.prod(shape[depth:])
    if isinstance(region, Window):
        if depth and (last := region.ranges[depth - 1]).step == 1:
            outer, start, length = depth - 1, last.start * cell, len(last) * cell
        else:
            outer, start, length = depth, 0, cell
        flat = region.cells(outer, torch.device("cpu")).flat.numpy()
        return flat * math.prod(shape[outer:]) + start, np.full(len(flat), length)
    flat = region.flat.cpu().numpy()
    breaks = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
    return flat[breaks] * cell, np.diff(breaks, append=len(flat)) * cell
