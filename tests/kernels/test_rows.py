"""Rows are gathered and summed to the very bits that plain indexing and adding give."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from optimgr._kernels import reference
from optimgr._kernels.cpu.backend import NumbaBackend
from optimgr._kernels.tables import Lane
from optimgr._optimizers import known
from tests.operations.support import threads

MANY = reference._MANY_ROWS  # Fewer go through torch in any case.


@pytest.fixture(params=[torch.bfloat16, torch.float32, torch.float64], ids=str)
def dtype(request):
    NumbaBackend(known.ADAM).prepare(Lane(torch.device("cpu"), torch.float32), regional=True)
    assert reference.kernels is not None
    return request.param


@pytest.mark.parametrize("cell", [(), (1,), (3, 5), (16,), (200,)])
@pytest.mark.parametrize("count", [1, MANY, 2 * MANY + 17])
def test_gathering_equals_indexing(dtype, cell, count):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(50, *cell, dtype=dtype, generator=generator)[7:]
    picked = torch.randint(len(table), (count,), generator=generator)
    with threads(2):
        assert torch.equal(reference.gathered(table, picked), table[picked])


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("size", [0, 1, 50, 2**62])
@pytest.mark.usefixtures("dtype")
def test_one_index_out_of_range_is_found_wherever_it_lies(monkeypatch, size, compiled):
    if not compiled:
        monkeypatch.setattr(reference, "kernels", None)
    assert reference.are_within(torch.zeros(0, 3, dtype=torch.int64), size)
    for index in -(2**63), -size - 1, -1, 0, size - 1, size, 2**63 - 1:
        for place in 0, 17, 38:
            indices = torch.zeros(39, dtype=torch.int64)
            indices[place] = index
            assert reference.are_within(indices.view(3, 13).t(), size) == (0 <= index < size)


@pytest.mark.parametrize("limit", [1, 5, 4097, 1 << 40, 1 << 62])
@pytest.mark.parametrize("count", [1, 2, 40, 5000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_repeated_rows_are_summed_in_order_and_rounded_once(dtype, limit, count):
    chance = np.random.default_rng(0)
    picked = torch.from_numpy(chance.choice(chance.integers(limit, size=count), count))
    values = torch.from_numpy(chance.normal(size=(count, 3))).to(dtype)
    distinct, sums = reference.summed(picked, values, limit)
    expected, wide = {}, values.to(torch.promote_types(dtype, torch.float32)).numpy()
    for row, value in zip(picked.tolist(), wide, strict=True):
        expected[row] = expected.get(row, 0) + value
    assert distinct.tolist() == sorted(expected)
    assert torch.equal(
        sums, torch.tensor(np.stack([expected[r] for r in sorted(expected)])).to(dtype)
    )
    assert sums.data_ptr() != values.data_ptr()


def test_views_that_raw_memory_would_misread_go_through_torch(dtype):
    table, picked = torch.randn(6, 4, dtype=dtype), torch.tensor([3, 0, 3, 1, 2]).repeat(MANY)
    for view in table.t(), table[:1].expand(6, 4), torch._neg_view(table):
        assert torch.equal(reference.gathered(view, picked[::2]), view[picked[::2]])
        assert torch.equal(reference.gathered(view, picked), view[picked])


def test_a_tracer_sees_the_gathering(dtype):
    table, picked = torch.randn(6, 4, dtype=dtype), torch.tensor([3, 0]).repeat(MANY)
    traced = make_fx(lambda table, picked: reference.gathered(table, picked))(table, picked)
    assert torch.equal(traced(table, picked + 1), table[picked + 1])
