"""When and where the callback logs."""

from collections.abc import Sequence

from optimgr._manager import OptimizerManager
from optimgr._plans.metrics import measure
from optimgr.lightning._packages import Trainer


def is_due(trainer: Trainer, *, changed: bool) -> bool:
    """After a batch that stepped: every `log_every_n_steps`, and the first after a change."""
    if trainer.fit_loop._should_accumulate() or not trainer.log_every_n_steps:  # type: ignore[attr-defined]
        return False
    return changed or trainer._logger_connector.should_update_logs


def log(trainer: Trainer, managers: Sequence[OptimizerManager]) -> None:
    """Straight to the loggers, as `LightningModule.log` would round the counts to float32."""
    if not (trainer.loggers and managers):
        return
    metrics = measure(managers)
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)
