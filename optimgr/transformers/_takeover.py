"""Putting a manager in the place of the optimizer that a Trainer has prepared."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from transformers import Trainer

from optimgr._errors import ConflictError
from optimgr._manager import OptimizerManager
from optimgr._plans import flags, insides
from optimgr._plans.plan import Plan
from optimgr._plans.schedulers import Schedulers
from optimgr._schedules import layers
from optimgr.transformers._decay import Decay, DecayingManager
from optimgr.transformers._serving import model_of
from optimgr.transformers._weights import BaseWeights

_KEY = "optimgr_callback"  # In the optimizer's state dict.


class Takeover:
    """The manager of one optimizer, which lasts through every `train()` that has that optimizer."""

    def __init__(self, trainer: Trainer, plan: Plan, options: Mapping[str, Any]) -> None:
        self.model, self._plan = model_of(trainer), plan
        proxy, optimizer = _innermost(trainer.optimizer)
        self.build: Callable[..., OptimizerManager] = OptimizerManager
        self.base_weights, self._is_ours = BaseWeights(self.model), False
        if not isinstance(optimizer, OptimizerManager):
            self.build = partial(DecayingManager.under, Decay.followed_by(optimizer, trainer))
            optimizer, self._is_ours = self.build(optimizer, self.model, **options), True
        elif options:
            raise ConflictError(
                f"The Trainer was given a manager, so the callback cannot set {dict(options)}. "
                "Pass the options to that manager, or give the Trainer the plain optimizer."
            )
        self.manager: OptimizerManager = optimizer
        if proxy is None:
            trainer.optimizer = self.manager
        else:  # As on unpickling, which also renews what it keeps for a GradScaler.
            proxy.__setstate__({"optimizer": self.manager})
        self._schedulers, self._flags = Schedulers(self.manager), flags.of(self.model)
        self._unscale = trainer.accelerator.unscale_gradients
        self._wrapper = trainer.model_wrapped if insides.has_engine(self.manager) else None
        # The place in the plan goes with the optimizer: without that, what has run is lost too.
        self._hooks = [
            self.manager.register_state_dict_post_hook(self._save),
            self.manager.register_load_state_dict_pre_hook(self._take_out),
            self.manager.register_load_state_dict_post_hook(self._load),
        ]
        self._arrived: Mapping[str, Any] | None = None
        self._changed: flags.Flags | None = None  # Known once a run has ended.

    def serves(self, trainer: Trainer) -> bool:
        return _innermost(trainer.optimizer)[1] is self.manager

    def follow(self, trainer: Trainer) -> None:
        """A further `train()` brings another scheduler, and may bring another wrapper."""
        self._changed = None
        if trainer.model_wrapped is not self._wrapper:
            insides.run_under(self.manager, trainer.model_wrapped)
            self._wrapper = trainer.model_wrapped
        self._schedulers.follow([] if trainer.lr_scheduler is None else [trainer.lr_scheduler])

    def clip(
        self, original: Callable[..., Any], parameters: Iterable[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        """Where gradients are whole, accelerate's own order of summing keeps the stock rounding."""
        tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        managed = (p for group in self.manager.param_groups for p in group["params"])
        is_all = set(tensors).issuperset(p for p in managed if p.grad is not None)
        if not (is_all and insides.steps_regions(self.manager)):
            return original(tensors, *args, **kwargs)
        self._unscale()
        return self.manager.clip_grad_norm_(*args, **kwargs)

    def finish(self) -> None:
        self._changed = flags.changed(self._flags)

    def retire(self, model: nn.Module) -> None:
        """For another optimizer, which the Trainer builds from what it finds trainable."""
        for hook in self._hooks:
            hook.remove()
        if model is self.model:
            if self._is_ours and not insides.is_unwrapped(self.manager):
                self.manager.unwrap(force=True)
            flags.restore(self._flags if self._changed is None else self._changed)

    def _save(self, _: Any, saved: dict[str, Any]) -> None:
        saved[_KEY] = {"done": list(self._plan.done), "weights": self.base_weights.saved()}

    def _take_out(self, _: Any, saved: dict[str, Any]) -> None:
        self._arrived = saved.pop(_KEY, None)

    def _load(self, _: Any) -> None:
        arrived, self._arrived = self._arrived, None
        if arrived is not None:
            self.base_weights.load(arrived["weights"])
            self._plan.continue_after(arrived["done"])


def _innermost(optimizer: Any) -> tuple[AcceleratedOptimizer | None, Any]:
    """The last of accelerate's proxies, and what it holds."""
    proxy = None
    for each in layers(optimizer, "optimizer"):
        if not isinstance(each, AcceleratedOptimizer):
            return proxy, each
        proxy = each
    return None, None
