"""Loggers, LearningRateMonitor, the tuner, LightningCLI, pruning and lazy layers."""

from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import (
    LambdaCallback,
    LearningRateFinder,
    LearningRateMonitor,
    ModelPruning,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch.nn.utils import prune

from optimgr import OptimizerManager
from optimgr.lightning import OptimizerManagerCallback
from tests.integrations.lightning.harness import (
    BATCHES,
    MemoryLogger,
    Net,
    SaveEverywhere,
    TwoOptimizers,
    assert_same_outcome,
    fit,
    make_trainer,
)

PLAN = [
    {"epoch": 0, "freeze": "backbone"},
    {"epoch": 1, "thaw": "backbone", "group": "late", "lr": 1e-3},
]


def test_counts_and_bytes_are_logged_at_the_interval_and_after_each_change():
    logger, backbone, rest = MemoryLogger(), 30, 42
    fit(Net(), OptimizerManagerCallback(PLAN), logger=logger, log_every_n_steps=10)
    trainable = {0: rest, 4: rest + backbone, 9: rest + backbone}
    assert logger.series["optimgr/trainable_params"] == trainable
    assert logger.series["optimgr/frozen_params"] == {0: backbone, 4: 0, 9: 0}
    assert logger.series["optimgr/state_bytes"] == {s: 2 * 4 * n for s, n in trainable.items()}


def test_each_of_several_optimizers_is_logged():
    logger = MemoryLogger()
    fit(TwoOptimizers(), OptimizerManagerCallback(), logger=logger)
    assert logger.series["optimgr/0/trainable_params"] == {0: 60}
    assert logger.series["optimgr/1/trainable_params"] == {0: 12}


def monitored_rates(module, *callbacks):
    logger = MemoryLogger()
    monitor = LearningRateMonitor("step", log_momentum=True)
    fit(module, monitor, *callbacks, logger=logger, log_every_n_steps=1)
    return {name: series for name, series in logger.series.items() if name.startswith("lr-")}


@pytest.mark.parametrize("make", [Net, lambda: Net("step"), TwoOptimizers])
def test_the_monitor_logs_what_it_does_without_the_callback(make):
    assert monitored_rates(make(), OptimizerManagerCallback()) == monitored_rates(make())


def test_the_monitor_follows_groups_that_come_and_go():
    callback = OptimizerManagerCallback(PLAN)

    def drop(trainer, module):
        if trainer.current_epoch == 2:
            callback.manager.remove_group("late")

    rates = monitored_rates(Net("step"), LambdaCallback(on_train_epoch_start=drop), callback)
    stock = monitored_rates(Net("step"))["lr-AdamW"]
    assert rates["lr-AdamW"] | rates["lr-AdamW/pg1"] == stock
    assert rates["lr-AdamW/late"] == pytest.approx({s: stock[s] / 50 for s in range(4, 8)})


def test_the_finder_sweeps_the_first_stage_and_leaves_no_trace():
    module, callback = Net("step"), OptimizerManagerCallback(PLAN, backend="torch")
    trainer = make_trainer(callback)
    found = Tuner(trainer).lr_find(module, num_training=12, update_attr=False)

    frozen = Net("step")
    frozen.backbone.requires_grad_(False).eval()
    stock = Tuner(make_trainer()).lr_find(frozen, num_training=12, update_attr=False)
    assert found.results == stock.results

    trainer.fit(module)
    assert_same_outcome(trainer, fit(Net("step"), OptimizerManagerCallback(PLAN, backend="torch")))


def test_training_goes_on_with_the_rate_that_the_finder_callback_chose():
    finder = LearningRateFinder(num_training_steps=16, early_stop_threshold=None)
    found = fit(Net(), finder, OptimizerManagerCallback(PLAN), max_epochs=5)
    chosen = Net(lr=finder.optimal_lr.suggestion())
    assert_same_outcome(found, fit(chosen, OptimizerManagerCallback(PLAN), max_epochs=5))


CONFIG = """
seed_everything: false
model:
  schedule: epoch
trainer:
  accelerator: cpu
  max_epochs: 3
  enable_progress_bar: false
  enable_checkpointing: false
  logger: false
  callbacks:
    - class_path: optimgr.lightning.OptimizerManagerCallback
      init_args:
        backend: torch
        plan:
          - {epoch: 0, freeze: [backbone, neck], hold_stats: no}
          - epoch: "1"   # Quoted by a template.
            thaw: backbone.*
            group: late
            lr: 1e-4
            betas: [8e-1, .99]
            weight_decay: 0
          - step: 1e1
            thaw:
"""
SPELT_OUT = [
    {"epoch": 0, "freeze": ["backbone", "neck"], "hold_stats": False},
    {"epoch": 1, "thaw": "backbone.*", "group": "late", "lr": 1e-4}
    | {"betas": (0.8, 0.99), "weight_decay": 0},
    {"step": 10, "thaw": None},
]


def assert_ran_the_configured_plan(trainer):
    expected = fit(Net("epoch"), OptimizerManagerCallback(SPELT_OUT, backend="torch"))
    assert_same_outcome(trainer, expected)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_cli_takes_a_plan_from_yaml_and_from_the_config_that_it_saved(newline, monkeypatch):
    Path("run.yaml").write_text(CONFIG, newline=newline)
    for config in "run.yaml", "config.yaml":
        monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config", config])
        cli = LightningCLI(Net, save_config_kwargs={"overwrite": True})
        assert_ran_the_configured_plan(cli.trainer)


def test_numbers_that_yaml_reads_as_strings_count_as_numbers():
    arguments = yaml.safe_load(CONFIG)["trainer"]["callbacks"][0]["init_args"]
    assert arguments["plan"][1]["lr"] == "1e-4"
    assert_ran_the_configured_plan(fit(Net("epoch"), OptimizerManagerCallback(**arguments)))


@pytest.mark.parametrize("permanent", [True, False])
def test_a_plan_and_a_resume_find_weights_that_model_pruning_has_renamed(permanent):
    def run(*callbacks, **options):
        plan = [{"epoch": 1, "freeze": "neck.weight"}, {"epoch": 2, "thaw": "n*.weight", "lr": 0.1}]
        pruning = ModelPruning(
            "l1_unstructured",
            parameters_to_prune=[((module := Net()).neck, "weight")],
            amount=lambda epoch: 0.2 if epoch == 0 else None,
            use_lottery_ticket_hypothesis=False,
            make_pruning_permanent=permanent,
        )
        if "ckpt_path" in options and not permanent:
            prune.identity(module.neck, "weight")
        trainer = fit(
            module, callback := OptimizerManagerCallback(plan), pruning, *callbacks, **options
        )
        return trainer, callback.manager

    whole, _ = run(saver := SaveEverywhere("on_train_epoch_end"))
    resumed, manager = run(ckpt_path=saver.paths[1])
    assert manager.step_counts("neck.weight") == 2 * BATCHES
    assert manager.groups[-1].options["lr"] == 0.1
    if not permanent:
        assert_same_outcome(resumed, whole)


def test_a_lazy_layer_trains_under_a_plan_and_resumes():
    def lazy():
        module = Net()
        module.neck = torch.nn.LazyLinear(5)
        return module

    plan = [{"epoch": 0, "freeze": "neck"}, {"epoch": 1, "thaw": "neck", "lr": 0.1, "warmup": 6}]
    saver = SaveEverywhere("on_train_epoch_end")
    whole = fit(lazy(), callback := OptimizerManagerCallback(plan), saver)
    assert callback.manager.step_counts("neck.weight") == 2 * BATCHES
    assert_same_outcome(
        fit(lazy(), OptimizerManagerCallback(plan), ckpt_path=saver.paths[1]), whole
    )


def test_a_manager_of_several_optimizers_is_one_to_lightning_and_its_plan():
    class Several(Net):
        def make_optimizer(self):
            muon = torch.optim.Muon([self.backbone[0].weight, self.head.weight])
            adamw = torch.optim.AdamW([p for p in self.parameters() if p.ndim == 1])
            return OptimizerManager({"muon": muon, "adamw": adamw}, self)

    plan = [{"epoch": 0, "freeze": "head"}, {"epoch": 1, "thaw": "head", "warmup": 6}]
    plan += [{"step": 2, "add": "neck.weight", "optimizer": "muon", "group": "late", "lr": 0.1}]
    saver = SaveEverywhere("on_train_epoch_end")
    whole = fit(Several("epoch"), callback := OptimizerManagerCallback(plan), saver)
    assert "momentum_buffer" in callback.manager.state[whole.lightning_module.neck.weight]
    assert callback.manager.step_counts("head.bias") == 2 * BATCHES
    for path in saver.paths[:2]:
        resumed = fit(Several("epoch"), OptimizerManagerCallback(plan), ckpt_path=path)
        assert_same_outcome(resumed, whole)
