"""Optimizers whose state is unlike Adam's, and hooks."""

import pytest
import torch
from torch import optim

from optimgr import OptimgrError, OptimizerManager
from tests.checkpoints.runs import Run, assert_go_on_alike, through_file
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of


class Nested(optim.Optimizer):
    """It keeps a float32 master copy in nested state, and a count that is no parameter's."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["count"] = count = self.state.get("count", 0) + 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(kept={0: p.float().clone()}, history=[], mode="plain")
                state["history"].append(p.grad.norm())
                state["kept"][0] -= self.rate(group) * p.grad / count / len(state["history"])
                p.copy_(state["kept"][0])

    def rate(self, group):
        return group["lr"]


class WithExtras(Nested):
    """It also saves an attribute, under a key of its own."""

    decay = 1.0

    def rate(self, group):
        self.decay *= 0.99
        return group["lr"] * self.decay

    def state_dict(self):
        return {**super().state_dict(), "decay": self.decay}

    def load_state_dict(self, saved):
        self.decay = saved.pop("decay")
        super().load_state_dict(saved)


third_party = pytest.mark.parametrize("cls", [Nested, WithExtras])


@third_party
def test_a_third_party_run_resumes(cls):
    run = Run(cls).upheave()
    assert_go_on_alike(Run(cls).load(run.save()), run)


@third_party
def test_a_master_copy_keeps_its_precision(cls):
    params = make_params((3, 2), dtype=torch.bfloat16)
    manager = OptimizerManager(cls(params))
    train([(manager, params)], 2)
    twins = twins_of(params)
    resumed = OptimizerManager(cls(twins))
    resumed.load_state_dict(through_file(manager.state_dict()))
    train([(manager, params), (resumed, twins)], 2)
    assert_trained_alike(resumed, twins, manager, params, exact=True)


def test_state_that_is_no_parameters_cannot_get_lost():
    saved = Run(WithExtras).train().manager.state_dict()
    for lossy in (
        {key: held for key, held in saved.items() if key != "decay"},
        {**saved, "state": {key: held for key, held in saved["state"].items() if key != "count"}},
    ):
        with pytest.raises(OptimgrError, match=r"'decay'|'count'"):
            Run(WithExtras).manager.load_state_dict(lossy)


def minimise(optimizer, params):
    def closure():
        optimizer.zero_grad()
        loss = sum(((p - i) ** 4).sum() for i, p in enumerate(params))
        loss.backward()
        return loss

    optimizer.step(closure)


def test_lbfgs_resumes_with_its_parameters_in_another_order():
    params = make_params((3,), (2, 2))
    manager = OptimizerManager(optim.LBFGS(zip("ab", params, strict=True), lr=0.1, max_iter=3))
    minimise(manager, params)
    twins = twins_of(params)
    resumed = OptimizerManager(optim.LBFGS(zip("ba", twins[::-1], strict=True)))
    resumed.load_state_dict(through_file(manager.state_dict()))
    minimise(manager, params)
    minimise(resumed, twins)
    assert_same(twins, params, exact=True)


@pytest.mark.parametrize("wrap", [OptimizerManager, lambda optimizer: optimizer])
def test_lbfgs_loads_all_or_nothing(wrap):
    params = make_params(3, 2)
    source = wrap(optim.LBFGS(params, lr=0.1, max_iter=3))
    minimise(source, params)
    manager = OptimizerManager(optim.LBFGS(make_params(3, 4)))
    with pytest.raises(OptimgrError, match="shape"):
        manager.load_state_dict(source.state_dict(), strict=False)


@pytest.mark.parametrize("cls", [optim.Adam, WithExtras])
def test_hooks_on_both_objects_run_once(cls):
    run, calls = Run(cls).train(), []
    for label, owner in (("manager", run.manager), ("optimizer", run.optimizer)):
        for kind in ("state_dict", "load_state_dict"):
            for moment in ("pre", "post"):
                getattr(owner, f"register_{kind}_{moment}_hook")(
                    lambda who, *_, call=(label, kind, moment, owner): calls.append((call, who))
                )
    run.manager.load_state_dict(run.manager.state_dict())
    assert all(call[3] is who for call, who in calls)
    nesting = [("manager", "pre"), ("optimizer", "pre"), ("optimizer", "post"), ("manager", "post")]
    assert [(call[0], call[2]) for call, _ in calls] == nesting * 2


def test_hooks_can_replace_the_dict():
    source, run = Run().upheave(), Run()
    source.manager.register_state_dict_post_hook(lambda _, saved: {"inside": saved})
    run.manager.register_load_state_dict_pre_hook(lambda _, saved: saved["inside"])
    assert_go_on_alike(run.load(source.save()), source)
