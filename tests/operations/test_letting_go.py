"""What the manager no longer needs, nothing of its making keeps alive."""

import gc
import weakref

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.oracle import make_params


def test_a_dropped_manager_and_its_parameters_are_freed_with_gradients_pending():
    survivor, other = params = make_params((2,), (2,))
    manager = OptimizerManager(optim.AdamW(params), track_grads=True)
    (survivor.sum() + other.sum()).backward()
    manager.restrict(survivor, 0)
    watched = weakref.ref(other)
    del manager, params, other
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("verb", ["thaw", "remove"])
def test_a_held_layer_without_parameters_goes_with_the_module_around_it(verb):
    block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False))
    model = nn.Sequential(block, nn.Linear(3, 1))
    manager = OptimizerManager(optim.AdamW(model.parameters()), model)
    manager.freeze("0")
    getattr(manager, verb)("1")
    assert not model.train()[0][1].training
    getattr(manager, verb)(block.parameters())
    model(torch.randn(4, 3))
    assert block[1].num_batches_tracked == 1
