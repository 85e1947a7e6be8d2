"""What the callback logs."""

from collections.abc import Sequence

from lightning.pytorch import Trainer

from optimgr._manager import OptimizerManager


def is_due(trainer: Trainer, *, changed: bool) -> bool:
    """After a batch that stepped: every `log_every_n_steps`, and the first after a change."""
    if trainer.fit_loop._should_accumulate() or not trainer.log_every_n_steps:  # type: ignore[attr-defined]
        return False
    return changed or trainer._logger_connector.should_update_logs


def log(trainer: Trainer, managers: Sequence[OptimizerManager]) -> None:
    """Straight to the loggers, as `LightningModule.log` would round the counts to float32."""
    if not (trainer.loggers and managers):
        return
    metrics = {
        f"optimgr/{name}" if len(managers) == 1 else f"optimgr/{position}/{name}": value
        for position, manager in enumerate(managers)
        for name, value in _measure(manager).items()
    }
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)


def _measure(manager: OptimizerManager) -> dict[str, float]:
    tensors = [tensor for group in manager.param_groups for tensor in group["params"]]
    return {
        "trainable_params": sum(p.numel() for p in tensors if p.requires_grad),
        "frozen_params": sum(p.numel() for p in tensors if not p.requires_grad),
        "state_bytes": manager.stats().live_bytes,
    }
