"""Putting managers in the place of a trainer's optimizers, and clearing up for the next fit."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optimgr._checkpoint.shapes import match_shapes
from optimgr._distributed.ddp.replica import Replica
from optimgr._errors import ConflictError
from optimgr._manager import OptimizerManager
from optimgr._plans import flags, insides
from optimgr._plans.schedulers import Schedulers
from optimgr.lightning import _schedulers
from optimgr.lightning._packages import LightningModule, Trainer, classes

_LOAD = "load_optimizer_state_dict"
_XLA = "compiles the step into a graph of fixed parameters"

# The first match counts, so subclasses come before their bases.
_OBSTACLES: tuple[tuple[str, str | None], ...] = (
    ("DeepSpeedStrategy", "replaces the optimizer with an engine that owns its state"),
    ("FSDPStrategy", "flattens and shards the parameters"),
    ("ModelParallelStrategy", "shards the parameters"),
    ("XLAStrategy", _XLA),
    ("SingleDeviceXLAStrategy", _XLA),
    ("DDPStrategy", None),
    ("ParallelStrategy", "trains in several processes, which would drift apart"),
    ("SingleDeviceStrategy", None),
    ("Strategy", "treats optimizers in a way that is unknown here"),
)


def check_served(strategy: object) -> None:
    fitting = (
        why for kind, why in _OBSTACLES if isinstance(strategy, classes(f"strategies.{kind}"))
    )
    if obstacle := next(fitting):
        raise ConflictError(
            f"OptimizerManagerCallback cannot serve {type(strategy).__name__}, which {obstacle}. "
            "Use strategy='ddp', or train on one device with strategy='auto' and devices=1."
        )


class _StandIn(OptimizerManager):
    """A manager for code that was written for the optimizer inside it."""

    @property
    def optimizer(self) -> Optimizer:
        """Where `LearningRateMonitor` looks, to name the rates and to see each optimizer once."""
        return insides.optimizers(self)[0]

    def __getattr__(self, name: str) -> Any:
        """Methods of the optimizer's own, such as `eval()` of a schedule-free one."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)


@attrs.define(eq=False, slots=False)  # A pickle of 0.1.0 lacks the last field.
class Takeover:
    """The managers of one fit, and what they did to the module."""

    module: LightningModule
    managers: tuple[OptimizerManager, ...]
    _wrapper: nn.Module | None  # What the strategy trains: the module, or DDP around it.
    _flags: flags.Flags
    _schedulers: list[Schedulers]

    @classmethod
    def begin(cls, trainer: Trainer, module: LightningModule, options: Any) -> "Takeover":
        strategy, mocks = trainer.strategy, classes("core.optimizer._MockOptimizer")
        real = [each for each in trainer.optimizers if not isinstance(each, mocks)]
        if managers := tuple(_manage(optimizer, trainer, module, options) for optimizer in real):
            # Only assigning the whole list renews the proxies that Lightning steps.
            strategy.optimizers = list(managers)
        plain = [getattr(each, _LOAD) for each in classes("strategies.Strategy")]
        if getattr(type(strategy), _LOAD) in plain and managers:
            vars(strategy)[_LOAD] = partial(_load, managers)
        self = cls(
            module, managers, strategy.model, flags.of(module), list(map(Schedulers, managers))
        )
        self.follow_schedulers(trainer)
        return self

    def follow_schedulers(self, trainer: Trainer) -> None:
        """Attach those that the trainer has now, and go on doing so."""
        for each in self._schedulers:
            if not insides.is_unwrapped(each.manager):
                each.follow(_schedulers.of(each.manager, trainer))
        if not isinstance(configs := trainer.lr_scheduler_configs, _schedulers.WatchedConfigs):
            report = partial(self.follow_schedulers, trainer)
            trainer.strategy.lr_scheduler_configs = _schedulers.WatchedConfigs(configs, report)

    def finish(self, trainer: Trainer) -> None:
        """Take what was put on the trainer off it."""
        vars(trainer.strategy).pop(_LOAD, None)
        trainer.strategy.lr_scheduler_configs = list(trainer.lr_scheduler_configs)
        self._flags = flags.changed(self._flags)
        if isinstance(self._wrapper, DistributedDataParallel):  # Lightning has discarded it.
            Replica.of(self._wrapper).retire()
            for manager in self.managers:
                insides.go_alone(manager)
        self._wrapper = None

    def undo(self) -> None:
        """Give the module back frozen as it came, for `configure_optimizers` to see again."""
        for manager in self.managers:
            if isinstance(manager, _StandIn) and not insides.is_unwrapped(manager):
                manager.unwrap(force=True)
        flags.restore(self._flags)


def _load(managers: tuple[OptimizerManager, ...], checkpoint: Mapping[str, Any]) -> None:
    """Lightning would go on to move all state to the device, whether it was offloaded or not."""
    for manager, saved in zip(managers, checkpoint["optimizer_states"], strict=False):
        manager.load_state_dict(saved)


def _manage(
    optimizer: Optimizer, trainer: Trainer, module: LightningModule, options: Mapping[str, Any]
) -> OptimizerManager:
    if not isinstance(optimizer, OptimizerManager):
        manager: OptimizerManager = _StandIn(optimizer, module, **options)
    elif options:
        raise ConflictError(
            f"configure_optimizers returned a manager, so the callback cannot set {dict(options)}. "
            "Pass the options to that manager, or return the plain optimizer."
        )
    else:
        manager = optimizer
    if not insides.has_engine(manager):
        insides.run_under(manager, trainer.strategy.model)
    return manager


def expect_resized(module: LightningModule, weights: Mapping[str, Any], *_: Any) -> None:
    """Weights load before any callback sees them. The user's own loads keep torch's check."""
    if module._trainer is not None and module._trainer.ckpt_path is not None:
        match_shapes(module, weights)
