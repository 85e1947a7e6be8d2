"""The row kernels give the very bits that the torch operations behind them do."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from optimgr._kernels import reference, tables
from optimgr._kernels.cpu import backend
from optimgr._kernels.tables import Lane
from optimgr._optimizers import known
from tests.operations.support import threads


@pytest.fixture(params=[torch.float32, torch.float64])
def dtype(request):
    backend.prepare(known.ADAM, Lane(torch.device("cpu"), request.param), clocked=True)
    return request.param


@pytest.mark.parametrize("cell", [(), (1,), (3, 5), (200,)])
@pytest.mark.parametrize("count", [1, 17, 3000])
def test_gathering_equals_indexing(dtype, cell, count):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(50, *cell, dtype=dtype, generator=generator)[7:]
    picked = torch.randint(len(table), (count,), generator=generator)
    with threads(2):
        assert torch.equal(reference.gathered(table, picked), table[picked])


@pytest.mark.parametrize("limit", [1, 5, 4097, 1 << 40, 1 << 62])
@pytest.mark.parametrize("count", [1, 2, 40, 5000])
def test_sums_are_the_same_with_and_without_kernels(dtype, limit, count, monkeypatch):
    chance = np.random.default_rng(0)
    picked = torch.from_numpy(chance.choice(chance.integers(limit, size=count), count))
    values = torch.from_numpy(chance.normal(size=(count, 3))).to(dtype)
    distinct, sums = reference.summed(picked, values, limit)
    assert torch.equal(distinct, picked.unique())
    assert sums.data_ptr() != values.data_ptr()
    monkeypatch.setattr(reference, "tuned", {})
    assert all(map(torch.equal, (distinct, sums), reference.summed(picked, values, limit)))


def test_views_that_raw_memory_would_misread_go_through_torch(dtype):
    table, picked = torch.randn(6, 4, dtype=dtype), torch.tensor([3, 0, 3, 1, 2, 2])
    for view in table.t(), table[:1].expand(6, 4), torch._neg_view(table):
        assert torch.equal(reference.gathered(view, picked[::2]), view[picked[::2]])
        assert torch.equal(reference.gathered(view, picked), view[picked])


def test_a_tracer_sees_the_gathering(dtype):
    table, picked = torch.randn(6, 4, dtype=dtype), torch.tensor([3, 0])
    traced = make_fx(lambda table, picked: reference.gathered(table, picked))(table, picked)
    assert torch.equal(traced(table, picked + 1), table[picked + 1])


@pytest.mark.parametrize("tick", [backend.tick, reference.tick])
def test_a_tick_ages_exactly_the_cells_of_its_spans(tick):
    clocks = torch.tensor([[4, 90, 0], [1, 7, 2]], dtype=torch.int32)
    spans = np.zeros((tables.FIELDS, 2), np.int64)
    spans[tables.CLOCK] = clocks[0, 2:].data_ptr(), clocks.data_ptr()
    spans[tables.COUNT], spans[tables.REPEAT] = (15, 5), 5
    assert tick(spans, clocks) == 8
    assert clocks.tolist() == [[5, 90, 1], [2, 8, 2]]
