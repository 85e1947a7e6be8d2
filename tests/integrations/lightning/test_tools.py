"""Loggers, LearningRateMonitor, the tuner and LightningCLI."""

from pathlib import Path

import pytest
import yaml
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder, LearningRateMonitor
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner

from optimgr.lightning import OptimizerManagerCallback
from tests.integrations.lightning.harness import (
    MemoryLogger,
    Net,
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
