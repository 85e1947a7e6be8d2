"""Region steps through the manager, against a stock optimizer for every element."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import optimgr
from tests.gpu.cases import OPTIONS, managed, pair, params_on
from tests.oracle import assert_same, assert_trained_alike, make_params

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
    assert [name for name, _ in launches] == ["step_regions", "tick_regions"]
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


@pytest.mark.parametrize("shape", [(3, 515), (2, 130, 4)], ids=str)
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
    assert [name for name, _ in launches] == ["step_regions"]
    assert_trained_alike(*sides[0], *sides[1])


def test_repeats_of_a_bfloat16_row_are_summed_in_float32(device):
    table = nn.Parameter(torch.zeros(3, 2, dtype=torch.bfloat16, device=device))
    manager = managed(optim.SGD([table], lr=1))
    optimgr.part(table)[torch.ones(320, dtype=torch.int64, device=device)].sum().backward()
    manager.step()
    assert table[:, 0].tolist() == [0, -320, 0]


@pytest.mark.parametrize("row", [-1, 5])
def test_an_index_out_of_range_is_refused_before_anything_changes(device, row):
    params = params_on(device, (9, 2), (5, 2), (9, 2))
    manager, before = managed(optim.SGD(params)), [param.detach().clone() for param in params]
    for param in params:
        rows = [[row if param is params[1] else 0]]
        ones = torch.ones(1, 2, device=device)
        param.grad = torch.sparse_coo_tensor(rows, ones, param.shape, check_invariants=False)
    with pytest.raises(optimgr.OptimgrError, match=r"outside its shape, \(5, 2\)"):
        manager.step()
    assert all(map(torch.equal, params, before))
