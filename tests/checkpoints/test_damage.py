"""A load that fails changes nothing, whoever objects, and odd but sound checkpoints resume."""

import copy

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager, part
from tests.operations.support import fingerprint, refused
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of
from tests.regions.elementwise import OPTIMIZERS


class Derived(optim.Adam):
    pass


class Picky(optim.Adam):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.loaded = True
        raise KeyError("from another version")


class Around(optim.Optimizer):
    """It shares its groups with an optimizer inside, as SAM does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner = optim.SGD(self.param_groups, lr=lr)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.inner.param_groups = self.param_groups
        raise KeyError("from another version")


def trained(cls, steps, lr, wrap=OptimizerManager):
    params = make_params((4, 2), (3,))
    train([(optimizer := wrap(cls(params, lr=lr)), params)], steps)
    return optimizer, params


@pytest.mark.parametrize("cls", [Derived, Picky, Around])
def test_a_load_that_the_optimizers_own_code_rejects_changes_nothing(cls):
    saved = copy.deepcopy(trained(cls, 3, 0.5, lambda stock: stock)[0].state_dict())
    if cls is Derived:
        del saved["state"][1]["step"]
    (manager, params), (control, twins) = trained(cls, 1, 0.1), trained(cls, 1, 0.1)
    before, optimizer = fingerprint(manager), manager._team.tables[0].optimizer
    with pytest.raises(KeyError):
        manager.load_state_dict(saved)
    assert_same(fingerprint(manager), before, exact=True)
    assert not hasattr(optimizer, "loaded")
    train([(manager, params), (control, twins)], 2)
    assert_trained_alike(manager, params, control, twins, exact=True)


def test_a_hook_on_a_class_with_its_own_load_sees_the_loaded_manager():
    class Own(optim.Adam):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)

    (manager, _), seen = trained(Own, 1, 0.1), []
    hook = lambda _: seen.append(manager.group(0).options["lr"])  # noqa: E731
    manager._team.tables[0].optimizer.register_load_state_dict_post_hook(hook)
    for _ in range(2):
        manager.load_state_dict(trained(Own, 2, 0.5)[0].state_dict())
    assert seen == [0.5, 0.5]


@pytest.mark.parametrize("count", [-1, float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("cls", [optim.Adam, optim.NAdam, Derived])
def test_an_impossible_step_count_is_refused(cls, count):
    manager, _ = trained(cls, 1, 0.1)
    saved = trained(cls, 3, 0.5)[0].state_dict()
    saved["state"][1]["step"] = torch.tensor(float(count))
    with refused(manager, ValueError, "step count"):
        manager.load_state_dict(saved)


@pytest.mark.parametrize("spoil", [torch.Tensor.neg, torch.Tensor.char, torch.Tensor.float])
def test_clocks_that_a_kernel_would_misread_are_refused(spoil):
    manager, params = trained(optim.Adam, 1, 0.1)
    part(params[0])[1].sum().backward()
    manager.step()
    saved = manager.state_dict()
    grids = saved["optimgr"][1]["clocks"][0]
    grids["ticks"] = spoil(grids["ticks"])
    with refused(manager, ValueError, "int32"):
        manager.load_state_dict(saved)


def test_a_checkpoint_that_was_cast_is_refused_with_both_dtypes():
    manager, _ = trained(optim.Adam, 1, 0.1)
    saved = manager.state_dict()
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].bfloat16()
    with refused(manager, ValueError, "dtype bfloat16.* saved in float32"):
        manager.load_state_dict(saved)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_counts_that_an_old_torch_saved_as_numbers_resume(name):
    cls, options = OPTIMIZERS[name]
    stock = cls(twins := make_params((3,)), **options)
    train([(stock, twins)], 3)
    saved = copy.deepcopy(stock.state_dict())
    entry = saved["state"][0]
    entry.update({k: v.item() for k, v in entry.items() if not v.ndim})
    manager = OptimizerManager(cls(params := twins_of(twins), **options))
    manager.load_state_dict(saved)
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)


def test_a_load_drops_a_gradient_of_the_old_shape_as_sync_does():
    model, larger = nn.Linear(2, 4, bias=False), nn.Linear(2, 6, bias=False)
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    model.weight.sum().backward()
    model.weight.data = torch.ones(6, 2)
    manager.load_state_dict(OptimizerManager(optim.Adam(larger.parameters()), larger).state_dict())
    assert model.weight.grad is None


@pytest.mark.parametrize("name", ["NAdam", "RAdam", "Adamax", "Adadelta", "ASGD", "Rprop"])
def test_a_stock_entry_that_has_lost_any_key_is_refused(name):
    stock = getattr(optim, name)(params := make_params((3,)))
    train([(stock, params)], 1)
    manager = OptimizerManager(type(stock)(params))
    for key in stock.state[params[0]]:
        saved = copy.deepcopy(stock.state_dict())
        del saved["state"][0][key]
        with refused(manager, ValueError, "has no"):
            manager.load_state_dict(saved)
