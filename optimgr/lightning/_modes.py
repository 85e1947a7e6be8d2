"""Keeping normalisation layers right when a validation hook freezes or thaws them.

Lightning notes each module's `training` before validation and assigns it back afterwards. That
would wake a layer that was frozen in between, and leave one that was thawed in eval mode for good.
"""

from collections.abc import Iterable

from torch import nn

from optimgr._manager import OptimizerManager

Held = dict[nn.Module, nn.Module | None]


def held_layers(managers: Iterable[OptimizerManager]) -> Held:
    """Each held layer with its parent."""
    return {
        layer: up for manager in managers for layer, up in manager._table.holds.layers().items()
    }


def mend(before: Held, after: Held) -> None:
    """Put each layer whose hold began or ended during validation in the mode of its parent."""
    for layer, parent in (before | after).items():
        if (layer in before) != (layer in after):
            layer.train(parent is None or parent.training)
