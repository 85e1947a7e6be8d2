"""Growing, pruning and replacing with survivors."""

import copy

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager, part
from tests.oracle import assert_same, make_params
from tests.regions.elementwise import OPTIMIZERS
from tests.regions.test_steps import ROUTES, backward, build, step


def values(*shape):
    return make_params(shape, dtype=torch.float64, seed=5)[0].detach()


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(("name", "backend"), ROUTES)
def test_new_slices_are_fresh_or_inherit_and_survivors_go_on(name, backend, dim):
    manager, p, oracle = build(name, backend, shape=(3, 3))
    for number, parents in enumerate([[2, 0], None, [3, 0]]):
        step(manager, p, oracle, [...], number)
        new = values(*p.shape[:dim], 2, *p.shape[dim + 1 :])
        manager.grow(p, new, dim=dim, state_from=parents)
        oracle.grow(new, dim, parents)
        step(manager, p, oracle, [...], number)
        manager.prune(p, [-1, 0, 3, 2], dim=dim - 2)
        oracle.prune([-1, 0, 3, 2], dim)
        oracle.check(manager, p)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kind", ["dense", "restricted", "rows", "window", "sparse"])
def test_resizing_between_backward_and_step(kind, dim):
    manager, p, oracle = build("AdamW", shape=(4, 4), track_grads=True)
    step(manager, p, oracle, [...])
    index = {"dense": ..., "window": (slice(1, 4), slice(0, 3))}.get(kind, [0, 3])
    gradient, touched = backward(p, [index], 1), oracle.mask(index)
    if kind in ("dense", "restricted", "sparse"):
        p.grad = gradient.to_sparse(1) if kind == "sparse" else gradient.clone()
    if kind == "restricted":
        manager.restrict(p, index)
    new, keep = values(4, 4), torch.tensor([5, 3, 0, 2])
    manager.grow(p, new, dim=dim), oracle.grow(new, dim)
    manager.prune(p, keep, dim=dim), oracle.prune(keep, dim)
    manager.step()
    padded = (torch.cat([each, torch.zeros_like(each)], dim) for each in (gradient, touched))
    oracle.step(*(each.index_select(dim, keep) for each in padded))
    oracle.check(manager, p)


def test_another_backward_after_growing_touches_the_new_slices():
    manager, p, oracle = build("AdamW", shape=(2, 2))
    p.sum().backward()
    manager.grow(p, values(1, 2)), oracle.grow(values(1, 2))
    p.sum().backward()
    manager.step()
    oracle.step(torch.tensor([[2.0, 2], [2, 2], [1, 1]]).double(), oracle.mask(...))
    oracle.check(manager, p)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_from_one_row_to_none_and_back_while_an_old_loss_is_alive(name):
    manager, p, oracle = build(name, shape=(1, 2), track_grads=True)
    old_losses = []
    for resize, argument in [("grow", values(2, 2)), ("prune", []), ("grow", values(3, 2))] * 2:
        old_losses.append(loss := p.square().sum())
        loss.backward()
        assert p.grad.shape == p.shape
        oracle.step(p.grad, oracle.mask(...))
        manager.step(), manager.zero_grad()
        getattr(manager, resize)(p, argument), getattr(oracle, resize)(argument)
        oracle.check(manager, p)


@pytest.mark.parametrize(
    ("rows", "verb", "argument"), [(1, "grow", values(2, 2)), (2, "prune", [1, 0])]
)
def test_a_loss_from_before_the_resize_refuses_backward(rows, verb, argument):
    manager, p, _ = build("SGD", shape=(rows, 2))
    old_loss = p.sum()
    getattr(manager, verb)(p, argument)
    with pytest.raises(OptimgrError, match="computed before"):
        old_loss.backward()
    assert p.grad is None
    p.sum().backward()
    assert p.grad.shape == p.shape


def test_frozen_rows_follow_and_new_ones_train():
    manager, p, oracle = build("AdamW", shape=(3, 2))
    manager.freeze(p, index=...)
    manager.grow(p, values(2, 2)), oracle.grow(values(2, 2))
    manager.prune(p, [3, 0, 1, 4]), oracle.prune([3, 0, 1, 4])
    step(manager, p, oracle, [...], ignored=[1, 2])
    manager.freeze(p)
    manager.grow(p, values(1, 2))
    assert manager.is_frozen(p)


@pytest.mark.parametrize("dim", [0, 1])
def test_replace_with_survivors(dim):
    manager, old, oracle = build("NAdam", shape=(3, 3))
    step(manager, old, oracle, [[0, 2]])
    step(manager, old, oracle, [...])
    oracle.prune([2, 1], dim)
    oracle.grow(values(3, 3), dim)
    new = nn.Parameter(oracle.values)
    manager.replace(old, new, survivors=[2, 1], dim=dim)
    assert old not in manager
    step(manager, new, oracle, [...])


def test_replacing_a_layer_with_surviving_inputs_keeps_its_bias_state():
    old, new = nn.Linear(3, 2), nn.Linear(5, 2)
    manager = OptimizerManager(optim.Adam(old.parameters()))
    old(torch.randn(3)).sum().backward()
    manager.step()
    weight, bias = (manager.state[p]["exp_avg"].clone() for p in old.parameters())
    manager.replace(old, new, survivors=[2, 0], dim=1)
    assert_same(manager.state[new.bias]["exp_avg"], bias, exact=True)
    expected = torch.cat([weight[:, [2, 0]], torch.zeros(2, 3)], 1)
    assert_same(manager.state[new.weight]["exp_avg"], expected, exact=True)


