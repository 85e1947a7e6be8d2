"""Transfers and clock ticks in torch operations, for any device."""

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints, split_by
from optimgr._kernels.tables import CLOCK, COUNT, REPEAT, Transfer

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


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
