"""Region steps through the manager, against a stock optimizer for every element."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

import optimgr
from optimgr._kernels.gpu import listing
from tests.gpu.cases import OPTIONS, managed, pair, params_on
from tests.oracle import assert_same, assert_trained_alike, make_params, twins_of

INDICES = {
    "rows": [[0, 3], [3, 1, 2], slice(1, 2), [3]],
    "windows": [(slice(0, 3), slice(1, 4)), (slice(2, 4), slice(0, 2)), ..., (2, slice(1, 5, 2))],
}


@pytest.mark.parametrize(("kind", "dtype"), [("rows", torch.complex64), ("windows", torch.float32)])
@pytest.mark.parametrize("cls", OPTIONS)
def test_each_element_steps_only_when_touched(device, launches, cls, kind, dtype):
    (param,), options = params_on(device, (4, 5), dtype=dtype), {"lr": 0.02, **OPTIONS[cls][1]}
    cells = [nn.Parameter(value.clone()) for value in param.detach().cpu().flatten()]
    manager, stock = managed(cls([param], **options)), cls(cells, **options)
    for seed, index in enumerate(INDICES[kind]):
        touched = torch.arange(20).view(4, 5)[index]
        grad = make_params(touched.shape, dtype=dtype, seed=seed)[0].detach()
        optimgr.part(param)[index].backward(grad.to(device, copy=True))
        for cell, value in zip(touched.flatten().tolist(), grad.flatten(), strict=True):
            cells[cell].grad = value
        launches.clear()
        for optimizer in (manager, stock):
            optimizer.step()
            optimizer.zero_grad()
    listed = ["list_rows", "sum_stretches"] if kind == "rows" else []
    assert [name for name, _ in launches] == [*listed, "step_regions", "tick_regions"]
    assert_same(param.cpu().flatten(), torch.stack(cells))
    oldest = max((stock.state[cell] for cell in cells), key=lambda state: state.get("step", 0))
    for key, value in oldest.items():
        if not manager.state[param][key].ndim:
            assert_same(manager.state[param][key].cpu(), value)
            continue
        planes = [stock.state[cell][key] for cell in cells]
        assert_same(manager.state[param][key].cpu().flatten(), torch.stack(planes))


def rows_twice(manager, param, rng):
    optimgr.part(param)[rng.integers(0, 40, 60).tolist()].square().sum().backward()


def overlapping_windows(manager, param, rng):
    for top, left in rng.integers(0, 20, (3, 2)).tolist():
        optimgr.part(param)[top : top + 20 : 2, left : left + 7].square().sum().backward()


def visible_rows(manager, param, rng):
    param.square().sum().backward()
    manager.restrict(param, torch.from_numpy(rng.random(40) < 0.5).to(param.device))


def everything(manager, param, rng):
    param.square().sum().backward()


@pytest.mark.parametrize(
    ("cls", "frozen", "touch"),
    [
        *(
            (optim.ASGD, True, t)
            for t in (rows_twice, overlapping_windows, visible_rows, everything)
        ),
        (optim.NAdam, False, rows_twice),
        (optim.Rprop, True, overlapping_windows),
        (optim.Rprop, True, everything),
    ],
)
def test_many_blocks_and_tensors_agree_with_the_optimizers_own_code(device, cls, touch, frozen):
    sides = []
    for backend in ("triton", "torch"):
        params, rng = params_on(device, (40, 27), (40, 30)), np.random.default_rng(0)
        manager = optimgr.OptimizerManager(cls(params, lr=0.02, **OPTIONS[cls][1]), backend=backend)
        for step in range(4):
            if frozen and step in (0, 2):
                mask = torch.from_numpy(rng.random((40, 27)) < 0.3).to(device)
                manager.thaw(params[0], index=...)
                manager.freeze(params[0], index=mask)
            for param in params:
                touch(manager, param, rng)
            manager.step()
            manager.zero_grad()
        sides += manager, params
    assert {share.backend for share in sides[0].stats().backends} == {"triton"}
    assert_trained_alike(*sides)


@pytest.mark.parametrize("shape", [(9, 131), (3, 515), (2, 130, 4)], ids=str)
@pytest.mark.parametrize("cls", [optim.Adam, optim.NAdam, optim.Rprop])
def test_columns_that_are_reset_agree_with_the_optimizers_own_code(device, cls, shape):
    sides = []
    for backend in ("triton", "torch"):
        (param,) = params = params_on(device, shape)
        manager = optimgr.OptimizerManager(cls(params, lr=0.02, **OPTIONS[cls][1]), backend=backend)
        for step in range(4):
            param.square().sum().backward()
            manager.step()
            manager.zero_grad()
            manager.reset_state(param, index=(slice(None), [step, 100 + step]))
        sides += manager, params
    assert_trained_alike(*sides)


@pytest.mark.parametrize("cls", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_sparse_tables_step_as_in_torch_and_in_one_launch(device, launches, cls):
    sides = pair(cls, params_on(device, (9, 4), (5, 3), (7, 4)), lr=0.1)
    for ids in ([4, 0, 4, 4], [1, 4]):
        launches.clear()
        for optimizer, params in sides:
            for param in params:
                rows = torch.tensor(ids, device=param.device)
                nn.functional.embedding(rows, param, sparse=True).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [name for name, _ in launches] == ["list_rows", "sum_stretches", "step_regions"]
    assert_trained_alike(*sides[0], *sides[1])


def by_part(table, rows):
    return optimgr.part(table)[rows]


def by_sparse_embedding(table, rows):
    return nn.functional.embedding(rows, table, sparse=True)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("look_up", [by_part, by_sparse_embedding])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_repeated_row_is_summed_in_float32(device, dtype, look_up, backend):
    table = nn.Parameter(torch.zeros(4, 1, dtype=dtype, device=device))
    manager = optimgr.OptimizerManager(optim.Adam([table], betas=(0.5, 0.999)), backend=backend)
    look_up(table, torch.ones(4096, dtype=torch.int64, device=device)).sum().backward()
    assert manager.clip_grad_norm_(float("inf"), "inf").item() == 4096
    manager.step()
    assert manager.state[table]["exp_avg"][:, 0].tolist() == [0, 2048, 0, 0]


@pytest.mark.parametrize("width", [1, 4])
def test_repeats_add_up_wherever_they_lie_among_the_stretches(device, width):
    params = [nn.Parameter(torch.zeros(7, width, device=device)) for _ in range(2)]
    manager, rng, expected = managed(optim.SGD(params, lr=1)), np.random.default_rng(0), []
    for param, repeats in zip(
        params, ([1, 63, 64, 0, 65, 200, 3], [128, 0, 2, 0, 0, 0, 126]), strict=True
    ):
        rows = torch.from_numpy(rng.permutation(np.arange(7).repeat(repeats)))
        values = torch.from_numpy(rng.integers(1, 9, (len(rows), width))).float()
        optimgr.part(param)[rows.to(device)].backward(values.to(device))
        expected.append(-torch.zeros(7, width).index_add_(0, rows, values))
    manager.step()
    assert_same([param.cpu() for param in params], expected, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("index", [[3, 0, 3], slice(1, 3)], ids=str)
def test_an_address_changes_no_bit_of_a_region_step_and_none_beside_it(device, dtype, index):
    memory = torch.full((2, 48), 7.0, dtype=dtype, device=device)
    (values,) = params_on(device, (4, 8), dtype=dtype)
    params = [
        nn.Parameter(memory[i, 8 + i :][:32].view(4, 8).copy_(values.detach())) for i in (0, 1)
    ]
    manager = managed(optim.AdamW(params, lr=0.1, eps=0.01))
    for _ in range(2):
        for param in params:
            optimgr.part(param)[index].square().sum().backward()
        manager.step()
        manager.zero_grad()
    assert not torch.equal(params[0], values)
    assert_trained_alike(manager, params[1:], manager, params[:1], exact=True)
    assert (memory == 7).sum() == 2 * 16


simulated = pytest.mark.cuda(only_on="simulated")  # A failed assertion ends a real device's work.


@simulated
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adam])
@pytest.mark.parametrize("row", [-1, 5, 1 << 40])
def test_a_sparse_index_out_of_range_fails_before_anything_changes(device, row, cls, backend):
    params = params_on(device, (9, 2), (5, 2), (9, 2))
    manager, before = optimgr.OptimizerManager(cls(params), backend=backend), twins_of(params)
    for param in params:
        rows = [[row if param is params[1] else 0]]
        ones = torch.ones(1, 2, device=device)
        param.grad = torch.sparse_coo_tensor(rows, ones, param.shape, check_invariants=False)
    with pytest.raises(IndexError):
        manager.step()
    assert all(map(torch.equal, params, before))


@simulated
def test_no_kernel_is_given_a_row_out_of_range_even_if_the_assertion_is_late(device, monkeypatch):
    monkeypatch.setattr(listing, "assert_within", lambda *args: None)
    memory = torch.zeros(12, 2, device=device)
    param, ones = nn.Parameter(memory[4:8]), torch.ones(2, 2, device=device)
    param.grad = torch.sparse_coo_tensor([[-1, 4]], ones, param.shape, check_invariants=False)
    managed(optim.SGD([param])).step()
    assert not memory[:4].any()
    assert not memory[8:].any()


@simulated
@pytest.mark.parametrize("row", [-6, 5])
def test_an_index_on_the_device_fails_as_torchs_own_unless_the_call_may_wait(device, row):
    (param,), rows = params_on(device, (5, 5)), torch.tensor([0, row], device=device)
    manager = managed(optim.Adam([param]))
    for index in (rows, (rows * 0, rows), (slice(None), rows)):
        for call in (
            param.__getitem__,
            optimgr.part(param).__getitem__,
            partial(manager.restrict, param),
        ):
            with pytest.raises(IndexError, match=f"index {row} is out of bounds"):
                call(index)
        with pytest.raises(optimgr.OptimgrError, match=f"index {row} is out of range"):
            manager.freeze(param, index=index)
    with pytest.raises(optimgr.OptimgrError, match=f"index {row} is out of range"):
        optimgr.part(param)[rows.cpu()]