def test_pruning_channels_leaves_the_network_that_one_would_build():
    def network(width):
        return nn.Sequential(
            nn.Conv2d(2, width, 3),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, width, 1, groups=width),
            nn.GroupNorm(1, width),
            nn.ConvTranspose2d(width, 2, 2, bias=False),
        ).to(memory_format=torch.channels_last)

    model, x, keep = network(5), torch.randn(2, 2, 6, 6), torch.tensor([4, 0, 2])
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    model(x).square().sum().backward()
    manager.step(), manager.zero_grad()
    expected = network(3)
    expected.load_state_dict({k: v[keep] if v.ndim else v for k, v in model.state_dict().items()})
    manager.prune(model, keep)
    assert repr(model) == repr(expected)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_same(model.eval()(x), expected.eval()(x))


def test_growing_updates_the_owners_and_leaves_siblings():
    model = nn.Sequential(nn.Embedding(4, 3, padding_idx=2), nn.BatchNorm1d(3), nn.Linear(3, 4))
    model[2].weight = model[0].weight
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    manager.grow("0.weight", torch.ones(2, 3))
    assert (model[0].num_embeddings, model[2].out_features, len(model[2].bias)) == (6, 6, 4)
    manager.prune("0.weight", [5, 2])
    assert model[0].padding_idx == 1
    model[1].running_var.fill_(7)
    manager.grow("1.weight", torch.ones(1))
    manager.grow("1.bias", torch.ones(1))
    assert (model[1].num_features, model[1].running_var.tolist()) == (4, [7, 7, 7, 1])


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.grow("weight", torch.ones(1, 2)),
        lambda m: m.grow("weight", torch.ones(3)),
        lambda m: m.grow("weight", [[1.0, 2.0, 3.0]]),
        lambda m: m.grow("weight", torch.ones(2, 3), state_from=[0]),
        lambda m: m.grow("weight", torch.ones(1, 3), state_from=[4]),
        lambda m: m.grow("*", torch.ones(1, 3)),
        lambda m: m.prune("*", torch.ones(3, dtype=torch.bool)),
        lambda m: m.prune("*", [0], dim=1),
        lambda m: m.prune("*", 2),
        lambda m: m.prune("*", [1, 0, 1, 1]),
        lambda m: m.prune("weight", torch.zeros(2, 2, dtype=torch.long)),
        lambda m: m.replace("weight", nn.Parameter(torch.ones(1, 3)), survivors=[0, 1]),
        lambda m: m.replace("weight", nn.Parameter(torch.ones(4, 2)), survivors=[0]),
    ],
)
def test_a_refused_resize_changes_nothing(call):
    model = nn.Linear(3, 4)
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    part(model.weight)[1:].sum().backward()
    manager.step()
    before = copy.deepcopy((model.state_dict(), dict(manager.state[model.weight])))
    with pytest.raises(OptimgrError):
        call(manager)
    assert_same((model.state_dict(), manager.state[model.weight]), before, exact=True)


def test_running_out_of_memory_in_a_resize_loses_nothing(monkeypatch):
    manager, p, oracle = build("AdamW", shape=(3, 2))
    step(manager, p, oracle, [[0, 1]])
    allocate = torch.empty_permuted
    for allowed in range(4):  # The clocks, two moments and the values.
        budget = iter(range(allowed))

        def scarce(*args, budget=budget, **kwargs):
            if next(budget, None) is None:
                raise torch.OutOfMemoryError
            return allocate(*args, **kwargs)

        monkeypatch.setattr(torch, "empty_permuted", scarce)
        with pytest.raises(torch.OutOfMemoryError):
            manager.grow(p, values(1, 2))
        step(manager, p, oracle, [...])


def test_prune_says_what_it_skips_but_not_what_follows_by_itself():
    model = nn.Sequential(nn.BatchNorm1d(4))
    model.register_buffer("visits", torch.zeros(4))
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    with pytest.warns(UserWarning, match="left 'visits' as"):
        manager.prune([model[0], model[0].running_mean, model.visits], [0, 2])
    assert (len(model[0].running_mean), len(model.visits)) == (2, 4)


def test_a_group_norm_takes_groups_that_divide_and_resumes_with_them():
    def build():
        model = nn.Sequential(nn.GroupNorm(4, 8))
        return model, OptimizerManager(optim.Adam(model.parameters()), model)

    (model, manager), (twin, resumed) = build(), build()
    with pytest.warns(UserWarning, match="GroupNorm.* takes 2"):
        manager.prune(model, torch.arange(6))
    for param in model.parameters():
        manager.grow(param, torch.ones(2))
    resumed.load_state_dict(manager.state_dict())
    twin.load_state_dict(model.state_dict())
    inputs = torch.arange(24.0).view(1, 8, 3).square()
    assert_same(twin(inputs), model(inputs), exact=True)


@pytest.mark.parametrize("had", ["frozen rows", "clocks", "neither"])
def test_a_swap_by_hand_warns_if_it_loses_something(had, recwarn):
    (old,), (new,) = make_params((4, 2)), make_params((5, 2))
    manager = OptimizerManager(optim.Adam([old]))
    (part(old)[1] if had == "clocks" else old).sum().backward()
    manager.step()
    manager.freeze(old, index=[0] if had == "frozen rows" else [])
    del manager.state[old]
    manager.param_groups[0]["params"] = [new]
    manager.stats()
    manager.step()
    assert ["step counts" in str(each.message) for each in recwarn] == [True] * (had != "neither")


def test_a_group_norm_takes_its_groups_again_when_they_divide_again():
    model = nn.Sequential(nn.GroupNorm(4, 16, affine=True))
    manager = OptimizerManager(optim.SGD(model.parameters()), model)
    with pytest.warns(UserWarning, match="so it takes 1"):
        manager.prune(model, list(range(13)))
    manager.grow("0.weight", torch.ones(3))
    assert model[0].num_groups == 4
