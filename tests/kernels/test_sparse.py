"""Sparse gradients: torch's own sparse steps through the kernels, and indices that are wrong."""

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager, part
from optimgr._kernels.cpu.jobs import SLAB
from tests.kernels.only import kernels_only
from tests.operations.support import state_of, threads
from tests.oracle import assert_same, assert_trained_alike, make_params, twins_of
from tests.regions.by_age import bits, sparse

STOCK = {
    "SGD": (optim.SGD, {"lr": 0.05}),
    "Adagrad": (optim.Adagrad, {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    "SparseAdam": (optim.SparseAdam, {"lr": 0.05, "betas": (0.8, 0.7), "eps": 0.01}),
}
stock_steps = pytest.mark.parametrize(("cls", "options"), STOCK.values(), ids=STOCK)
# torch's own sparse Adagrad says that it does not check its indices.
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def random_sparse(like, count, generator, depth=1):
    indices = [torch.randint(size, (count,), generator=generator) for size in like.shape[:depth]]
    values = torch.randint(-20, 20, (count, *like.shape[depth:]), generator=generator) / 8
    return sparse(torch.stack(indices), values.to(like.dtype), like.shape)


@stock_steps
@pytest.mark.parametrize("count", [1, 2], ids=["one thread", "two threads"])
@pytest.mark.parametrize("coalesced", [False, True], ids=["uncoalesced", "coalesced"])
def test_many_tables_step_as_under_stock(cls, options, coalesced, count):
    def make(params):
        groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.02, "maximize": True}]
        return cls(groups, **options)

    shapes = [(3, 16), (900,), (2 * SLAB // 3, 3), (SLAB // 16, 48), (3, SLAB + 5), (40, 5, 2)]
    params = make_params(*shapes * 2, dtype=torch.float64)
    if cls is not optim.Adagrad:
        params += make_params(*shapes)
    twins, generator = twins_of(params), torch.Generator().manual_seed(0)
    manager, stock = OptimizerManager(make(params)), make(twins)
    for step in range(5):
        untouched = []
        for i, (p, twin) in enumerate(zip(params, twins, strict=True)):
            depth = 1 + (p.ndim == 3 and step % 2)
            grad = random_sparse(p, [2, len(p) // 20 + 1, 2 * len(p)][step % 3], generator, depth)
            rest = torch.ones(p.shape, dtype=torch.bool)
            if (step + i) % 4:  # So that tables differ in age.
                p.grad, twin.grad = grad.coalesce() if coalesced else grad, grad.clone()
                rest[tuple(grad._indices())] = False
            untouched.append((rest, bits(p)[rest]))
        with threads(count), kernels_only():
            manager.step()
        stock.step(), stock.zero_grad(), manager.zero_grad()
        assert_trained_alike(manager, params, stock, twins)
        for p, (rest, before) in zip(params, untouched, strict=True):
            assert torch.equal(bits(p)[rest], before)
    assert manager.stats().live_bytes == sum(
        value.nbytes for entry in stock.state.values() for k, value in entry.items() if k != "step"
    )
    assert [type(manager.state[p].get("step")) for p in params] == [
        type(stock.state[twin].get("step")) for twin in twins
    ]


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_table_may_have_a_dense_gradient_in_one_step_and_a_sparse_one_in_the_next(name):
    (cls, options), params = STOCK[name], make_params((9, 3), (4,), dtype=torch.float64)
    twins, generator = twins_of(params), torch.Generator().manual_seed(0)
    manager, stock = OptimizerManager(cls(params, **options)), cls(twins, **options)
    for step in range(6):
        for i, (p, twin) in enumerate(zip(params, twins, strict=True)):
            grad = random_sparse(p, 5, generator)
            p.grad = twin.grad = grad.to_dense() if (step + i) % 3 else grad
        with kernels_only():
            manager.step()
        stock.step()
    assert_trained_alike(manager, params, stock, twins)


@stock_steps
def test_a_gradient_without_entries_counts_as_a_step_as_under_stock(cls, options):
    twins = twins_of(params := make_params((9, 3), dtype=torch.float64))
    manager, stock = OptimizerManager(cls(params, **options)), cls(twins, **options)
    for count in 0, 4, 0, 4:
        params[0].grad = twins[0].grad = random_sparse(params[0], count, torch.Generator())
        manager.step(), stock.step()
        assert_trained_alike(manager, params, stock, twins)


@stock_steps
def test_a_plain_optimizer_goes_on_from_sparse_steps_of_the_kernels(cls, options):
    model = nn.EmbeddingBag(30, 4, sparse=True, dtype=torch.float64)
    twin = nn.EmbeddingBag.from_pretrained(model.weight.detach().clone(), False, sparse=True)
    ours = OptimizerManager(cls(model.parameters(), **options))
    stock = cls(twin.parameters(), **options)
    for step, ids in enumerate(torch.arange(72).view(6, 4, 3) * 7 % 29):
        ours = ours.unwrap() if step == 3 else ours
        for table, optimizer in (model, ours), (twin, stock):
            (table(ids).sin().sum() + table(ids[:2]).sum()).backward()
            with kernels_only():
                optimizer.step()
            optimizer.zero_grad()
    assert_trained_alike(ours, [model.weight], stock, [twin.weight])


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("shape", [(), (3, 2)], ids=str)
def test_a_sparse_gradient_without_sparse_dimensions_is_a_whole_one(shape, backend):
    twins = twins_of(params := make_params(shape, dtype=torch.float64))
    manager, stock = OptimizerManager(optim.Adam(params), backend=backend), optim.Adam(twins)
    values = make_params((2, *shape), dtype=torch.float64, seed=1)[0].detach()
    params[0].grad = sparse(torch.zeros(0, 2, dtype=torch.int64), values, shape)
    twins[0].grad = values.sum(0)
    manager.step(), stock.step()
    assert_trained_alike(manager, params, stock, twins)


def with_deep_clocks(manager, p):
    part(p)[:2, 1].sum().backward()
    manager.step()
    manager.zero_grad()


def restricted(index):
    return lambda manager, p: manager.restrict(p, index)


ADAM, SMALL = (optim.Adam, {}), (6, 4)
PATHS = {
    **{f"stock {name}": (made, SMALL, None) for name, made in STOCK.items()},
    "stock momentum": ((optim.SGD, {"momentum": 0.9}), SMALL, None),
    "by row": (ADAM, SMALL, None),
    "restricted by a mask": (ADAM, SMALL, restricted(torch.arange(6) < 3)),
    "restricted by rows": (ADAM, SMALL, restricted([0, 1])),
    "frozen rows": (ADAM, SMALL, lambda manager, p: manager.freeze(p, index=[0])),
    "frozen cells": (ADAM, SMALL, lambda manager, p: manager.freeze(p, index=(0, 1))),
    "deep clocks": (ADAM, SMALL, with_deep_clocks),
    "wide rows": (ADAM, (6, SLAB + 1), None),
    "wide cells": (ADAM, (6, 4, SLAB + 1), with_deep_clocks),
}


def assert_refused(manager, params, call):
    before = state_of(manager, params)
    with pytest.raises(OptimgrError, match=r"'?table'?.* outside its shape"):
        call()
    assert_same(state_of(manager, params), before, exact=True)


# Times four, 2 ** 62 wraps round to row 0.
@pytest.mark.parametrize("wrong", [6, -1, 2**62])
@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("path", PATHS)
def test_an_index_out_of_range_is_refused_and_nothing_changes(path, backend, wrong):
    (cls, options), shape, prepare = PATHS[path]
    params = make_params(SMALL, shape, SMALL, dtype=torch.float64)
    model = nn.ParameterDict(dict(zip(["first", "table", "last"], params, strict=True)))
    manager = OptimizerManager(cls(params, **options), model, backend=backend)
    if prepare:
        prepare(manager, model.table)

    def give(rows):
        for p in params:
            picked = torch.tensor([rows if p is model.table else [0, 2, 1]])
            p.grad = sparse(picked, torch.ones(3, *p.shape[1:], dtype=p.dtype), p.shape)

    give([1, wrong, 2])
    if cls is not optim.SparseAdam:
        model.first.grad = torch.ones_like(model.first)
    assert_refused(manager, params, manager.step)
    assert_refused(manager, params, lambda: manager.clip_grad_norm_(1.0))
    give([1, 5, 2])
    before = twins_of(params)
    manager.step()
    assert not any(torch.equal(p[1], old[1]) for p, old in zip(params, before, strict=True))


@pytest.mark.parametrize("wrong", [(0, 4), (1, -1), (6, 0)], ids=str)
@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adam])
def test_each_dimension_of_an_index_is_checked(cls, backend, wrong):
    model = nn.ParameterDict({"table": make_params(SMALL, dtype=torch.float64)[0]})
    manager = OptimizerManager(cls(model.parameters()), model, backend=backend)
    model.table.grad = sparse(torch.tensor([(2, 2), wrong]).t(), torch.ones(2).double(), SMALL)
    assert_refused(manager, [model.table], manager.step)


@pytest.mark.parametrize(("momentum", "dtype"), [(0.9, torch.float32), (0, torch.complex64)])
def test_a_sparse_step_that_is_left_to_torch_loads_no_kernel(momentum, dtype):
    (p,) = make_params((9, 4), dtype=dtype)
    manager = OptimizerManager(optim.SGD([p], lr=0.1, momentum=momentum))
    p.grad = random_sparse(p, 3, torch.Generator().manual_seed(0))
    expected = p.detach() - 0.1 * p.grad.to_dense()
    manager.step()
    assert_same(p, expected)
    assert not manager._team.stores[0].backends.loaded
