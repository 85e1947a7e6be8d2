"""Region steps as the GPU kernels take them: a table with a job for each tensor."""

from collections.abc import Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from optimgr._kernels import tables
from optimgr._kernels.gpu import listing, regions as r
from optimgr._kernels.gpu.transfer import THREADS, VECTOR, cut
from optimgr._kernels.tables import Lane, Touch, cell_sizes


class Jobs:
    """It keeps alive all that its `table` points to. A kernel without blocks has nothing to do."""

    def __init__(self, touches: Sequence[Touch], lane: Lane) -> None:
        touches = [_on_its_device(touch) for touch in touches]
        self._touches, size = touches, lane.dtype.itemsize
        self.table = table = listing.as_table([_describe(touch, size) for touch in touches])
        threads = table[tables.COUNT] // table[r.TOGETHER]
        table[r.FIRST_BLOCK], self.blocks = cut(threads, THREADS.value)
        self.ticking_blocks = self.summing_blocks = 0
        if table[r.TICKS].any():
            cells = np.minimum(table[tables.COUNT] // table[r.UNIT], table[r.TICKED])
            table[r.TICKED] = cells * (table[r.TICKS] != 0)
            table[r.FIRST_TICKING_BLOCK], self.ticking_blocks = cut(table[r.TICKED], THREADS.value)
        # Several windows may overlap, so their rows are sorted as those of an index are.
        if listed := {i: t for i, t in enumerate(touches) if t.index or len(t.windows) > 1}:
            self._sort(listed, lane.device)

    def _sort(self, listed: dict[int, Touch], device: torch.device) -> None:
        at, table = list(listed), self.table
        self._listing = keys, places, table[r.WINDOW, at] = listing.listed(listed, device)
        entries = table[tables.COUNT, at] // table[r.ROW, at]
        firsts = 8 * (np.cumsum(entries) - entries)
        table[r.KEYS, at], table[r.PLACES, at] = (
            keys.data_ptr() + firsts,
            places.data_ptr() + firsts,
        )
        if (is_summed := table[tables.GRAD, at] == 0).any():
            table[r.SUMMED, at] = entries // r.STRETCH.value * table[r.ROW, at] * is_summed
            table[r.FIRST_SUMMING_BLOCK], self.summing_blocks = cut(table[r.SUMMED], THREADS.value)
            firsts, vectors = cut(table[r.SUMMED], VECTOR.value // 4)
            self._sums = torch.empty(vectors * VECTOR.value, dtype=torch.uint8, device=device)
            table[r.SUMS] = self._sums.data_ptr() + firsts * VECTOR.value


def _on_its_device(touch: Touch) -> Touch:
    """A kernel would follow any address. A gradient may be from before its tensor was moved."""
    device, index = touch.tensor.device, touch.index
    allowed, frozen = (m if m is None else m.to(device) for m in (touch.allowed, touch.frozen))
    index = index and index._replace(flat=index.flat.to(device))
    return attrs.evolve(touch, index=index, allowed=allowed, frozen=frozen)


def _describe(touch: Touch, size: int) -> tuple[int, ...]:
    """A job's fields, as far as they do not depend on the others."""
    tensor, clock, job = touch.tensor, touch.clock, [0] * r.WINDOW.value
    sizes = cell_sizes(tensor.shape, tensor.is_complex())
    row, unit = sizes[listing.cut_depth(touch)], sizes[touch.depth]

    def fill(first: int, fields: Sequence[int]) -> None:
        job[first : first + len(fields)] = fields

    fill(tables.PARAM, whole := _addresses(tensor, touch.dense, *touch.planes))
    fill(r.TICKS.value, _addresses(*touch.grids))
    job[r.SKIP.value], job[r.VALUES.value], *_ = given = _addresses(touch.skip, *touch.values, None)
    for at, mask in (r.ALLOWED.value, touch.allowed), (r.FROZEN.value, touch.frozen):
        fill(at, (0, 1) if mask is None else (mask.data_ptr(), sizes[mask.ndim]))
    entries = touch.index.flat.numel() if touch.index else sum(map(listing.rows_in, touch.windows))
    fill(tables.COUNT, (entries * row, touch.group, clock.count + 1, clock.fresh, clock.wide))
    fill(tables.SCALARS, np.array(clock.scalars, float).view(np.int64).tolist())
    clocks = sizes[touch.by_column] // unit
    fill(r.ROW.value, (row, unit, clocks, clocks if touch.by_column else entries * row))
    # No region, mask or clock is finer than a unit, so none of them splits an aligned vector.
    is_aligned = not any(n % VECTOR.value for n in (unit * size, *whole, *given[1:]))
    job[r.TOGETHER.value] = VECTOR.value // size if is_aligned else 1
    return *job, *listing.window_fields(touch.windows[0] if touch.windows else (), tensor.shape)


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
