"""Weights that torch has renamed, layers that have no shape yet, and Fabric's wrapper."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize, prune

from optimgr import OptimgrError, OptimizerManager, match_shapes
from tests.invariants import violations
from tests.oracle import assert_same, train

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
ONE_FOR_ONE = {
    "mask": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "bounded": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "spectral": parametrizations.spectral_norm,
    "old spectral": nn.utils.spectral_norm,
}
REWRITINGS = ONE_FOR_ONE | {"norm": parametrizations.weight_norm, "old norm": nn.utils.weight_norm}


def managed(how=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    if how:
        REWRITINGS[how](model[0])
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    train([(manager, list(model.parameters()))], 2)
    return model, manager


@pytest.mark.parametrize("target", ["0.weight", "[0].weight", "0.w*t", "*0.weight"])
@pytest.mark.parametrize("how", REWRITINGS)
def test_the_old_name_finds_the_weight(how, target):
    model, manager = managed(how)
    manager.freeze(target)
    training = [name for name, p in model.named_parameters() if p.requires_grad]
    assert training == ["0.bias", "1.weight", "1.bias"]


def test_a_name_that_only_looks_rewritten_is_not():
    model = nn.ParameterDict({name: torch.ones(1) for name in ("weight_g", "weight_v", "x_orig")})
    manager = OptimizerManager(optim.SGD(model.parameters()), model)
    for target in "weight", "*t", "x":
        with pytest.raises(OptimgrError, match="matches no"):
            manager.freeze(target)


@pytest.mark.parametrize("how", ONE_FOR_ONE)
@pytest.mark.parametrize("at_save", [True, False])
def test_a_checkpoint_finds_it_under_either_name(how, at_save):
    (_, source), (model, manager) = (
        managed(how if at_save else None),
        managed(None if at_save else how),
    )
    source.freeze("0.weight")
    manager.reset_state()
    manager.load_state_dict(source.state_dict())
    assert (manager.is_frozen("0.weight"), manager.step_counts("0.weight")) == (True, 2)
    assert manager.stats().tensors == len(list(model.parameters()))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("how", REWRITINGS)
def test_pruning_cuts_masks_and_vectors_and_sets_the_size(how, dim):
    (model, manager), keep = managed(how), torch.tensor([3, 0, 1])
    layer = model[0]
    layer(torch.ones(4))
    expected = layer.weight.detach().index_select(dim, keep)
    manager.prune("0" if dim == 0 else "0.weight", keep, dim=dim)
    assert (layer.out_features, layer.in_features) == layer.weight.shape == expected.shape
    layer(torch.ones(layer.in_features)).sum().backward()
    if "spectral" in how or (dim == 1 and "norm" in how):  # What is left is normalised anew.
        assert layer.weight.sign().equal(expected.sign())
    else:
        assert_same(layer.weight, expected)
    manager.step()
    fresh, _ = managed(how)
    match_shapes(fresh, model.state_dict())
    assert (fresh[0].out_features, fresh[0].in_features) == expected.shape


def test_grown_rows_are_not_masked():
    model, manager = managed("mask")
    manager.grow({"0.weight": torch.ones(1, 4), "0.bias": torch.zeros(1)})
    assert model[0](torch.ones(4))[-1] == 4


def test_what_a_parametrization_keeps_and_cannot_follow_is_named():
    model, _ = managed()
    parametrizations.orthogonal(model[0])
    with pytest.warns(UserWarning, match="base.*left as it was"):
        OptimizerManager(optim.SGD(model.parameters()), model).prune("0", [0, 1, 2, 3])


def test_match_shapes_after_wrapping_leaves_the_manager_usable():
    model, manager = managed()
    match_shapes(model, nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)).state_dict())
    assert list(manager.state_dict()["state"]) == [3]
    train([(manager, list(model.parameters()))], 1)


def lazy():
    torch.manual_seed(0)
    return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(1))


def run(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.step(lambda: model(torch.eye(4)).square().sum().backward())
    return model.state_dict()


@pytest.mark.parametrize("options", [{}, {"track_grads": True}, {"backend": "torch"}])
def test_lazy_layers_take_their_shapes_in_the_first_step(options):
    stock = lazy()
    stock[2].weight.requires_grad = stock[2].bias.requires_grad = False
    expected, model = run(stock, optim.SGD(stock.parameters(), 0.1, 0.9)), lazy()
    manager = OptimizerManager(optim.SGD(model.parameters(), 0.1, 0.9), model, **options)
    manager.freeze(model)
    manager.thaw(["0", "1"], group="body")
    manager.reset_state()
    manager.load_state_dict(saved := manager.state_dict())
    assert (manager.sync().replaced, manager.stats().tensors) == ((), 6)
    assert_same(run(model, manager), expected)
    assert (manager.sync().replaced, violations(manager)) == ((), [])
    manager.load_state_dict(saved)
    assert not manager.state


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.snapshot(),
        lambda m: m.freeze("0", index=0),
        lambda m: m.reset_state("0", index=0),
        lambda m: m.grow("0.bias", torch.ones(1)),
        lambda m: m.prune("0", [0]),
        lambda m: m.step_counts("0.bias"),
    ],
)
def test_what_needs_a_shape_is_refused_until_then(call):
    manager = OptimizerManager(optim.Adam((model := lazy()).parameters()), model)
    with pytest.raises(OptimgrError, match="no shape yet"):
        call(manager)


def test_under_fabric_names_are_those_of_the_state_dict_and_its_own_still_work():
    from lightning import Fabric

    model, source = managed()
    wrapped = Fabric(accelerator="cpu").setup_module(twin := copy.deepcopy(model))
    manager, saved = OptimizerManager(optim.Adam(twin.parameters()), wrapped), source.state_dict()
    manager.load_state_dict(saved)
    manager.freeze(["0.weight", "_forward_module.0.bias", "*.1.bias"])
    assert [p.requires_grad for p in twin.parameters()] == [False, False, True, False]
    names = saved["optimgr"][1]["names"]
    names[:] = [f"_forward_module.{name}" for name in names]
    manager.load_state_dict(saved)
    assert manager.state_dict()["optimgr"][1]["names"] == list(wrapped.state_dict())
