"""The backend on tables made by hand: clocks, far offsets and copies."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim

from optimgr._kernels.gpu import backend as gpu, step
from optimgr._kernels.tables import CLOCK, COUNT, FIELDS, REPEAT, STATE, Lane, Transfer
from optimgr._optimizers.known import rule_for
from tests.gpu.cases import OPTIONS
from tests.oracle import assert_same


def options_of(optimizer):
    return rule_for(type(optimizer)).read({0: SimpleNamespace(options=optimizer.param_groups[0])})[
        0
    ]


def span_over(rows, start, count):
    span = np.zeros(FIELDS, np.int64)
    span[: len(rows)], span[COUNT] = [row[start:].data_ptr() for row in rows], count
    return span


@pytest.mark.parametrize("repeat", [1, 3, 700])
@pytest.mark.parametrize("cls", OPTIONS)
def test_each_cell_of_a_clocked_table_steps_by_its_own_count(device, cls, repeat):
    def build(param):
        return cls([param], lr=0.02, **OPTIONS[cls][1])

    generator, template = torch.Generator().manual_seed(0), build(torch.zeros(1))
    keys = [plane.key for plane in rule_for(type(template)).planes]
    before = torch.rand(STATE + len(keys), 1500, generator=generator)
    ticks = torch.tensor([1, 2, 7, 3000], dtype=torch.int32).repeat(400)
    memory, clocks = before.to(device, copy=True), ticks.to(device)
    spans, counts = [], torch.zeros(1500, dtype=torch.int32)
    for start, count, first_cell in ((4, 1100, 1), (1111, 270, 1203)):
        spans.append(span_over(memory, start, count))
        spans[-1][[CLOCK, REPEAT]] = clocks[first_cell:].data_ptr(), repeat
        counts[start : start + count] = ticks[first_cell + torch.arange(count) // repeat]

    lane = Lane(device, torch.float32)
    gpu.TritonBackend().step(np.stack(spans, axis=1), options_of(template), lane, clocked=True)

    after = memory.cpu()
    assert_same(after[:, counts == 0], before[:, counts == 0], exact=True)
    assert_same(clocks.cpu(), ticks, exact=True)
    for count in set(counts.tolist()) - {0}:
        value, grad, *planes = before[:, counts == count]
        stock = build(twin := nn.Parameter(value))
        twin.grad, state = grad.clone(), dict(zip(keys, planes, strict=True))
        if cls is not optim.SGD or count > 1:
            stock.state[twin] = {"step": torch.tensor(count - 1.0), **state}
        stock.step()
        expected = [twin, grad, *(stock.state[twin][key] for key in keys)]
        assert_same(after[:, counts == count], torch.stack(expected))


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
    options, lane = options_of(optim.SGD([memory], lr=0.25)), Lane(device, torch.float32)
    gpu.TritonBackend().step(span[:, None], options, lane, clocked=False)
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
    gpu.TritonBackend().copy(Transfer(target, writes, there, origins, reads, sizes))
    assert_same(target.cpu(), expected, exact=True)


def test_copies_that_adjoin_share_a_block(device, launches):
    source, sizes = torch.arange(400, device=device), np.full(100, 32)
    target, offsets = torch.zeros_like(source), 32 * np.arange(100)
    gpu.TritonBackend().copy(Transfer(target, offsets, [source], 0 * sizes, offsets, sizes))
    assert launches == [("copy_runs", 1)]
    assert_same(target, source, exact=True)
