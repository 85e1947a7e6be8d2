"""Normalisation layers that act as in eval mode, whatever `model.train()` says."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any

from torch import nn

from optimgr._registry.model import direct_parameters


class _HeldTrain:
    """Stands in for a layer's `train`, and remembers which mode to go back to.

    A forward hook could do the same, but compiled models ignore hooks that are added later.
    """

    def __init__(self, layer: nn.Module, parent: nn.Module | None) -> None:
        self.layer, self.parent, self.holders = layer, parent, 0
        self(layer.training)

    def __call__(self, mode: bool = True) -> nn.Module:
        self.asked = mode
        # Trainers leave eval mode by assigning `training`, which is only seen on the parent.
        self.follows_parent = self.parent is not None and self.parent.training == mode
        return type(self.layer).train(self.layer, False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model has no manager to release it, so it gets the ordinary method.
        return partial, (type(self.layer).train, self.layer)

    def mode(self) -> bool:
        if self.parent is not None and self.follows_parent:
            return self.parent.training
        return self.asked


class Holds:
    """The layers that one manager holds, each with its parent where that is known."""

    def __init__(self) -> None:
        self._parents: dict[nn.Module, nn.Module | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"held": [(layer, up, _hold_on(layer).mode()) for layer, up in self.items()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parents = {}
        for layer, parent, mode in state["held"]:
            self.hold(layer, parent)
            layer.train(mode)

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._parents

    def __len__(self) -> int:
        return len(self._parents)

    def items(self) -> Iterator[tuple[nn.Module, nn.Module | None]]:
        return iter(list(self._parents.items()))

    def hold(self, layer: nn.Module, parent: nn.Module | None) -> None:
        if layer not in self._parents:
            if not isinstance(vars(layer).get("train"), _HeldTrain):
                vars(layer)["train"] = _HeldTrain(layer, parent)
            _hold_on(layer).holders += 1
            self._parents[layer] = parent

    def release(self, layer: nn.Module) -> None:
        if layer in self._parents:
            del self._parents[layer]
            hold = _hold_on(layer)
            hold.holders -= 1
            if not hold.holders:
                del vars(layer)["train"]
                layer.train(hold.mode())

    def release_owners(self, ids: Container[int]) -> None:
        """Release each layer that has a parameter with one of these ids."""
        for layer, _ in self.items():
            if any(id(tensor) in ids for tensor in direct_parameters(layer)):
                self.release(layer)


def _hold_on(layer: nn.Module) -> _HeldTrain:
    hold: _HeldTrain = vars(layer)["train"]
    return hold
