"""The manager through accelerate's `prepare`, `save_state` and `load_state`."""

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from optimgr import OptimgrError, OptimizerManager
from tests.oracle import assert_same, assert_trained_alike


class Run:
    def __init__(
        self, *, managed=True, before_prepare=None, backend="auto", scaled=False, **options
    ):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        if managed:
            optimizer = OptimizerManager(optimizer, model, backend=backend)
        # On the manager, as accelerate pairs a scheduler with the optimizer that it prepares.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)
        if managed:
            optimizer.attach(scheduler)
        if before_prepare:
            before_prepare(optimizer)
        self.manager, self.accelerator = optimizer, Accelerator(cpu=True, **options)
        if scaled:  # accelerate makes one only on a GPU.
            self.accelerator.scaler = torch.amp.GradScaler("cpu")
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            model, optimizer, scheduler
        )

    def train(self, batches, changes=None):
        for batch in batches:
            if changes and batch in changes:
                changes[batch](self.manager)
            inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(batch))
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(inputs.requires_grad_()).square().mean())
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self


def assert_ended_alike(run, other, *, exact=True):
    assert_same(run.model.state_dict(), other.model.state_dict(), exact=exact)
    assert_trained_alike(
        run.manager, run.model.parameters(), other.manager, other.model.parameters(), exact=exact
    )
    assert run.scheduler.get_last_lr() == other.scheduler.get_last_lr()


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2}, {"mixed_precision": "bf16"}, {"scaled": True}],
    ids=str,
)
def test_a_prepared_manager_trains_as_a_prepared_optimizer(options):
    ours, stock = Run(backend="torch", **options), Run(managed=False, **options)
    assert_ended_alike(ours.train(range(8)), stock.train(range(8)))


def test_prepare_keeps_groups_and_freezing():
    def change(manager):
        manager.freeze(["0", "1"])
        manager.move("2.bias", group="bias", lr=0.2)

    prepared_after = Run(before_prepare=change).train(range(4))
    assert_ended_alike(prepared_after, Run().train(range(4), {0: change}))
    assert [group.name for group in prepared_after.manager.groups] == ["group0", "bias"]
    assert prepared_after.manager.is_frozen("0")


def test_a_scaled_step_with_everything_frozen_is_not_an_overflow():
    run = Run(scaled=True).train(range(2), {0: lambda manager: manager.freeze("*")})
    assert not run.optimizer.step_was_skipped


CHANGES = {
    1: lambda manager: manager.freeze(["0", "1"]),
    2: lambda manager: manager.move("2", group="head", lr=0.02),
    3: lambda manager: manager.reset_state("2.weight", index=(0, slice(2))),
    4: lambda manager: manager.thaw("1", lr=0.3),
    5: lambda manager: manager.remove("2.bias"),
}


@pytest.mark.parametrize("saved_at", range(1, 7))
def test_load_state_resumes_bit_for_bit(saved_at):
    first = Run().train(range(saved_at), CHANGES)
    first.accelerator.save_state("state")
    first.train(range(saved_at, 8), CHANGES)

    resumed = Run()
    resumed.accelerator.load_state("state")
    assert_ended_alike(resumed.train(range(saved_at, 8), CHANGES), first)


def test_the_proxy_that_prepare_returns_is_refused_with_the_remedy():
    prepared = Accelerator(cpu=True).prepare(torch.optim.SGD(torch.nn.Linear(1, 1).parameters()))
    with pytest.raises(OptimgrError, match="Wrap the optimizer first"):
        OptimizerManager(prepared)
