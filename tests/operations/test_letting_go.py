"""What the manager no longer needs, nothing of its making keeps alive."""

import gc
import weakref

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager
from tests.operations.support import Net, OwnCode, fit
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


@pytest.mark.parametrize("on_manager", [False, True], ids=["on the optimizer", "on the manager"])
@pytest.mark.parametrize("cls", [optim.Adam, optim.NAdam, OwnCode])
def test_dropping_everything_frees_the_weights_without_the_collector(cls, on_manager):
    def run():
        model = Net()
        manager = OptimizerManager(optimizer := cls(model.parameters()), model, track_grads=True)
        manager.attach(optim.lr_scheduler.StepLR(manager if on_manager else optimizer, 1))
        manager.register_step_post_hook(lambda *_: None)
        fit(model, manager, 3)
        manager.freeze("body")
        manager.freeze("head.weight", index=[0])
        manager.load_state_dict(manager.state_dict())
        assert manager.group(0) is manager.groups[0]
        return [weakref.ref(p) for p in model.parameters()]

    run()  # Compiling leaves frames in cycles.
    gc.disable()
    try:
        assert [weight() for weight in run()] == [None] * 6
    finally:
        gc.enable()


def test_an_optimizer_that_outlives_its_manager_is_still_kept_right():
    (p,) = make_params((3,))
    OptimizerManager(optimizer := optim.Adam([p])).freeze(p, index=[0])
    gc.collect()
    with pytest.raises(OptimgrError, match="frozen region"):
        optimizer.step()
