"""A module's own tables, and the wrappers that put a prefix before its names."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

from torch import nn

FABRIC_UNDER = ("_forward_module", "_original_module")  # With its strategy's wrapper, and without.
WRAPPED_UNDER = ("_orig_mod", "_checkpoint_wrapped_module", *FABRIC_UNDER)
_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _NormBase as NormLayer
else:  # The base of all layers that keep running statistics.
    NormLayer = next(c for c in nn.BatchNorm1d.__mro__ if issubclass(nn.InstanceNorm1d, c))

# By module, parameters that this thread is to see in the place of those that the module holds.
shown_instead: ContextVar[Mapping[nn.Module, dict[str, nn.Parameter]] | None]
shown_instead = ContextVar("shown_instead", default=None)


def peel(module: nn.Module) -> nn.Module:
    """The module inside wrappers."""
    while True:
        held = children(module)
        inner = held.get(WRAPPED_UNDER[0], held.get(WRAPPED_UNDER[1], held.get(FABRIC_UNDER[1])))
        if isinstance(module, _PARALLEL):
            inner = module.module
        if inner is None:
            return module
        module = inner


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The direct submodules, aliases included, without a copy."""
    try:
        return module._modules
    except AttributeError:
        return dict(module.named_children())


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The direct parameters, tied ones included, without a copy."""
    try:
        held = module._parameters
    except AttributeError:
        held = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    shown = shown_instead.get()
    return {**held, **shown[module]} if shown and module in shown else held


def bare_module(
    parameters: Mapping[str, nn.Parameter | None], inside: Mapping[str, nn.Module | None]
) -> nn.Module:
    """Unlike `register_parameter`, it takes any name that another class of module could have."""
    module = nn.Module()
    vars(module).update(_parameters=parameters, _modules=inside)
    return module
