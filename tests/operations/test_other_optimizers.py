"""LBFGS, subclasses and third-party optimizers."""

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.operations.support import Net, Solos, batch, refused, state_of, tracked_and_not
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of


def descend(model, optimizer, steps=2):
    def closure():
        optimizer.zero_grad()
        loss = (model(batch()) - 1).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure) for _ in range(steps)]


def lbfgs(model, cls=optim.LBFGS):
    return cls(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")


@tracked_and_not
def test_lbfgs_trains_resets_and_compacts_bit_for_bit(track):
    model, twin = Net(), Net()
    manager = OptimizerManager(lbfgs(model), model, track_grads=track)
    for _ in range(2):
        stock = lbfgs(twin)
        for _ in range(2):
            assert_same(descend(model, manager), descend(twin, stock), exact=True)
            manager.compact()
        assert_trained_alike(manager, model.parameters(), stock, twin.parameters(), exact=True)
        manager.reset_state()


def test_lbfgs_retrains_from_a_snapshot():
    model = Net()
    manager = OptimizerManager(lbfgs(model), model)
    descend(model, manager, 1)
    snapshot, losses = manager.snapshot(), descend(model, manager)
    for _ in range(2):
        manager.restore(snapshot)
        assert_same(descend(model, manager), losses, exact=True)


class OwnLBFGS(optim.LBFGS):
    pass


CHANGES = {
    "add": lambda m: m.add(make_params((2,))),
    "add_param_group": lambda m: m.add_param_group({"params": make_params((2,))}),
    "remove": lambda m: m.remove("head"),
    "remove_group": lambda m: m.remove_group(0),
    "replace": lambda m: m.replace("head", nn.Linear(6, 2)),
    "move": lambda m: m.move("head", lr=0.5),
    "freeze": lambda m: m.freeze("body"),
    "freeze_except": lambda m: m.freeze_except("head"),
    "thaw": lambda m: m.thaw(make_params((2,))),
    "reset_state": lambda m: m.reset_state("head"),
    "step": lambda m: m.step(lambda: 0.0, only="head"),
}


@pytest.mark.parametrize("cls", [optim.LBFGS, OwnLBFGS])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_lbfgs_refuses_changes_of_membership_and_freezing(cls, change):
    model = Net()
    manager = OptimizerManager(lbfgs(model, cls), model)
    descend(model, manager, 1)
    with refused(manager, RuntimeError, "LBFGS", model):
        change(manager)


def test_lbfgs_refuses_to_follow_surgery():
    model = Net()
    manager = OptimizerManager(lbfgs(model), model)
    model.head = nn.Linear(6, 2)
    with refused(manager, RuntimeError, "LBFGS", model):
        manager.sync()


class Clamped(optim.AdamW):
    """Its arithmetic is not its parent's, so no kernel may stand in for it."""

    @torch.no_grad()
    def step(self, closure=None):
        loss = super().step(closure)
        for group in self.param_groups:
            for param in (p for p in group["params"] if p.grad is not None):
                param.clamp_(-0.5, 0.5)
        return loss


class Signum(optim.Optimizer):
    """State that is nested and not all tensors, a count in its groups, and no closure."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for param in (p for p in group["params"] if p.grad is not None):
                state = self.state[param]
                state["age"] = state.get("age", 0) + 1
                state["recent"] = [*state.get("recent", [])[-1:], param.grad.clone()]
                param -= group["lr"] * sum(state["recent"]).sign() / state["age"]


@pytest.mark.parametrize("make", [Clamped, Signum])
@tracked_and_not
def test_the_verbs_work_through_an_unknown_optimizers_own_code(make, track):
    a, b, c, d = make_params(*[(3, 2)] * 4)
    manager, solos = OptimizerManager(make([a, b, c]), track_grads=track), Solos(make, [a, b, c])
    solos.train(manager)
    snapshot, saved = manager.snapshot(a), state_of(manager, [a])
    manager.freeze(b)
    manager.reset_state(c)
    manager.add(d, lr=0.1)
    manager.compact()
    solos.start([c])
    solos.start([d], lr=0.1)
    solos.train(manager)
    manager.thaw()
    solos.train(manager, touching=[b])
    manager.restore(snapshot)
    assert_same(state_of(manager, [a]), saved, exact=True)
    assert [(share.backend, share.tensors) for share in manager.stats().backends] == [("torch", 4)]


@tracked_and_not
def test_what_an_optimizer_writes_in_its_groups_stays(track):
    params = make_params((2,), (2,))
    twins = twins_of(params)
    manager, stock = OptimizerManager(Signum(params), track_grads=track), Signum(twins)
    train([(manager, params[:1]), (stock, twins[:1])], 3)
    manager.step()
    stock.step()
    assert manager.param_groups[0]["calls"] == stock.param_groups[0]["calls"] == 4


def test_hooks_on_a_subclass_fire_as_often_as_without_a_manager():
    optim.AdamW(make_params((1,)))  # From now on the parent's step fires hooks too.
    counts = []
    for wrap in (OptimizerManager, lambda optimizer: optimizer):
        params, calls = make_params((2,)), []
        optimizer = wrap(Clamped(params))
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        train([(optimizer, params)], 1)
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_a_step_patched_onto_the_instance_is_not_bypassed():
    params, calls = make_params((2,)), []
    optimizer = optim.NAdam(params)
    step = optimizer.step
    optimizer.step = lambda *args: (calls.append(1), step(*args))[1]
    train([(OptimizerManager(optimizer, backend="torch"), params)], 1)
    assert calls == [1]


def test_a_subclass_may_set_up_new_groups_itself():
    class Tagged(optim.SGD):
        def add_param_group(self, param_group):
            super().add_param_group(param_group)
            self.param_groups[-1]["width"] = len(self.param_groups[-1]["params"])

    manager = OptimizerManager(Tagged(make_params((1,))))
    manager.add_param_group({"params": make_params((1,), (1,))})
    assert manager.add(make_params((1,), (1,), (1,)), lr=0.5).options["width"] == 3
    assert [group["width"] for group in manager.param_groups] == [1, 2, 3]


def test_modes_of_the_wrapped_optimizer_are_reachable_only_if_it_has_them():
    class Modal(optim.SGD):
        def train(self):
            return "training"

    assert OptimizerManager(Modal(make_params((1,)))).train() == "training"
    assert not hasattr(OptimizerManager(optim.SGD(make_params((1,)))), "eval")
