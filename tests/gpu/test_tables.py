"""The backend on tables made by hand: far offsets and copies."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import optim

from optimgr._kernels.gpu import backend as gpu, step
from optimgr._kernels.tables import COUNT, FIELDS, STATE, Lane, Transfer
from optimgr._optimizers.known import SGD
from tests.oracle import assert_same


def span_over(rows, start, count):
    span = np.zeros(FIELDS, np.int64)
    span[: len(rows)], span[COUNT] = [row[start:].data_ptr() for row in rows], count
    return span


def test_offsets_do_not_wrap_at_32_bits(device, monkeypatch):
    """The span is said to start 2**33 numbers earlier, and only its last block is launched."""
    memory, skipped = torch.ones(2, 8, device=device), 2**33
    span = span_over(memory, 0, skipped + 7)
    span[:STATE] -= 4 * skipped
    tabulate = step.tabulate

    def last_block_only(*args):
        table, blocks, base_step = tabulate(*args)
        table[step.FIRST_BLOCK] = 1 - blocks
        return table, 1, base_step

    monkeypatch.setattr(step, "tabulate", last_block_only)
    group = SimpleNamespace(options=optim.SGD([memory], lr=0.25).param_groups[0])
    options, lane = SGD.read({0: group}).options, Lane(device, torch.float32)
    gpu.TritonBackend(SGD).plan_spans(span[:, None], options, lane)()
    assert memory[0].tolist() == [0.75] * 7 + [1]


@pytest.mark.parametrize("grain", [1, 4, 16])
def test_copies_move_their_bytes_and_no_others(device, grain):
    rng = np.random.default_rng(grain)
    sources = [torch.from_numpy(rng.integers(1, 256, 40_000, np.uint8)) for _ in range(2)]
    sizes = np.array([1, 0, 5, 17_000 // grain, 8192 // grain, 30, 2]) * grain
    writes = np.cumsum(sizes + grain * rng.integers(0, 3, len(sizes))) - sizes
    origins, reads = rng.integers(0, 2, len(sizes)), grain * rng.integers(0, 1000, len(sizes))
    expected = torch.zeros(30_000, dtype=torch.uint8)
    for write, origin, read, size in zip(writes, origins, reads, sizes, strict=True):
        expected[write : write + size] = sources[origin][read : read + size]

    target, there = torch.zeros_like(expected, device=device), [s.to(device) for s in sources]
    gpu.TritonBackend(SGD).copy(Transfer(target, writes, there, origins, reads, sizes))
    assert_same(target.cpu(), expected, exact=True)


def test_copies_that_adjoin_share_a_block(device, launches):
    source, sizes = torch.arange(400, device=device), np.full(100, 32)
    target, offsets = torch.zeros_like(source), 32 * np.arange(100)
    gpu.TritonBackend(SGD).copy(Transfer(target, offsets, [source], 0 * sizes, offsets, sizes))
    assert launches == [("copy_runs", 1)]
    assert_same(target, source, exact=True)
