"""`backend="triton"` on CPU tensors, under TRITON_INTERPRET=1."""

import os

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager, part
from optimgr._kernels.gpu.backend import TritonBackend
from optimgr._kernels.tables import Lane
from optimgr._optimizers import known
from tests.gpu.cases import managed, pair
from tests.oracle import assert_trained_alike, make_params, train, twins_of

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter"
)


def test_tensors_and_regions_train_and_compact():
    sides = []
    for backend in ("triton", "torch"):
        params = make_params((5, 3), 7, (4, 4))
        manager = OptimizerManager(optim.NAdam(params, lr=0.1), backend=backend)
        train([(manager, params)], 2)
        manager.remove(params.pop(1))
        manager.compact()
        for rows in ([0, 3, 0], [3]):
            part(params[0])[rows].square().sum().backward()
            train([(manager, params[1:])], 1)
        sides += manager, params
    assert_trained_alike(*sides)


def test_bfloat16_rounds_to_nearest():
    ours, theirs = pair(optim.SGD, make_params(512, dtype=torch.bfloat16), lr=0.25)
    train([ours, theirs], 2)
    assert_trained_alike(*ours, *theirs, exact=True)


@pytest.mark.parametrize("row", [-1, 5])
def test_an_index_out_of_range_is_refused_by_name(row):
    model = nn.ParameterList(make_params((9, 2), (5, 2), (9, 2)))
    manager, before = managed(optim.SGD(model), model=model), twins_of(model)
    for param in model:
        rows = [[row if param is model[1] else 0]]
        param.grad = torch.sparse_coo_tensor(
            rows, torch.ones(1, 2), param.shape, check_invariants=False
        )
    with pytest.raises(OptimgrError, match=r"'1'.*outside its shape, \(5, 2\)"):
        manager.step()
    assert all(map(torch.equal, model, before))


def test_it_never_follows_the_addresses_of_a_device():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        TritonBackend(known.ADAM).prepare(
            Lane(torch.device("cuda:0"), torch.float32), regional=False
        )
