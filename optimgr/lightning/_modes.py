"""Keeping held layers in the right mode, which Lightning undoes after validation."""

from collections.abc import Iterable

from torch import nn

from optimgr._manager import OptimizerManager
from optimgr._plans import insides

Held = dict[nn.Module, nn.Module | None]


def held_layers(managers: Iterable[OptimizerManager]) -> Held:
    """Each held layer with its parent."""
    return {layer: up for each in managers for layer, up in insides.held_layers(each).items()}


def mend(before: Held, after: Held) -> None:
    """Put each layer whose hold began or ended during validation in the mode of its parent.

    Lightning assigns back the `training` that it had before, which would wake one that was frozen.
    """
    for layer, parent in (before | after).items():
        if (layer in before) != (layer in after):
            layer.train(parent is None or parent.training)
