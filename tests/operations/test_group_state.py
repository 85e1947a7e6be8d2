"""What an optimizer's step writes in its groups' dicts is state."""

import pickle
import threading

import numpy as np
import pytest
import torch
from torch import optim

from optimgr import OptimizerManager
from tests.oracle import assert_same, make_params, train, twins_of


class Adapting(optim.Optimizer):
    """A count among its defaults, and a tensor that it makes itself and changes in place."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "k": 0})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            group["k"] += 1
            size = group.setdefault("size", torch.ones(())).mul_(1.5)
            for p in (p for p in group["params"] if p.grad is not None):
                total = self.state[p].setdefault("total", torch.zeros_like(p)).add_(p.grad)
                p.sub_(total * size, alpha=group["lr"] / group["k"])
        return loss


def assert_goes_on_as_new(manager, params, lr=0.1):
    train([(manager, params), (Adapting(twins := twins_of(params), lr), twins)], 2)
    assert_same(params, twins)


@pytest.mark.parametrize("how", ["manager", "optimizer", "before wrapping", "loaded", "pickled"])
def test_a_reset_starts_it_afresh(how):
    optimizer = Adapting(params := make_params((3,), (2,)))
    train([(optimizer, params)], 2 * (how == "before wrapping"))
    manager = OptimizerManager(optimizer)
    train([(optimizer if how == "optimizer" else manager, params)], 3)
    if how == "loaded":
        saved, manager = manager.state_dict(), OptimizerManager(Adapting(params))
        manager.load_state_dict(saved)
    elif how == "pickled":
        manager, params = pickle.loads(pickle.dumps((manager, params)))
    manager.reset_state()
    assert_goes_on_as_new(manager, params)


def test_only_whole_groups_are_reset_and_only_in_what_the_step_wrote():
    a, b, c = params = make_params((3,), (2,), (2,))
    manager = OptimizerManager(Adapting([{"params": [a, b]}, {"params": [c]}]))
    train([(manager, params)], 2)
    manager.step(lambda: manager.param_groups[1].update(lr=0.3))
    manager.reset_state([a, c])
    assert [(group["k"], group["lr"]) for group in manager.param_groups] == [(3, 0.1), (0, 0.3)]
    assert_goes_on_as_new(manager, [c], lr=0.3)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_snapshot_brings_it_back(steps):
    params = make_params((3,))
    manager, stock = OptimizerManager(Adapting(params)), Adapting(twins := twins_of(params))
    train([(manager, params), (stock, twins)], steps)
    snapshot = manager.snapshot()
    for _ in range(2):
        train([(manager, params)], 3)
        manager.restore(snapshot)
    train([(manager, params), (stock, twins)], 2)
    assert_same(params, twins)


@pytest.mark.parametrize("by", ["pre-hook", "post-hook", "patch"])
@pytest.mark.parametrize("directly", [False, True])
def test_what_a_hook_or_a_patch_writes_is_no_state(by, directly):
    optimizer = Adapting(params := make_params((3,)), lr=1.0)
    step = optimizer.step

    def halve(*_):
        optimizer.param_groups[0]["lr"] /= 2

    if by == "post-hook":
        optimizer.register_step_post_hook(halve)
    manager = OptimizerManager(optimizer)
    if by == "pre-hook":
        optimizer.register_step_pre_hook(halve)
    elif by == "patch":
        optimizer.step = lambda: (step(), halve())
    train([(optimizer if directly else manager, params)], 2)
    manager.reset_state()
    assert optimizer.param_groups[0]["lr"] == 0.25


class Untidy(Adapting):
    def step(self, closure=None):
        for group in self.param_groups:
            group.setdefault("counts", np.zeros(2))[0] += 1
            group.setdefault("itself", group)
        return super().step(closure)


def test_a_group_may_hold_arrays_and_itself():
    manager = OptimizerManager(Untidy(params := make_params((3,))))
    train([(manager, params)], 2)
    assert manager.param_groups[0]["counts"][0] == 2
    manager.reset_state()
    assert "counts" not in manager.param_groups[0]


def test_a_snapshot_takes_an_option_that_cannot_be_copied():
    params, lock = make_params((3,)), threading.Lock()
    manager = OptimizerManager(Adapting([{"params": params, "lock": lock}]))
    snapshot = manager.snapshot()
    train([(manager, params)], 2)
    manager.restore(snapshot)
    assert (manager.param_groups[0]["k"], manager.param_groups[0]["lock"]) == (0, lock)
