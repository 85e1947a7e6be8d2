"""A run resumed from any checkpoint ends bit for bit as the one that was never interrupted."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from optimgr import OptimgrError
from optimgr.lightning import OptimizerManagerCallback
from tests.integrations.lightning.harness import (
    BATCHES,
    Net,
    SaveEverywhere,
    TwoOptimizers,
    assert_same_outcome,
    fit,
    make_trainer,
    scaled,
)

PLAN = [
    {"epoch": 0, "freeze_except": "head"},
    {"step": 1, "remove": "neck"},
    {"step": 2, "thaw": "neck", "group": "neck", "lr": 0.004},
    {"epoch": 1, "thaw": "backbone", "group": "late", "lr": 0.002},
    {"step": 5, "reset_state": "head"},
    {"step": 6, "move": "head.bias", "weight_decay": 0.3},
    {"epoch": 2, "freeze": "group:late", "state": "drop"},
    {"step": 9, "remove": "head.weight"},
    {"step": 10, "add": "head.weight", "group": "neck"},
]


def assert_resumes(run, *hooks):
    """`run(*callbacks, ckpt_path=)` builds everything afresh, fits, and returns its trainer."""
    saver = SaveEverywhere(*hooks)
    uninterrupted = run(saver)
    assert len(saver.paths) > 2
    for path in saver.paths[:-1]:
        assert_same_outcome(run(ckpt_path=path), uninterrupted)


def planned(make, plan, options=dict):
    def run(*callbacks, **more):
        return fit(make(), OptimizerManagerCallback(plan), *callbacks, **options(), **more)

    return run


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
@pytest.mark.parametrize("schedule", ["step", "epoch"])
def test_before_at_and_after_each_entry(schedule, hook):
    assert_resumes(planned(lambda: Net(schedule), PLAN), hook)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
        lambda: {"limit_val_batches": 0},
        scaled,
    ],
    ids=["accumulated and clipped", "without validation", "scaled"],
)
def test_under_other_trainer_settings(options):
    run = planned(lambda: Net("epoch"), PLAN, options)
    assert_resumes(run, "on_train_batch_end", "on_train_epoch_end")


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end"])
def test_on_plateau(hook):
    assert_resumes(planned(lambda: Net("plateau"), PLAN), hook)


def test_on_plateau_from_within_an_epoch_and_from_the_end_of_a_fit():
    run, saver = planned(lambda: Net("plateau"), PLAN), SaveEverywhere("on_train_batch_end")
    uninterrupted = run(saver)
    run(max_epochs=2).save_checkpoint("shorter.ckpt")
    # Not from an epoch's last batch, after which Lightning skips the validation that is monitored.
    for path in *saver.paths[2::BATCHES], "shorter.ckpt":
        assert_same_outcome(run(ckpt_path=path), uninterrupted)


def test_with_several_optimizers():
    plan = [
        {"epoch": 0, "freeze": "backbone", "optimizer": 0},
        {"step": 5, "move": "head.bias", "lr": 0.1, "optimizer": 1},
        {"epoch": 1, "thaw": "backbone", "lr": 0.01, "optimizer": 0},
        {"step": 13, "reset_state": None, "optimizer": 1},
    ]
    assert_resumes(planned(TwoOptimizers, plan), "on_train_batch_end")


def test_with_a_frozen_region():
    plan = [
        {"step": 2, "freeze": "neck.weight", "index": [0, 3]},
        {"step": 5, "reset_state": "head.weight", "index": 1},
        {"epoch": 2, "thaw": "neck.weight", "index": [3]},
    ]
    assert_resumes(planned(Net, plan), "on_train_batch_end")


def test_with_a_layer_that_the_optimizer_did_not_have_at_first():
    def make():
        module = Net("step")
        module.backbone.requires_grad_(False)
        return module

    plan = [{"epoch": 1, "thaw": "backbone", "lr": 0.01}]
    assert_resumes(planned(make, plan), "on_train_epoch_end", "on_validation_end")


class Meddler(Callback):
    """Calls `acts[global_step](manager, module)` before that step."""

    def __init__(self, callback, acts):
        self.callback, self.acts = callback, acts

    def on_train_batch_start(self, trainer, module, *_):
        if act := self.acts.get(trainer.global_step):
            act(self.callback.manager, module)


def meddled(acts, plan=()):
    def run(*callbacks, **resume):
        callback = OptimizerManagerCallback(plan)
        return fit(Net("step"), callback, Meddler(callback, acts), *callbacks, **resume)

    return run


def test_after_verbs_from_the_users_own_hooks():
    acts = {
        1: lambda manager, module: manager.freeze(module.backbone),
        3: lambda manager, module: manager.move(module.neck, group="mine", lr=0.02),
        6: lambda manager, module: manager.thaw(module.backbone, lr=0.01),
        9: lambda manager, module: manager.remove_group("mine"),
    }
    assert_resumes(meddled(acts, [{"epoch": 2, "freeze": "head.bias"}]), "on_train_batch_end")


def widen(manager, module):
    manager.grow(module.neck.weight, torch.full((2, 5), 0.1))
    manager.grow(module.neck.bias, torch.zeros(2))
    manager.grow(module.head.weight, torch.full((2, 2), -0.1), dim=1)


def narrow(manager, module):
    manager.prune(module.neck, [0, 2, 5, 6])
    manager.prune(module.head.weight, [0, 2, 5, 6], dim=1)


def test_after_grow_and_prune():
    assert_resumes(meddled({3: widen, 8: narrow}, PLAN[3:5]), "on_train_batch_end")


def test_grown_weights_load_for_validation_and_only_from_a_checkpoint():
    grown = meddled({3: widen})()
    grown.save_checkpoint("grown.ckpt")
    module, trainer = Net(), make_trainer(OptimizerManagerCallback())
    (result,) = trainer.validate(module, ckpt_path="grown.ckpt", verbose=False)
    assert result["val_loss"] == grown.callback_metrics["val_loss"]
    with pytest.raises(RuntimeError, match="size mismatch"):
        module.load_state_dict(Net().state_dict())


def test_with_the_same_objects_after_a_crash():
    def crash(manager, module):
        del acts[10]
        raise ZeroDivisionError

    acts, module, callback = {10: crash}, Net("step"), OptimizerManagerCallback(PLAN)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    with pytest.raises(ZeroDivisionError):
        fit(module, callback, Meddler(callback, acts), saver, enable_checkpointing=True)
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        resumed = fit(module, callback, ckpt_path="step=6.ckpt")
    assert_same_outcome(resumed, planned(lambda: Net("step"), PLAN)())


def test_from_a_run_that_had_no_callback():
    plan = [{"epoch": 1, "move": "neck", "lr": 0.1}]
    fit(Net("step"), max_epochs=1).save_checkpoint("stock.ckpt")
    resumed = fit(
        Net("step"), OptimizerManagerCallback(plan, backend="torch"), ckpt_path="stock.ckpt"
    )
    assert_same_outcome(resumed, fit(Net("step"), OptimizerManagerCallback(plan, backend="torch")))


def test_a_plan_may_be_extended_and_respelt_between_runs():
    first = [
        {"step": 2, "move": "head", "lr": 0.02, "group": "g"},
        {"step": 3, "reset_state": None},
    ]
    fit(Net(), OptimizerManagerCallback(first), max_epochs=1).save_checkpoint("one.ckpt")
    longer = [
        {"epoch": 2, "freeze": "group:g"},
        {"group": "g", "lr": "2e-2", "move": "head", "step": 2},
        first[1],
    ]
    resumed = fit(Net(), OptimizerManagerCallback(longer), ckpt_path="one.ckpt")
    assert_same_outcome(resumed, fit(Net(), OptimizerManagerCallback(longer)))
    with pytest.warns(UserWarning, match="no longer has .*reset_state"):
        fit(Net(), OptimizerManagerCallback(first[:1]), ckpt_path="one.ckpt")
    with pytest.raises(OptimgrError, match="no group named 'h'"):
        fit(
            Net(),
            OptimizerManagerCallback([*first, {"epoch": 50, "freeze": "group:h"}]),
            ckpt_path="one.ckpt",
        )
