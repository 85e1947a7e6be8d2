"""The optimizers in a race: stock torch in each of its implementations, and the manager."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, optim
from torch.nn import Parameter
from torch.optim import Optimizer

from optimgr import OptimizerManager
from optimgr._bench.settings import Settings, Stream

# Large enough that one lost update, or one lost weight decay, is far outside the tolerance.
LEARNING_RATE = 0.01

_NAMES = "SGD Adam AdamW Adagrad RMSprop Adamax NAdam RAdam Adadelta Rprop ASGD"
OPTIMIZERS = {name.lower(): getattr(optim, name) for name in _NAMES.split()}
OPTIMIZERS["sgd"] = partial(optim.SGD, momentum=0.9)
# For workloads with sparse gradients. `--optimizer` does not offer them.
_KINDS = OPTIMIZERS | {"plain sgd": optim.SGD, "sparseadam": optim.SparseAdam}

Build = Callable[[Iterable[Tensor]], Optimizer]


def stock(settings: Settings, params: Iterable[Tensor], **options: bool) -> Optimizer:
    rate = 1.0 if settings.optimizer == "adadelta" else LEARNING_RATE  # Its steps start tiny.
    return cast(Optimizer, _KINDS[settings.optimizer](params, lr=rate, **options))


def managed(settings: Settings, params: Iterable[Tensor], **options: Any) -> OptimizerManager:
    return OptimizerManager(stock(settings, params), backend=cast(Any, settings.backend), **options)


def peers(settings: Settings) -> dict[str, Build]:
    """The stock optimizers to race against, by name, ending with the most specialised."""
    builds: dict[str, Build] = {}
    for name in ("default", "foreach", "fused"):
        options: dict[str, Any] = {} if name == "default" else {name: True}
        with suppress(TypeError, RuntimeError):  # It depends on class, device and version of torch.
            step_once(settings, build := partial(stock, settings, **options))
            builds[name] = build
    return builds


def most_specialised(settings: Settings) -> tuple[str, Build]:
    """Fused where that exists, and otherwise foreach."""
    return list(peers(settings).items())[-1]


def fit_gradient(settings: Settings, gradient: Tensor) -> Tensor:
    """A copy of a whole tensor's gradient, in the layout that the optimizer takes."""
    return gradient.to_sparse() if settings.optimizer == "sparseadam" else gradient.clone()


def step_once(settings: Settings, build: Build) -> Optimizer:
    """An optimizer of one tiny tensor after one step, which has loaded whatever it needs."""
    optimizer = build([param := Parameter(Stream(settings, "once").values(4))])
    param.backward(fit_gradient(settings, torch.ones_like(param)))
    optimizer.step()
    return optimizer


def state_copies(settings: Settings) -> int:
    """How many tensors of a parameter's size the optimizer keeps for it."""
    (state,) = step_once(settings, partial(stock, settings)).state.values()
    return sum(value.dim() > 0 for value in state.values())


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
