"""Checking a whole plan by running it on blank managers, with the verbs' own refusals."""

import math
from collections.abc import Sequence

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from optimgr._errors import OptimgrError
from optimgr._manager import OptimizerManager
from optimgr.lightning._blanks import blank_copies
from optimgr.lightning._entries import CLOCKS, Entry
from optimgr.lightning._plan import clocks_of


def rehearse(
    entries: Sequence[Entry], managers: Sequence[OptimizerManager], trainer: Trainer
) -> None:
    """Raise what `entries` would raise when they fall due. Nothing real changes."""
    if not entries:
        return
    copies, queues = blank_copies(managers), _queues(entries, trainer)
    while queues := sorted(filter(None, queues), key=lambda queue: queue[0].position):
        _advance_one(queues, copies)


def _advance_one(queues: list[list[Entry]], managers: Sequence[OptimizerManager]) -> None:
    """Run the first head that can run. A refused one changes nothing, so it can wait its turn."""
    refusals = []
    for queue in queues:
        try:
            queue[0].run(managers)
        except OptimgrError as refusal:
            refusals.append(refusal)
        else:
            del queue[0]
            return
    raise refusals[0]


def _queues(entries: Sequence[Entry], trainer: Trainer) -> list[list[Entry]]:
    """Entries in running order: one queue, or one per clock if the clocks cannot be compared."""
    now, length = clocks_of(trainer), _steps_per_epoch(trainer)
    if length is None:
        ordered = sorted(entries, key=lambda entry: max(entry.time, now[entry.clock]))
        return [[entry for entry in ordered if entry.clock == clock] for clock in CLOCKS]
    steps = {"epoch": length, "step": 1}
    return [sorted(entries, key=lambda entry: max(entry.time * steps[entry.clock], now["step"]))]


def _steps_per_epoch(trainer: Trainer) -> int | None:
    if (
        not trainer.lightning_module.automatic_optimization
        or trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        or not 0 < trainer.num_training_batches < math.inf
        or any(isinstance(c, GradientAccumulationScheduler) for c in trainer.callbacks)  # type: ignore[attr-defined]
    ):
        return None
    length = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    # A run that is resumed with another batch size has had epochs of another length.
    return length if 0 <= trainer.global_step - trainer.current_epoch * length <= length else None
