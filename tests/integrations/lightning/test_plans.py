"""What a plan does, and when."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from optimgr.lightning import OptimizerManagerCallback
from tests.integrations.lightning.harness import (
    BATCHES,
    EPOCHS,
    SCHEDULES,
    Net,
    TwoOptimizers,
    assert_same_outcome,
    fit,
    outcome,
    scaled,
)
from tests.oracle import assert_same

STAGES = [
    {"epoch": 0, "freeze": "backbone"},
    {"epoch": 1, "thaw": "backbone", "group": "late", "lr": 0.002},
    {"step": 6, "reset_state": "head"},
]


class Watch(Callback):
    """Records `look(module)` as each batch is about to train."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def on_train_batch_start(self, trainer, module, *_):
        self.seen.append(self.look(module))


class StagedByHand(Net):
    """`STAGES` in stock torch. The late group is there from the start, and idle at first."""

    def make_optimizer(self):
        rest = [*self.neck.parameters(), *self.head.parameters()]
        late = {"params": self.backbone.parameters(), "lr": 0.002}
        return torch.optim.AdamW([{"params": rest}, late], lr=self.lr)

    def on_train_batch_start(self, batch, batch_idx):
        self.backbone.requires_grad_(self.current_epoch >= 1).train(self.current_epoch >= 1)
        if self.global_step == 6:
            for tensor in self.head.parameters():
                self.trainer.optimizers[0].state.pop(tensor, None)


@pytest.mark.parametrize(
    "options",
    [dict, scaled, lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}],
    ids=["plain", "scaled", "accumulated and clipped"],
)
def test_a_plan_trains_as_the_same_stages_in_stock_torch(options):
    ours = fit(Net("epoch"), OptimizerManagerCallback(STAGES, backend="torch"), **options())
    assert_same_outcome(ours, fit(StagedByHand("epoch"), **options()), exact=options is dict)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_late_group_follows_the_scheduler(schedule):
    peak = 0.05 if schedule == "step" else 0.01
    plan = [{"epoch": 1, "move": "backbone", "lr": peak / 4}]
    first, late = fit(Net(schedule), OptimizerManagerCallback(plan)).optimizers[0].param_groups
    assert first["lr"] == fit(Net(schedule)).optimizers[0].param_groups[0]["lr"] != peak
    assert late["lr"] == pytest.approx(first["lr"] / 4, rel=1e-12)


@pytest.mark.parametrize(
    ("when", "accumulate", "batches_before"),
    [({"epoch": 0}, 1, 0), ({"epoch": 2}, 1, 8), ({"step": 5}, 1, 5), ({"step": 3}, 2, 6)],
)
def test_an_entry_runs_before_the_first_batch_that_reaches_it(when, accumulate, batches_before):
    watch = Watch(lambda module: module.neck.weight.requires_grad)
    callback = OptimizerManagerCallback([{**when, "freeze": "neck"}])
    fit(Net(), watch, callback, accumulate_grad_batches=accumulate)
    assert watch.seen == [index < batches_before for index in range(EPOCHS * BATCHES)]


def test_entries_that_are_due_together_run_in_list_order():
    freeze, thaw = {"step": BATCHES, "freeze": "neck"}, {"epoch": 1, "thaw": "neck"}
    for plan, trains in ([freeze, thaw], True), ([thaw, freeze], False):
        module = Net()
        fit(module, OptimizerManagerCallback(plan))
        assert module.neck.weight.requires_grad == trains


def test_an_entry_picks_its_optimizer_and_runs_though_its_step_is_jumped_over():
    watch = Watch(lambda module: module.neck.weight.requires_grad)
    callback = OptimizerManagerCallback(
        [
            {"step": 3, "freeze_except": "backbone", "optimizer": 0},
            {"epoch": 1, "move": "head.bias", "group": "bias", "optimizer": 1},
        ]
    )
    fit(TwoOptimizers(), watch, callback)
    assert watch.seen[:3] == [True, True, False]
    assert [[group.name for group in manager.groups] for manager in callback.managers] == [
        ["group0"],
        ["group0", "bias"],
    ]


def test_what_is_added_does_not_bring_the_gradients_of_earlier_batches():
    def run(*plan):
        callback = OptimizerManagerCallback([{"optimizer": 0, **entry} for entry in plan])
        return outcome(fit(Simultaneous(), callback))["weights"]

    class Simultaneous(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    added = run({"epoch": 0, "remove": "neck"}, {"step": 4, "add": "neck"})
    thawed = run({"epoch": 0, "freeze": "neck"}, {"step": 4, "thaw": "neck"})
    assert_same(added, thawed, exact=True)


@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_end", "on_train_epoch_end"])
def test_normalisation_follows_verbs_that_are_called_around_validation(hook):
    callback, watch = OptimizerManagerCallback(), Watch(lambda module: module.backbone[1].training)

    def switch(trainer, module):
        verb = callback.manager.freeze if trainer.current_epoch == 0 else callback.manager.thaw
        verb("backbone")

    fit(Net(), callback, watch, LambdaCallback(**{hook: switch}))
    assert watch.seen == [True] * BATCHES + [False] * BATCHES + [True] * BATCHES


def test_a_second_fit_with_a_new_trainer_starts_the_plan_over():
    plan = [{"epoch": 0, "freeze": "neck"}, {"epoch": 1, "freeze": "backbone"}]
    module, callback = Net("step"), OptimizerManagerCallback(plan)
    fit(module, callback)
    twin = Net("step")
    twin.load_state_dict(module.state_dict())
    assert_same_outcome(fit(module, callback), fit(twin, OptimizerManagerCallback(plan)))


def test_a_second_fit_of_the_same_trainer_catches_its_new_optimizer_up():
    module, callback = Net(), OptimizerManagerCallback([*STAGES, {"epoch": 2, "freeze": "neck"}])
    trainer = fit(module, callback)
    module.head.bias.requires_grad_(False)
    trainer.fit_loop.max_epochs += 1
    trainer.fit(module)
    assert [group.name for group in callback.manager.groups] == ["group0", "late"]
    assert callback.manager.is_frozen("neck")
    assert callback.manager.state[module.backbone[0].weight]["step"] == BATCHES
    assert not module.head.bias.requires_grad


def test_a_new_callback_thaws_what_an_earlier_one_froze():
    module, watch = Net(), Watch(lambda module: module.backbone[1].training)
    fit(module, OptimizerManagerCallback([{"epoch": 0, "freeze": "backbone"}]))
    fit(module, OptimizerManagerCallback([{"epoch": 0, "thaw": "backbone"}]), watch)
    assert all(watch.seen)
