"""A warm-up against stock torch's steps, shortened by hand."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager, part
from tests.oracle import assert_same, assert_trained_alike, give_gradients, make_params, twins_of
from tests.regions.elementwise import OPTIMIZERS

ALL = {**OPTIMIZERS, "Muon": (optim.Muon, {}), "Adafactor": (optim.Adafactor, {})}


def shortened(stock, twins, paces, step=None):
    before = [twin.detach().clone() for twin in twins]
    (step or stock.step)()
    for twin, old, pace in zip(twins, before, paces, strict=True):
        if pace < 1:
            twin.data = old + (twin.data - old) * pace
    stock.zero_grad()


def pair(name="Adam", backend="auto", shapes=((4, 3),) * 3):
    cls, options = ALL[name]
    twins = twins_of(params := make_params(*shapes, dtype=torch.float64))
    model = nn.ParameterList(params)
    manager = OptimizerManager(cls(params, **options), model, backend=backend)
    return manager, params, cls(twins, **options), twins


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", ALL)
def test_each_tensor_moves_its_share_and_state_is_as_without(name, backend):
    manager, params, stock, twins = pair(name, backend)
    options = [{**group, "params": None} for group in manager.param_groups]
    manager.thaw("0", warmup=4)
    manager.reset_state("1", warmup=2)
    for k in range(1, 7):
        give_gradients(params, twins, seed=k)
        manager.step()
        manager.zero_grad()
        shortened(stock, twins, [k / 4, k / 2, 1])
        assert_trained_alike(manager, params, stock, twins)
    assert [{**group, "params": None} for group in manager.param_groups] == options


def test_tensors_without_a_warmup_get_the_same_bits_in_the_same_kernel():
    (manager, params, *_), (control, others, *_) = pair(), pair()
    manager.thaw("0", warmup=4)
    give_gradients(params, others, seed=0)
    manager.step()
    control.step()
    assert_trained_alike(manager, params[1:], control, others[1:], exact=True)
    assert manager.stats().backends == control.stats().backends


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["Adagrad", "ASGD"])
def test_a_step_of_some_rows_is_shortened_and_leaves_the_rest_alone(name, sparse, backend):
    manager, (p, *_), stock, (twin, *_) = pair(name, backend)
    p.data[3] = twin.data[3] = torch.inf
    manager.thaw(p, warmup=3)
    rows = nn.Parameter(twin.data[:2].clone())
    stock = type(stock)([rows], **ALL[name][1])
    for k in range(1, 5):
        index = torch.tensor([0, 1])
        picked = nn.functional.embedding(index, p, sparse=True) if sparse else part(p)[index]
        picked.square().sum().backward()
        rows.square().sum().backward()
        manager.step()
        manager.zero_grad()
        shortened(stock, [rows], [k / 3])
        assert_same(p[:2], rows)
    assert_same(p[2:], twin[2:], exact=True)


def test_only_steps_that_a_tensor_takes_count():
    manager, params, stock, twins = pair()
    manager.thaw("0", warmup=2)
    give_gradients(params[1:], twins[1:], seed=0)
    manager.step()
    shortened(stock, twins, [1, 1, 1])
    manager.zero_grad()
    give_gradients(params[:1], twins[:1], seed=1)
    manager.step(only="1")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(params[1].sum() * torch.inf).backward()
    scaler.step(manager)
    manager.zero_grad()
    give_gradients(params[:1], seed=1)
    manager.step()
    shortened(stock, twins, [0.5, 1, 1])
    assert_trained_alike(manager, params, stock, twins)


def test_an_optimizer_that_runs_the_closure_itself_is_shortened_too():
    (p,), (twin,) = make_params((3,)), make_params((3,))
    manager, stock = OptimizerManager(optim.LBFGS([p], max_iter=2)), optim.LBFGS([twin], max_iter=2)
    manager.reset_state(warmup=2)

    def closure(x):
        x.grad = None
        (loss := (x - 1).pow(4).sum()).backward()
        return loss

    for k in 1, 2, 3:
        manager.step(lambda: closure(p))
        shortened(stock, [twin], [k / 2], lambda: stock.step(lambda: closure(twin)))
        assert_same(p, twin)


@pytest.mark.parametrize("verb", ["add", "replace"])
def test_newcomers_warm_up_without_a_group_of_their_own(verb):
    (old, new) = make_params((2,), (2,))
    manager, before = OptimizerManager(optim.SGD([old], lr=1)), new.detach().clone()
    manager.add(new, warmup=4) if verb == "add" else manager.replace(old, new, warmup=4)
    new.grad = torch.ones(2)
    manager.step()
    assert_same(new, before - 0.25)
    assert len(manager.param_groups) == 1


@pytest.mark.parametrize("way", ["checkpoint", "pickle", "snapshot"])
def test_a_resume_from_its_middle_is_bit_equal(way, tmp_path):
    manager, params, *_ = pair()
    manager.thaw("0", warmup=5)

    def go_on(manager, steps):
        for seed in range(steps):
            give_gradients(tensors := manager.param_groups[0]["params"], seed=seed)
            manager.step()
            manager.zero_grad()
        return copy.deepcopy(tensors)

    values = go_on(manager, 2)
    torch.save(manager.state_dict(), tmp_path / "saved.pt")
    pickled, snapshot, expected = pickle.dumps(manager), manager.snapshot(), go_on(manager, 4)
    if way == "checkpoint":
        manager, params, *_ = pair()
        torch._foreach_copy_([p.data for p in params], [p.data for p in values])
        manager.load_state_dict(torch.load(tmp_path / "saved.pt", weights_only=True))
    elif way == "pickle":
        manager = pickle.loads(pickled)
    else:
        manager.restore(snapshot)
    assert_same(go_on(manager, 4), expected, exact=True)


@pytest.mark.parametrize("warmup", [0, -1, 1.5, True, "3", float("nan"), float("inf")])
@pytest.mark.parametrize("verb", ["add", "thaw", "reset_state"])
def test_what_is_no_positive_whole_number_is_refused(verb, warmup):
    manager, *_ = pair()
    with pytest.raises(OptimgrError, match="positive whole number"):
        getattr(manager, verb)("0", warmup=warmup)


@pytest.mark.parametrize("verb", ["thaw", "reset_state"])
def test_it_is_refused_with_an_index(verb):
    with pytest.raises(OptimgrError, match="whole tensors"):
        getattr(pair()[0], verb)("0", index=0, warmup=2)


def test_what_would_lose_it_is_refused():
    manager = OptimizerManager(optimizer := optim.Adam(make_params((2,))))
    manager.reset_state(warmup=2)
    for call in optimizer.step, manager.unwrap:
        with pytest.raises(OptimgrError, match="warm-up under way"):
            call()
    assert manager.unwrap(force=True) is optimizer


def test_an_option_of_that_name_keeps_its_meaning():
    class Warm(optim.Optimizer):
        def __init__(self, params, lr=0.1, warmup=0):
            super().__init__(params, {"lr": lr, "warmup": warmup})

    old, new = make_params((2,), (2,))
    assert OptimizerManager(Warm([old])).add(new, warmup=0.5).options["warmup"] == 0.5
