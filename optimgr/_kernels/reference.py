"""Copies, clock ticks and row sums in torch operations, for any device.

Parts have no manager at hand, so rows go through kernels once any manager has loaded them. With or
without, the results are the same bit for bit.
"""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints, split_by
from optimgr._kernels.layout import is_one_stretch
from optimgr._kernels.tables import CLOCK, COUNT, REPEAT, Transfer
from optimgr._native.tensors import is_dispatch_watched

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
tuned: dict[torch.dtype, Any] = {}  # The CPU backend, for each dtype that it has compiled them for.


def copy(transfer: Transfer) -> None:
    """Gather and scatter rows, with a few launches per source and no data on the host."""
    for origin, picked in split_by(transfer.origins):
        source, sizes = transfer.sources[origin], transfer.sizes[picked]
        reads, writes = transfer.source_offsets[picked], transfer.target_offsets[picked]
        # The widest row that divides everything keeps the indices small.
        width = int(np.gcd.reduce(np.concatenate([sizes, reads, writes])))
        counts = sizes // width
        rows = _rows(source, width)[_ranges(reads // width, counts, source.device)]
        _rows(transfer.target, width)[_ranges(writes // width, counts, source.device)] = rows


def tick(spans: Ints, clocks: Tensor) -> int:
    """As `Backend.tick`."""
    firsts = (spans[CLOCK] - clocks.data_ptr()) // clocks.element_size()
    cells = _ranges(firsts, spans[COUNT] // spans[REPEAT], clocks.device)
    clocks.view(-1)[cells] = counts = clocks.view(-1)[cells].add_(1)
    return int(counts.max())


def _rows(tensor: Tensor, width: int) -> Tensor:
    memory = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    rows = memory[: len(memory) // width * width].view(-1, width)
    word = next(size for size in _WORDS if width % size == memory.storage_offset() % size == 0)
    return rows.view(_WORDS[word])


def _ranges(starts: Ints, counts: Ints, device: torch.device) -> Tensor:
    """`arange(start, start + count)` for each pair, joined, and expanded on the device."""
    total = int(counts.sum())
    narrow = max(total, (starts + counts).max()) < 1 << 31
    plan = np.stack([starts - (np.cumsum(counts) - counts), counts])
    plan = plan.astype(np.int32 if narrow else np.int64)
    shifts, repeats = torch.from_numpy(plan).to(device, non_blocking=True)
    expanded = shifts.repeat_interleave(repeats, output_size=total)
    return torch.arange(total, dtype=shifts.dtype, device=device).add_(expanded)


def gathered(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, for rows that are within bounds."""
    backend = _backend_for(table, rows)
    return table.index_select(0, rows) if backend is None else backend.gather_rows(table, rows)


def summed(rows: Tensor, values: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The distinct `rows`, all below `limit`, in order, and a copy of their `values`.

    The values of a repeated row are added in the order they came.
    """
    if (backend := _backend_for(values, rows)) is not None:
        return cast("tuple[Tensor, Tensor]", backend.sum_rows(rows, values))
    flat, order = _sorted(rows, limit)
    first = np.ones(len(flat), np.bool_)
    np.not_equal(flat[1:], flat[:-1], out=first[1:])

    def indices(array: Ints) -> Tensor:
        return torch.from_numpy(array).to(values.device)

    sums = values.index_select(0, indices(order[first]))
    if len(repeats := (~first).nonzero()[0]):
        owners = repeats - np.arange(1, len(repeats) + 1)
        sums.index_add_(0, indices(owners), values.index_select(0, indices(order[repeats])))
    return indices(flat[first]), sums


def _backend_for(values: Tensor, rows: Tensor) -> Any | None:
    fit = values.is_cpu and rows.is_cpu and rows.dtype is torch.int64
    fit = fit and not (values.requires_grad and torch.is_grad_enabled())
    fit = fit and not is_dispatch_watched() and is_one_stretch(values) and is_one_stretch(rows)
    return tuned.get(values.dtype) if fit else None


def _sorted(rows: Tensor, limit: int) -> tuple[Ints, Ints]:
    """The rows in order, and where each was. Equal ones keep their order."""
    bits = len(rows).bit_length()
    if not rows.is_cpu or limit << bits >= 1 << 63:
        flat, order = rows.sort(stable=True)
        return flat.cpu().numpy(), order.cpu().numpy()
    # numpy sorts plain integers with vector instructions, several times faster than any argsort.
    keys = rows.numpy() << bits | np.arange(len(rows))
    keys.sort()
    return keys >> bits, keys & ((1 << bits) - 1)
