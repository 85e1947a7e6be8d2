"""Region steps as the GPU kernels take them: a table of jobs, and one sorted index for all."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels import tables
from optimgr._kernels.gpu import regions as r
from optimgr._kernels.gpu.mirrors import upload
from optimgr._kernels.gpu.transfer import cut
from optimgr._kernels.tables import OutOfRange, Ranges, Rows, Touch, cell_sizes


class Jobs:
    """It keeps alive all that its `table` points to."""

    def __init__(self, touches: Sequence[Touch], device: torch.device) -> None:
        self._touches = touches = [_in_one_piece(touch, device) for touch in touches]
        deepest = max((len(ranges) for touch in touches for ranges in touch.windows), default=0)
        self.table = np.zeros((r.DIMENSIONS.value + 1 + 2 * deepest, len(touches)), np.int64)
        for job, touch in zip(self.table.T, touches, strict=True):
            _describe(job, touch)
        self.table[r.FIRST_BLOCK], self.blocks = cut(self.table[tables.COUNT], r.BLOCK.value)
        if listed := {at: touch.index for at, touch in enumerate(touches) if touch.index}:
            self._sort(listed, device)

    def _sort(self, listed: dict[int, Rows], device: torch.device) -> None:
        """Each tensor's rows are numbered after those of the one before, so one sort will do."""
        at, table = list(listed), self.table
        tensors = [self._touches[i].tensor for i in at]
        limits = np.array([math.prod(t.shape[: listed[i].depth]) for i, t in zip(at, tensors)])  # noqa: B905
        counts = table[tables.COUNT, at] // table[r.ROW, at]
        corners, firsts = np.cumsum(limits) - limits, np.cumsum(counts) - counts
        rows = torch.cat([index.flat.reshape(-1).to(device) for index in listed.values()])
        owner, limit, corner = _repeated(np.stack([at, limits, corners]), counts, device)
        if (wrong := int(owner.where((rows < 0) | (rows >= limit), -1).max())) >= 0:
            raise OutOfRange(wrong)
        self._keys, self._order = (rows + corner).sort(stable=True)
        table[r.KEYS, at] = self._keys.data_ptr() + 8 * firsts
        table[r.ORDER, at], table[r.CORNER, at] = self._order.data_ptr() + 8 * firsts, corners
        size = tensors[0].dtype.to_real().itemsize
        table[r.LISTED, at] -= firsts * table[r.ROW, at] * size


def _describe(job: Ints, touch: Touch) -> None:
    tensor, clock = touch.tensor, touch.clock
    sizes = cell_sizes(tensor.shape, tensor.is_complex())
    for first, tensors in (
        (tables.PARAM, [tensor, touch.dense, *touch.planes]),
        (r.LISTED.value, touch.values),
        (r.TICKS.value, touch.grids),
    ):
        job[first : first + len(tensors)] = [0 if t is None else t.data_ptr() for t in tensors]
    for at, mask in (r.ALLOWED.value, touch.allowed), (r.FROZEN.value, touch.frozen):
        job[at : at + 2] = (0, 1) if mask is None else (mask.data_ptr(), sizes[mask.ndim])
    job[tables.GROUP : tables.SCALARS] = touch.group, clock.count + 1, clock.fresh, clock.wide
    job[tables.SCALARS :][: len(clock.scalars)] = np.array(clock.scalars, float).view(np.int64)
    job[r.CLOCKS] = sizes[touch.by_column] // sizes[touch.depth]
    if touch.index:
        depth, entries = touch.index.depth, touch.index.flat.numel()
    else:
        depth, entries = len(touch.windows[0]), math.prod(map(len, touch.windows[0]))
        corner, *strides = _strides(touch.windows[0], tensor.shape)
        job[r.CORNER.value :][: 2 + 2 * depth] = corner, depth, *strides
    job[tables.COUNT], job[r.ROW], job[r.UNIT] = (
        entries * sizes[depth],
        sizes[depth],
        sizes[touch.depth],
    )


def _strides(ranges: Ranges, shape: torch.Size) -> list[int]:
    """A window's first row, and then a count and a stride for each dimension, the last first."""
    fields, rows = [0], 1
    for dim in reversed(range(len(ranges))):
        fields[0] += ranges[dim].start * rows
        fields += len(ranges[dim]), ranges[dim].step * rows
        rows *= shape[dim]
    return fields


def _in_one_piece(touch: Touch, device: torch.device) -> Touch:
    """Several windows may overlap, so the device lists their rows, to be sorted with the rest."""
    allowed, frozen = (m if m is None else m.to(device) for m in (touch.allowed, touch.frozen))
    if len(touch.windows) < 2:
        return touch._replace(allowed=allowed, frozen=frozen)
    fields = np.array([_strides(ranges, touch.tensor.shape) for ranges in touch.windows]).T
    counts = fields[1::2].prod(axis=0)
    first, rows, *strides = _repeated(
        np.vstack([np.cumsum(counts) - counts, fields]), counts, device
    )
    entry = torch.arange(len(rows), device=device) - first
    for count, stride in zip(strides[::2], strides[1::2], strict=True):
        rows, entry = rows + entry % count * stride, entry // count
    values = [torch.cat([each.reshape(-1) for each in touch.values])] if touch.values else []
    index = Rows(rows, len(touch.windows[0]))
    return touch._replace(index=index, windows=(), values=values, allowed=allowed, frozen=frozen)


def _repeated(columns: Ints, counts: Ints, device: torch.device) -> Sequence[Tensor]:
    """The rows of a table in which each column comes as often as its count says."""
    table = upload(np.vstack([counts, columns]), device)
    return table[1:].repeat_interleave(table[0], dim=1, output_size=int(counts.sum())).unbind()
