"""The 8-bit and 4-bit state of torchao and bitsandbytes, against the same optimizer alone."""

import copy

import pytest
import torch
from torch import nn

import optimgr
from tests.checkpoints.runs import through_file
from tests.oracle import assert_same

pytestmark = pytest.mark.ecosystem
WIDTH = 64  # They quantise the state of 4,096 values or more.


@pytest.fixture(params=["torchao.AdamW8bit", "torchao.AdamW4bit", "bitsandbytes.AdamW8bit"])
def cls(request, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    package, name = request.param.split(".")
    return getattr(__import__(f"{package}.optim").optim, name)


class Run:
    def __init__(self, cls, *, managed=True, dtype=torch.float32):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).to(dtype)
        self.stepper = cls(self.model.parameters(), lr=0.01)
        if managed:
            self.manager = self.stepper = optimgr.OptimizerManager(self.stepper, self.model)

    def train(self, steps=2):
        for _ in range(steps):
            self.model(torch.eye(WIDTH).to(self.model[0].weight)).square().mean().backward()
            self.stepper.step()
            self.stepper.zero_grad()
        return self


def assert_go_on_alike(run, other):
    assert_same(run.train().model.state_dict(), other.train().model.state_dict(), exact=True)


@pytest.mark.parametrize("way", ["snapshot", "replace", "surgery", "checkpoint", "compact"])
def test_a_copy_of_the_state_shares_nothing_and_loses_nothing(cls, way):
    run, stock = Run(cls).train(), Run(cls, managed=False).train()
    if way == "snapshot":
        snapshot = run.manager.snapshot()
        for _ in range(2):
            run.train().manager.restore(snapshot)
    elif way == "replace":
        old, run.model[0] = run.model[0], copy.deepcopy(run.model[0])
        run.manager.replace(old, run.model[0], keep_state=True)
    elif way == "surgery":
        with run.manager.surgery():
            run.model[0] = copy.deepcopy(run.model[0])
    elif way == "checkpoint":
        saved, weights = run.manager.state_dict(), copy.deepcopy(run.model.state_dict())
        for _ in range(2):
            run.train().manager.load_state_dict(saved)
        run.train().manager.load_state_dict(through_file(saved))
        run.model.load_state_dict(weights)
    else:
        run.manager.freeze("0", state="offload")
        run.manager.compact()
        run.manager.thaw()
    assert_go_on_alike(run, stock)


def test_a_cast_of_the_model_leaves_the_state_alone_and_so_does_a_load(cls):
    run, stock = Run(cls).train(), Run(cls, managed=False).train()
    resumed = Run(cls, dtype=torch.bfloat16)
    resumed.manager.load_state_dict(run.manager.state_dict())
    for each in run, stock, resumed:
        each.model.bfloat16().load_state_dict(run.model.state_dict())
    assert_go_on_alike(run, stock)
    assert_same(resumed.train().model.state_dict(), stock.model.state_dict(), exact=True)


def test_its_size_is_the_real_one(cls):
    floats = Run(torch.optim.AdamW).train().manager.stats().live_bytes
    share = 1 / 8 if "4bit" in cls.__name__ else 1 / 4
    assert share < Run(cls).train().manager.stats().live_bytes / floats < share + 0.1


def test_it_is_never_sliced_even_after_a_registration(cls):
    optimgr.register_optimizer(registered := type("Registered", (cls,), {}), elementwise=True)
    for each in cls, registered:
        run = Run(each).train()
        with pytest.raises(optimgr.OptimgrError, match="quantise"):
            run.manager.prune("1", torch.arange(32))
        with pytest.raises(optimgr.OptimgrError, match="quantise"):
            run.manager.reset_state("1.weight", index=0)
        with run.manager.surgery() as changes:
            run.model[0].weight = nn.Parameter(run.model[0].weight.data.flip(0))
        assert changes.inherited == {"0.weight": 0}
        assert run.train().model[0].weight.isfinite().all()
