"""Optimizers around optimizers, against the same wrapper without a manager."""

import copy
from collections import defaultdict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager
from tests.checkpoints.runs import through_file
from tests.invariants import violations
from tests.oracle import assert_same

ROWS = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


class Anchored(optim.Optimizer):
    """It never runs `Optimizer.__init__`, and has state beside that of its inner optimizer."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = defaultdict(dict)

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure()
        moving = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        for p in moving:
            self.state[p].setdefault("anchor", p.clone())
        self.inner.step()
        for p in moving:
            p.lerp_(self.state[p]["anchor"], 0.1)


class SavingOnlyTheInner(Anchored):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)
        self.param_groups = self.inner.param_groups


class Delegating(optim.Optimizer):
    """It has a list of its own, of the same groups."""

    def __init__(self, params, cls=optim.Adam):
        super().__init__(params, {"lr": 0.05})
        self.parts = [cls(self.param_groups, lr=0.05)]
        self.defaults.update(self.parts[0].defaults)

    def step(self, closure=None):
        return self.parts[0].step(closure)


def of_pytorch_optimizer(name, *args, **options):
    import pytorch_optimizer

    return getattr(pytorch_optimizer, name)(*args, **options)


def of_timm(params):
    from timm.optim import Lookahead

    return Lookahead(optim.Adam(params, 0.05), k=2)


def schedule_free(params):
    (wrapper := of_pytorch_optimizer("ScheduleFreeWrapper", optim.RMSprop(params))).train()
    return wrapper


OURS = {
    "anchored": lambda p: Anchored(optim.Adam(p, 0.05)),
    "saving the inner": lambda p: SavingOnlyTheInner(optim.Adam(p, 0.05)),
    "delegating": Delegating,
    "eager inner": lambda p: Anchored(optim.Adagrad(p, 0.05, initial_accumulator_value=0.5)),
    "two deep": lambda p: Anchored(Delegating(p)),
}
THEIRS = {
    "timm": of_timm,
    "lookahead": lambda p: of_pytorch_optimizer("Lookahead", optim.Adam(p, 0.05), k=2),
    "sam": lambda p: of_pytorch_optimizer("SAM", p, optim.Adam, lr=0.05),
    "wsam": lambda p: of_pytorch_optimizer("WSAM", nn.Identity(), p, optim.Adam, lr=0.05),
    "orthograd": lambda p: of_pytorch_optimizer("OrthoGrad", optim.Adam(p, 0.05)),
    "pcgrad": lambda p: of_pytorch_optimizer("PCGrad", optim.Adam(p, 0.05)),
    "schedule free": schedule_free,
}
each_wrapper = pytest.mark.parametrize(
    "build",
    [
        *(pytest.param(build, id=name) for name, build in OURS.items()),
        *(pytest.param(b, id=name, marks=pytest.mark.ecosystem) for name, b in THEIRS.items()),
    ],
)


class Run:
    def __init__(self, build, *, managed=True, layers=2):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
        self.optimizer = self.stepper = build(list(self.model[:layers].parameters()))
        if managed:
            self.manager = self.stepper = OptimizerManager(self.optimizer, self.model)

    def loss(self):
        self.model.zero_grad()
        (loss := self.model(ROWS).square().mean()).backward()
        return loss

    def train(self, steps=4):
        for _ in range(steps):
            self.loss()
            self.stepper.step(self.loss)
        return self

    def assert_goes_on_like(self, other):
        assert_same(self.train().model.state_dict(), other.train().model.state_dict(), exact=True)
        assert violations(self.manager) == []


@each_wrapper
def test_wrapping_and_unwrapping_change_nothing(build):
    (run := Run(build)).assert_goes_on_like(stock := Run(build, managed=False))
    assert run.manager.step_counts("0.bias") == 4
    run.stepper = run.manager.unwrap()
    assert_same(run.train().model.state_dict(), stock.train().model.state_dict(), exact=True)


@each_wrapper
def test_a_reset_is_as_a_newly_built_wrapper(build):
    run, stock = Run(build).train(), Run(build, managed=False).train()
    run.manager.reset_state()
    stock.stepper = build(list(stock.model.parameters()))
    run.assert_goes_on_like(stock)


@each_wrapper
@pytest.mark.parametrize("options", [{}, {"lr": 0.01}])
def test_an_added_layer_trains_as_if_it_had_been_there(build, options):
    run, stock = Run(build, layers=1), Run(build, managed=False)
    run.manager.add("1", **options)
    if options:
        groups = [{"params": list(layer.parameters())} for layer in stock.model]
        stock.stepper = build([groups[0], groups[1] | options])
    run.assert_goes_on_like(stock)


@each_wrapper
def test_removed_and_dropped_state_is_gone_from_all(build):
    run = Run(build).train()
    before = run.manager.stats().live_bytes
    assert before >= 23 * 4 * 2
    run.manager.freeze("1", state="drop")
    assert run.manager.stats().live_bytes < before
    run.manager.load_state_dict(run.manager.state_dict())
    run.manager.remove(run.model)
    inner = run.manager._team.tables[0].nest.inner.values()
    assert not any(each.state for each in (run.optimizer, *inner))


@each_wrapper
@pytest.mark.parametrize("way", ["snapshot", "replace", "surgery", "move"])
def test_state_that_is_kept_is_kept_in_all(build, way):
    run, stock = Run(build).train(), Run(build, managed=False).train()
    if way == "snapshot":
        snapshot = run.manager.snapshot()
        run.train().manager.restore(snapshot)
    elif way == "replace":
        old, run.model[0] = run.model[0], copy.deepcopy(run.model[0])
        run.manager.replace(old, run.model[0], keep_state=True)
    elif way == "surgery":
        with run.manager.surgery():
            run.model[0] = copy.deepcopy(run.model[0])
    else:
        run.manager.move(run.model, group="other")
        run.manager.remove_group(0)
    run.assert_goes_on_like(stock)


@each_wrapper
@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_has_all_of_the_state(build, distributed, tmp_path):
    run, resumed = Run(build, layers=1).train(), Run(build, layers=1)
    run.manager.add("1", group="late", lr=0.01)
    resumed.model.load_state_dict(run.train(3).model.state_dict())
    if distributed:
        dcp.save({"optimizer": run.manager}, checkpoint_id=tmp_path)
        dcp.load({"optimizer": resumed.manager}, checkpoint_id=tmp_path)
    else:
        resumed.manager.load_state_dict(through_file(run.manager.state_dict()))
    for each in run, resumed:
        each.manager.group("late").options["lr"] = 0.02
    resumed.assert_goes_on_like(run)


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.parametrize("managed", [True, False])
def test_checkpoints_pass_between_a_manager_and_the_bare_wrapper(name, managed):
    source, resumed = Run(THEIRS[name], managed=managed), Run(THEIRS[name], managed=not managed)
    resumed.model.load_state_dict(source.train(3).model.state_dict())
    resumed.stepper.load_state_dict(through_file(source.stepper.state_dict()))
    assert_same(resumed.train().model.state_dict(), source.train().model.state_dict(), exact=True)


def test_a_cast_reaches_the_inner_optimizer():
    run = Run(OURS["anchored"]).train()
    run.model.double().zero_grad()
    run.manager.step(lambda: run.model(ROWS.double()).sum().backward())
    assert run.optimizer.inner.state[run.model[0].bias]["exp_avg"].dtype is torch.float64


def test_what_the_inner_optimizer_would_miss_is_refused():
    run = Run(OURS["anchored"]).train()
    with pytest.raises(OptimgrError, match="steps another optimizer"):
        run.manager.prune("1", [0])
    run.manager.reset_state(warmup=2)
    with pytest.raises(OptimgrError, match="warm-up"):
        run.optimizer.inner.step()

    def apart(params):
        (outer := Delegating(params)).parts = [optim.Adam(params)]
        return outer

    with pytest.raises(OptimgrError, match="would miss this change"):
        Run(apart, layers=1).manager.add("1")
