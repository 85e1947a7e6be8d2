"""The optimizers in a race: stock torch in each of its implementations, and the manager."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, optim
from torch.nn import Parameter
from torch.optim import Optimizer

from optimgr import OptimizerManager
from optimgr._bench.settings import Settings

# Large enough that one lost update, or one lost weight decay, is far outside the tolerance.
LEARNING_RATE = 0.01

WITH_KERNEL: dict[str, Callable[..., Optimizer]] = {
    "sgd": partial(optim.SGD, momentum=0.9),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
}
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = WITH_KERNEL | {
    "adamax": optim.Adamax,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
    "adadelta": optim.Adadelta,
    "rprop": optim.Rprop,
    "asgd": optim.ASGD,
}

Build = Callable[[Iterable[Tensor]], Optimizer]


def stock(settings: Settings, params: Iterable[Tensor], **options: bool) -> Optimizer:
    return OPTIMIZERS[settings.optimizer](params, lr=LEARNING_RATE, **options)


def managed(settings: Settings, params: Iterable[Tensor], **options: Any) -> OptimizerManager:
    return OptimizerManager(stock(settings, params), backend=cast(Any, settings.backend), **options)


def peers(settings: Settings) -> dict[str, Build]:
    """The stock optimizers to race against, by name, ending with the most specialised."""
    if settings.optimizer not in WITH_KERNEL:
        # The manager runs this optimizer's own code, so the question is what wrapping costs.
        return {"unwrapped": partial(stock, settings)}
    builds: dict[str, Build] = {
        "default": partial(stock, settings),
        "foreach": partial(stock, settings, foreach=True),
        "fused": partial(stock, settings, fused=True),
    }
    return {name: build for name, build in builds.items() if _can_step(settings, build)}


def step_once(settings: Settings, build: Build) -> Optimizer:
    """An optimizer of one tiny tensor after one step, which has loaded whatever it needs."""
    param = Parameter(torch.zeros(4, device=settings.device))
    optimizer = build([param])
    param.sum().backward()
    optimizer.step()
    return optimizer


def state_copies(settings: Settings) -> int:
    """How many tensors of a parameter's size the optimizer keeps for it."""
    (state,) = step_once(settings, partial(stock, settings)).state.values()
    return sum(value.dim() > 0 for value in state.values())


def _can_step(settings: Settings, build: Build) -> bool:
    """Which implementations exist depends on the class, the device and the version of torch."""
    try:
        step_once(settings, build)
    except (TypeError, RuntimeError):
        return False
    return True


def exchange(optimizer: Optimizer, old: list[Parameter], new: list[Parameter]) -> None:
    """Swap parameters: by the manager's verbs, or by hand in one pass over a stock list."""
    if isinstance(optimizer, OptimizerManager):
        optimizer.remove(old)
        optimizer.add(new)
        return

    (group,) = optimizer.param_groups
    gone = set(map(id, old))
    group["params"] = [param for param in group["params"] if id(param) not in gone]
    group["params"] += new
    for param in old:
        optimizer.state.pop(param, None)
    if isinstance(optimizer, optim.Adagrad):  # It makes its state in its constructor.
        optimizer.state.update(optim.Adagrad(new, **optimizer.defaults).state)
    elif isinstance(optimizer, optim.SGD) and group["fused"]:  # It cannot mix fresh with old.
        optimizer.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in new})
