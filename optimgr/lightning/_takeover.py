"""Putting managers in the place of a trainer's optimizers, and clearing up for the next fit."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs
from lightning.pytorch import LightningModule, Trainer, strategies
from lightning.pytorch.core.optimizer import _MockOptimizer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optimgr._checkpoint.shapes import match_shapes
from optimgr._distributed.ddp.replica import Replica
from optimgr._distributed.ranks import engine_for
from optimgr._errors import ConflictError
from optimgr._manager import OptimizerManager

_PLAIN_LOAD = strategies.Strategy.load_optimizer_state_dict
_XLA = "compiles the step into a graph of fixed parameters"

# The first match counts, so subclasses come before their bases.
_OBSTACLES: tuple[tuple[type[strategies.Strategy], str | None], ...] = (
    (strategies.DeepSpeedStrategy, "replaces the optimizer with an engine that owns its state"),
    (strategies.FSDPStrategy, "flattens and shards the parameters"),
    (strategies.ModelParallelStrategy, "shards the parameters"),
    (strategies.XLAStrategy, _XLA),
    (strategies.SingleDeviceXLAStrategy, _XLA),
    (strategies.DDPStrategy, None),
    (strategies.ParallelStrategy, "trains in several processes, which would drift apart"),
    (strategies.SingleDeviceStrategy, None),
    (strategies.Strategy, "treats optimizers in a way that is unknown here"),
)


def check_served(strategy: strategies.Strategy) -> None:
    if obstacle := next(why for kind, why in _OBSTACLES if isinstance(strategy, kind)):
        raise ConflictError(
            f"OptimizerManagerCallback cannot serve {type(strategy).__name__}, which {obstacle}. "
            "Use strategy='ddp', or train on one device with strategy='auto' and devices=1."
        )


class _StandIn(OptimizerManager):
    """A manager for code that was written for the optimizer inside it."""

    @property
    def optimizer(self) -> Optimizer:
        """Where `LearningRateMonitor` looks, to name the rates and to see each optimizer once."""
        return self._table.optimizer

    def __getattr__(self, name: str) -> Any:
        """Methods of the optimizer's own, such as `eval()` of a schedule-free one."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._table.optimizer, name)


@attrs.define(eq=False)
class Takeover:
    """The managers of one fit, and what they did to the module."""

    module: LightningModule
    managers: tuple[OptimizerManager, ...]
    _wrapper: nn.Module | None  # What the strategy trains: the module, or DDP around it.
    _flags: dict[Tensor, bool]  # The first `requires_grad`; after `finish`, only where it changed.

    @classmethod
    def begin(cls, trainer: Trainer, module: LightningModule, options: Any) -> "Takeover":
        real = [each for each in trainer.optimizers if not isinstance(each, _MockOptimizer)]
        if managers := tuple(_manage(optimizer, trainer, module, options) for optimizer in real):
            # Only assigning the whole list renews the proxies that Lightning steps.
            trainer.strategy.optimizers = list(managers)
        if type(trainer.strategy).load_optimizer_state_dict is _PLAIN_LOAD and managers:
            vars(trainer.strategy)[_PLAIN_LOAD.__name__] = partial(_load, managers)
        flags: dict[Tensor, bool] = {p: p.requires_grad for p in module.parameters()}
        return cls(module, managers, trainer.strategy.model, flags)

    def finish(self, trainer: Trainer) -> None:
        """Tell the fit's changes from those that the user makes afterwards."""
        vars(trainer.strategy).pop(_PLAIN_LOAD.__name__, None)
        self._flags = {p: flag for p, flag in self._flags.items() if p.requires_grad != flag}
        if isinstance(self._wrapper, DistributedDataParallel):  # Lightning has discarded it.
            Replica.of(self._wrapper).retire()
            for manager in self.managers:
                manager._ranks.go_alone()
        self._wrapper = None

    def undo(self) -> None:
        """Give the module back frozen as it came, for `configure_optimizers` to see again."""
        for manager in self.managers:
            if isinstance(manager, _StandIn) and not manager._table.is_closed:
                manager.unwrap(force=True)
        for tensor, flag in self._flags.items():
            tensor.requires_grad_(flag)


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
    if manager._ranks.engine is None:  # The module knows nothing of the wrapper around it.
        manager._ranks.run_on(engine_for(manager._table, trainer.strategy.model))
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, LRScheduler) and config.scheduler.optimizer is optimizer:
            manager.attach(config.scheduler)
    return manager


def expect_resized(module: LightningModule, weights: Mapping[str, Any], *_: Any) -> None:
    """Weights load before any callback sees them. The user's own loads keep torch's check."""
    if module._trainer is not None and module._trainer.ckpt_path is not None:
        match_shapes(module, weights)
