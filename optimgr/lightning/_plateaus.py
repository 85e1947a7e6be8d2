"""Making up for the step of plateau schedulers that Lightning leaves out on a resume."""

from typing import Any

import attrs

from optimgr.lightning._packages import Trainer


@attrs.define
class Plateaus:
    """Plateau schedulers step at the very end of an epoch, after its checkpoint is saved.

    A resumed trainer has no metrics, so it skips that step, and also the one that ends an epoch
    resumed in the middle. This is plain data, for the checkpoint.
    """

    ended_epoch: int | None = None  # One whose plateau step may be outstanding.
    steps_before: int = 0  # How often Lightning had stepped any scheduler when that epoch ended.
    metrics: dict[str, float] = attrs.Factory(dict)  # The last seen of those that are monitored.

    def note_end_of_epoch(self, trainer: Trainer) -> None:
        if _configs(trainer) and trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self.ended_epoch, self.steps_before = trainer.current_epoch, _steps_taken(trainer)

    def note_metrics(self, trainer: Trainer) -> None:
        for config in _configs(trainer):
            if config.monitor in trainer.callback_metrics:
                self.metrics[config.monitor] = float(trainer.callback_metrics[config.monitor])

    def catch_up(self, trainer: Trainer) -> None:
        """Step them for the epoch that has ended, unless Lightning has."""
        epoch, self.ended_epoch = self.ended_epoch, None
        if epoch is None or _steps_taken(trainer) != self.steps_before:
            return
        self.note_metrics(trainer)
        for config in _configs(trainer):
            if config.monitor in self.metrics and (epoch + 1) % config.frequency == 0:
                metric = self.metrics[config.monitor]
                trainer.lightning_module.lr_scheduler_step(config.scheduler, metric)


def _configs(trainer: Trainer) -> list[Any]:
    if not trainer.lightning_module.automatic_optimization:
        return []
    configs = trainer.lr_scheduler_configs
    return [config for config in configs if config.reduce_on_plateau and config.interval == "epoch"]


def _steps_taken(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.scheduler_progress.total.completed
