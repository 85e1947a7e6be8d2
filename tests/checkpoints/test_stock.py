"""Dicts going between a manager and torch's own optimizers."""

import copy

import pytest
import torch
from torch import optim

from optimgr import OptimgrError, OptimizerManager
from tests.checkpoints.runs import ELEMENTWISE, LAYERS, Net, Run, through_file
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of

every_class = pytest.mark.parametrize("build", ELEMENTWISE.values(), ids=ELEMENTWISE)


def two_groups(build, params):
    return build([{"params": params[:1]}, {"params": params[1:], "lr": 0.02}], lr=0.01)


@every_class
def test_a_stock_dict_loads_by_position(build):
    params = make_params((3, 2), (4,), (4,))
    stock = two_groups(build, params)
    train([(stock, params)], 2)
    twins = twins_of(params)
    manager = OptimizerManager(two_groups(build, twins), backend="torch")
    manager.group(1).options["lr"] = 1.0
    manager.load_state_dict(stock.state_dict())
    train([(stock, params), (manager, twins)], 2)
    assert_trained_alike(manager, twins, stock, params, exact=True)


@every_class
def test_a_stock_optimizer_loads_a_managers_dict(build):
    params = make_params((3, 2), (4,), (4,))
    manager = OptimizerManager(build(params, lr=0.01))
    manager.move(params[1:], lr=0.02)
    train([(manager, params)], 2)
    twins = twins_of(params)
    stock = two_groups(build, twins)
    stock.load_state_dict(through_file(manager.state_dict()))
    assert_trained_alike(manager, params, stock, twins, exact=True)
    train([(stock, twins), (manager, params)], 2)
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize("prefix", ["", "module._orig_mod"])
def test_a_stock_dict_loads_by_its_names(prefix):
    model, twin = Net(), Net(reversed(LAYERS))
    stock = optim.Adam(model.named_parameters(prefix))
    train([(stock, list(model.parameters()))], 2)
    manager = OptimizerManager(optim.Adam(twin.body.parameters()), twin)
    manager.load_state_dict(stock.state_dict())
    for name, param in model.named_parameters():
        assert_same(manager.state[twin.get_parameter(name)], stock.state[param], exact=True)


@pytest.mark.parametrize("cls", [optim.Adam, optim.Adafactor, optim.Muon])
def test_the_shapes_in_a_stock_dict_are_checked(cls):
    params = make_params((3, 2), (4, 5))
    stock = cls(params)
    train([(stock, params)], 1)
    OptimizerManager(cls(params)).load_state_dict(stock.state_dict())
    with pytest.raises(OptimgrError, match=r"'param0' \(its .* has shape"):
        OptimizerManager(cls(params[::-1])).load_state_dict(stock.state_dict())


def test_a_stock_dict_with_other_groups_needs_vouching_for():
    params = make_params(2, 2, 2)
    saved, manager = (
        two_groups(optim.Adam, params).state_dict(),
        OptimizerManager(optim.Adam(params)),
    )
    with pytest.raises(OptimgrError, match="by_position=True"):
        manager.load_state_dict(saved)
    manager.load_state_dict(saved, by_position=True)
    assert [(g.name, len(g.params)) for g in manager.groups] == [("group0", 1), ("group1", 2)]


def test_options_that_an_older_torch_lacked_are_filled_in():
    params = make_params(2)
    saved, manager = optim.AdamW(params).state_dict(), OptimizerManager(optim.AdamW(params))
    expected = copy.copy(manager.param_groups[0])
    del saved["param_groups"][0]["decoupled_weight_decay"]
    manager.load_state_dict(saved)
    assert manager.param_groups == [expected]


def test_metadata_that_a_stock_optimizer_carried_along_is_ignored():
    source, carrier, run = Run().train(), Run(), Run()
    source.manager.freeze("norm")
    stock = carrier.manager.unwrap()
    stock.load_state_dict(source.manager.state_dict())
    train([(stock, stock.param_groups[0]["params"])], 1)
    run.manager.load_state_dict(stock.state_dict())
    assert not run.manager.is_frozen("norm")
    assert "optimgr" not in run.manager.param_groups[0]
    assert "optimgr" not in OptimizerManager(stock).param_groups[0]


def test_the_wrapped_optimizer_loads_a_managers_dict_as_torch_does():
    source, run = Run().train(), Run()
    run.optimizer.load_state_dict(source.manager.state_dict())
    assert run.manager.param_groups is run.optimizer.param_groups
    assert "optimgr" not in run.optimizer.state_dict()["param_groups"][0]
    assert_same(run.facts()["state"], source.facts()["state"], exact=True)


@pytest.mark.filterwarnings("error")
def test_the_wrapped_optimizer_warns_that_it_loses_clocks():
    run = Run().train(before_step=lambda manager: manager.restrict("table", torch.tensor([1])))
    saved = run.manager.state_dict()
    run.manager.load_state_dict(saved)
    with pytest.warns(UserWarning, match="by row or element"):
        run.optimizer.load_state_dict(saved)
