"""Following the schedulers that callbacks install part-way, as weight averaging does."""

from collections.abc import Callable, Iterable
from typing import Any

from optimgr._manager import OptimizerManager
from optimgr._plans import insides
from optimgr._schedules import layers
from optimgr.lightning._packages import Trainer, callbacks


class WatchedConfigs(list[Any]):
    """Reports a new scheduler at once, since the very next hook may change the groups."""

    def __init__(self, configs: Iterable[Any], report: Callable[[], None]) -> None:
        super().__init__(configs)
        self._report = report

    def __setitem__(self, position: Any, config: Any) -> None:
        super().__setitem__(position, config)
        self._report()

    def append(self, config: Any) -> None:
        super().append(config)
        self._report()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def of(manager: OptimizerManager, trainer: Trainer) -> list[Any]:
    """Those that are built on the manager, on an optimizer inside it, or on a proxy for these."""
    ours = {id(manager), *map(id, insides.optimizers(manager))}
    return [
        config.scheduler
        for config in trainer.lr_scheduler_configs
        if not ours.isdisjoint(map(id, layers(config.scheduler, "optimizer")))
    ]


def awaiting_theirs(trainer: Trainer) -> list[Any]:
    """Resumed weight averaging, which builds its scheduler again only as an epoch starts."""
    averaging = callbacks(trainer, "StochasticWeightAveraging")
    return [each for each in averaging if each._scheduler_state and not each._initialized]


def keep_averaging_rates(trainer: Trainer) -> None:
    """It would deal out the rates that it was first given, to groups that have changed since."""
    for averaging in awaiting_theirs(trainer):
        groups = trainer.optimizers[0].param_groups
        if all("swa_lr" in group for group in groups):
            averaging._swa_lrs = [group["swa_lr"] for group in groups]
