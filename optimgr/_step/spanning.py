"""A region step through the kernels: regions become spans of the same update as a dense step."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels.layout import is_one_stretch
from optimgr._kernels.tables import CLOCK, COUNT, FIELDS, GRAD, PARAM, REPEAT, STATE
from optimgr._native.tensors import increment_versions
from optimgr._optimizers.rule import Reading
from optimgr._regions import Piece, Region, Window
from optimgr._state import StateStore, binding, show
from optimgr._table import ParamTable

_SPANS_AT_ONCE = 1 << 17  # Keeps the table at some megabytes, however ragged a region is.
_SHORT_SPAN = 32  # Elements. Neighbouring cells smaller than this are worth joining.


def plan(
    table: ParamTable, store: StateStore, slot: int, pieces: list[Piece], reading: Reading | None
) -> Callable[[], None] | None:
    """Allocate all that the step needs, and return the step. None if no kernel covers it."""
    tensor, key, rule = table.tensors[slot], table.columns.group[slot], table.rule
    lane = table.layouts.lanes[table.layouts.lane[table.columns.layout[slot]]]
    if reading is None or (needed := int(reading.needed[key])) < 0 or not tensor.is_contiguous():
        return None
    if lane is None or (backend := store.backends.get(lane, clocked=True)) is None:
        return None
    options, depth = reading.options[key : key + 1], max(piece.region.depth for piece in pieces)
    entry, clocks = store.open_cells(slot, depth if needed else 0)
    change = binding.lacking(store, slot, needed)
    ticks = clocks.ticks if needed else torch.ones((), dtype=torch.int32, device=tensor.device)
    pieces = [Piece(region, _raw(values, tensor)) for region, values in pieces]
    planes = [change.get(plane.key, entry.get(plane.key)) for plane in rule.planes]
    addresses = [0 if plane is None else plane.data_ptr() for plane in planes]

    def step() -> None:
        live, oldest = store.amend(slot, change) if change else entry, 0
        for spans in _tables(tensor, addresses, ticks, pieces):
            if needed:
                oldest = max(oldest, backend.tick(spans, ticks))
            backend.step(spans, options, lane, clocked=True)
        increment_versions([tensor, *(plane for plane in planes if plane is not None)])
        if needed and not rule.counts_steps:
            for piece in pieces:
                piece.region.write(ticks, 1)
        elif needed and oldest > int(live["step"]):
            show(live, {"step": oldest})
        store.set_clocks(slot, clocks)

    return step


def _raw(values: Tensor, tensor: Tensor) -> Tensor:
    """The values in one stretch of memory, on the tensor's device and in its dtype."""
    if is_one_stretch(values) and (values.dtype, values.device) == (tensor.dtype, tensor.device):
        return values
    return torch.empty(values.shape, dtype=tensor.dtype, device=tensor.device).copy_(values)


def _tables(tensor: Tensor, planes: list[int], ticks: Tensor, todo: list[Piece]) -> Iterator[Ints]:
    size, reals = tensor.element_size(), 2 if tensor.is_complex() else 1
    cell, runs = math.prod(tensor.shape[ticks.ndim :]), []
    for region, values in todo:
        starts, counts = _runs(region)
        runs.append((starts, counts, values.data_ptr() + (counts.cumsum() - counts) * size))
    starts, counts, grads = runs[0] if len(runs) == 1 else np.hstack(runs)
    for first in range(0, len(starts), _SPANS_AT_ONCE):
        batch = slice(first, first + _SPANS_AT_ONCE)
        offsets = starts[batch] * size
        spans = np.zeros((FIELDS, len(offsets)), np.int64)
        for row, base in (PARAM, tensor.data_ptr()), *enumerate(planes, STATE):
            if base:
                np.add(offsets, base, out=spans[row])
        spans[GRAD], spans[COUNT], spans[REPEAT] = grads[batch], counts[batch] * reals, cell * reals
        spans[CLOCK] = ticks.data_ptr() + starts[batch] // cell * ticks.element_size()
        yield spans


def _runs(region: Region) -> tuple[Ints, Ints]:
    """Where each stretch of consecutive elements starts, and its length, in the region's order."""
    shape, depth = region.shape, region.depth
    cell = math.prod(shape[depth:])
    if isinstance(region, Window):
        outer, start, length = depth, 0, cell
        if depth and (last := region.ranges[depth - 1]).step == 1:
            outer, start, length = depth - 1, last.start * cell, len(last) * cell
        flat = np.zeros(1, np.int64)
        for size, r in zip(shape[:outer], region.ranges, strict=False):
            flat = np.add.outer(flat * size, np.arange(r.start, r.stop, r.step)).ravel()
        return flat * math.prod(shape[outer:]) + start, np.full(len(flat), length)
    flat = region.flat.cpu().numpy()
    if cell >= _SHORT_SPAN:
        return flat * cell, np.full(len(flat), cell)
    breaks = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
    return flat[breaks] * cell, np.diff(breaks, append=len(flat)) * cell
