"""The insides of torch's schedulers. A rehearsal that they fail is given up for a proportion."""

from bisect import bisect_right
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from optimgr._native.optimizers import STEPPED

PRESENT_RATES = "_last_lr"


def members(composite: LRScheduler) -> list[LRScheduler]:
    """Those in a `SequentialLR` or a `ChainedScheduler`."""
    return list(getattr(composite, "_schedulers", ()))


def member_at(sequence: LRScheduler, step: int) -> list[LRScheduler]:
    """The one that a `SequentialLR` steps at that point, if that can be told."""
    turn = bisect_right(getattr(sequence, "_milestones", ()), step)
    return members(sequence)[turn : turn + 1]


def quiet_optimizer(**attributes: Any) -> Any:
    """Its two marks tell a scheduler that steps come in the right order, so that it won't warn."""
    step = SimpleNamespace(_wrapped_by_lr_sched=True)
    return SimpleNamespace(step=step, **{STEPPED: True}, **attributes)


def next_rates(scheduler: Any) -> list[float]:
    scheduler._get_lr_called_within_step = True
    return [float(rate) for rate in scheduler.get_lr()]


def closed_form_rates(scheduler: Any) -> list[float] | None:
    return getattr(scheduler, "_get_closed_form_lr", lambda: None)()


def take_initial_step(scheduler: Any) -> None:
    scheduler._initial_step()
