"""A trainer's progress, as plans count it."""

import math

from optimgr.lightning._packages import Trainer, callbacks


def now(trainer: Trainer) -> dict[str, int]:
    return {"epoch": trainer.current_epoch, "step": trainer.global_step}


def steps_per_epoch(trainer: Trainer) -> int | None:
    """None unless all epochs are known to be alike."""
    if (
        not trainer.lightning_module.automatic_optimization
        or trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        or not 0 < trainer.num_training_batches < math.inf
        or callbacks(trainer, "GradientAccumulationScheduler")
    ):
        return None
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
