"""Copies, look-ups and row sums in torch operations, for any device.

Parts have no manager at hand, so their look-ups go through a kernel once any manager has loaded it.
With or without, the results are the same bit for bit.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints, split_by
from optimgr._kernels.devices import sent
from optimgr._kernels.layout import WORDS, is_one_stretch
from optimgr._kernels.tables import Transfer
from optimgr._native.tensors import is_dispatch_watched

# Measured on two cores: torch is as quick for fewer or wider rows, and takes twice as long or more
# for many narrow ones.
_MANY_ROWS, _NARROW_BYTES = 2048, 128


class LookUps(Protocol):
    def are_within(self, address: int, count: int, size: int, /) -> bool: ...

    def gathered(self, table: Tensor, rows: Tensor) -> Tensor: ...


kernels: LookUps | None = None  # The CPU backend's, once compiled.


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


def _rows(tensor: Tensor, width: int) -> Tensor:
    memory = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    rows = memory[: len(memory) // width * width].view(-1, width)
    word = next(size for size in WORDS if width % size == memory.storage_offset() % size == 0)
    return rows.view(WORDS[word])


def _ranges(starts: Ints, counts: Ints, device: torch.device) -> Tensor:
    """`arange(start, start + count)` for each pair, joined, and expanded on the device."""
    total = int(counts.sum())
    narrow = max(total, (starts + counts).max()) < 1 << 31
    plan = np.stack([starts - (np.cumsum(counts) - counts), counts])
    plan = plan.astype(np.int32 if narrow else np.int64)
    shifts, repeats = sent(torch.from_numpy(plan), device)
    expanded = shifts.repeat_interleave(repeats, output_size=total)
    return torch.arange(total, dtype=shifts.dtype, device=device).add_(expanded)


def are_within(indices: Tensor, size: int) -> bool:
    """Whether all are in `range(size)`, for a new copy of int64 indices on the CPU."""
    if kernels and type(indices) is Tensor and (address := indices.data_ptr()):
        return kernels.are_within(address, indices.numel(), size)
    values = indices.numpy()  # As unsigned numbers, negative ones are the largest.
    return not values.size or 0 <= values.item(values.view(np.uint64).argmax()) < size


def gathered(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, for rows that are within bounds."""
    fit = rows.numel() >= _MANY_ROWS and table.nbytes <= _NARROW_BYTES * table.shape[0]
    fit = fit and table.is_cpu and rows.is_cpu and rows.dtype is torch.int64
    fit = fit and not (table.requires_grad and torch.is_grad_enabled())
    fit = fit and not is_dispatch_watched() and is_one_stretch(table) and is_one_stretch(rows)
    return kernels.gathered(table, rows) if fit and kernels else table.index_select(0, rows)


def summed(rows: Tensor, values: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The distinct `rows`, all below `limit`, in order, and a copy of their `values`.

    The values of a repeated row are added in the order they came, in float32 at least.
    """
    flat, order = _sorted(rows, limit)
    first = np.ones(len(flat), np.bool_)
    np.not_equal(flat[1:], flat[:-1], out=first[1:])

    def indices(array: Ints) -> Tensor:
        return torch.from_numpy(array).to(values.device)

    sums = values.index_select(0, indices(order[first]))
    if len(repeats := (~first).nonzero()[0]):
        owners = repeats - np.arange(1, len(repeats) + 1)
        more = values.index_select(0, indices(order[repeats]))
        sums = _widened(sums).index_add_(0, indices(owners), _widened(more))
    return indices(flat[first]), sums.to(values.dtype)


def summed_with_repeats(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """As `summed`, but a repeat stays, with zeros. The host need not ask how many there are."""
    flat, order = rows.sort(stable=True)
    terms, firsts = _widened(values.index_select(0, order)), torch.searchsorted(flat, flat)
    return flat, torch.zeros_like(terms).index_add_(0, firsts, terms).to(values.dtype)


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values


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
