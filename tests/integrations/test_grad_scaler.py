"""The manager under `torch.amp.GradScaler`, against a stock optimizer under another."""

import pytest
import torch
from torch.amp import GradScaler

import optimgr
from optimgr import OptimizerManager
from tests.operations.support import OwnCode
from tests.oracle import assert_same, assert_trained_alike, make_params, twins_of

pytestmark = pytest.mark.filterwarnings("error")

OPTIMIZERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, lr=0.1),
    "fused AdamW": lambda params: torch.optim.AdamW(params, lr=0.1, fused=True),
    "fused SGD": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, fused=True),
    "fused Adagrad": lambda params: torch.optim.Adagrad(params, lr=0.1, fused=True),
    "NAdam": lambda params: torch.optim.NAdam(params, lr=0.1),
    "own code": lambda params: OwnCode(params, lr=0.1),
}


def make_scaler():
    return GradScaler("cpu", init_scale=1024.0, growth_interval=3)


def scaled_step(scaler, optimizer, params, *, overflow=False, unscale=False):
    loss = sum(p.sin().sum() for p in params) * (torch.inf if overflow else 1.0)
    scaler.scale(loss).backward()
    if unscale:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_and_skips_as_the_stock_optimizer_does(name, unscale, backend):
    params = make_params((4, 3), (5,))
    twins = twins_of(params)
    manager = OptimizerManager(OPTIMIZERS[name](params), backend=backend)
    stock, ours, theirs = OPTIMIZERS[name](twins), make_scaler(), make_scaler()
    for step in range(8):
        scaled_step(ours, manager, params, overflow=step in (1, 5), unscale=unscale)
        scaled_step(theirs, stock, twins, overflow=step in (1, 5), unscale=unscale)
        assert ours.state_dict() == theirs.state_dict()
    assert_trained_alike(manager, params, stock, twins, exact=backend == "torch")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_skipped_first_step_leaves_no_trace(name):
    params = make_params((4, 3))
    twins = twins_of(params)
    manager = OptimizerManager(OPTIMIZERS[name](params))
    scaled_step(make_scaler(), manager, params, overflow=True)
    assert_trained_alike(manager, params, OPTIMIZERS[name](twins), twins, exact=True)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "fused AdamW"])
def test_with_everything_frozen_a_step_does_nothing(name, unscale):
    params, (outsider,) = make_params((4, 3)), make_params((2,))
    twins, scaler = twins_of(params), make_scaler()
    manager = OptimizerManager(OPTIMIZERS[name](params), backend="torch")
    manager.freeze(params)
    for _ in range(2):
        scaled_step(scaler, manager, [*params, outsider], unscale=unscale)
    assert_same(params, twins, exact=True)
    assert scaler.get_scale() == 1024

    manager.thaw()
    stock = OPTIMIZERS[name](twins)
    scaled_step(scaler, manager, params)
    scaled_step(make_scaler(), stock, twins)
    assert_trained_alike(manager, params, stock, twins, exact=True)


def test_a_frozen_manager_does_not_hide_another_optimizers_overflow():
    frozen, busy = make_params((3,), (3,))
    manager, other = OptimizerManager(torch.optim.Adam([frozen])), torch.optim.Adam([busy])
    manager.freeze(frozen)
    scaler = make_scaler()
    scaler.scale((frozen * busy).sum() * torch.inf).backward()
    scaler.step(manager)
    scaler.step(other)
    scaler.update()
    assert scaler.get_scale() == 512
    assert not other.state


def test_the_gradient_of_a_part_is_unscaled_and_checked():
    (table,) = make_params((6, 2))
    expected = table.detach().clone()
    manager, scaler = OptimizerManager(torch.optim.SGD([table], lr=0.5)), make_scaler()
    for factor in torch.inf, 1.0:
        scaler.scale(optimgr.part(table)[1:3].sum() * factor).backward()
        scaler.step(manager)
        scaler.update()
        manager.zero_grad()
    expected[1:3] -= 0.5
    assert_same(table, expected, exact=True)
    assert scaler.get_scale() == 512
