"""Normalisation layers that act as in eval mode, whatever `model.train()` says."""

from collections.abc import Container
from functools import partial
from typing import Any

from torch import nn

from optimgr._registry.model import direct_parameters, parameters


class _HeldTrain:
    """Stands in for a layer's `train`, and remembers which mode to go back to.

    A forward hook could do the same, but compiled models ignore hooks that are added later.
    """

    def __init__(self, layer: nn.Module, parent: nn.Module | None) -> None:
        self.layer, self.parent = layer, parent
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
    """The layers that one manager has held. As with `requires_grad`, any manager can undo that."""

    def __init__(self) -> None:
        self._holds: dict[nn.Module, _HeldTrain] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"held": [(layer, up, self._holds[layer].mode()) for layer, up in self.items()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._holds = {}
        for layer, parent, mode in state["held"]:
            self.hold(layer, parent)
            layer.train(mode)

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._holds and self._holds[layer] is _hold_on(layer)

    def __bool__(self) -> bool:
        return bool(self._holds)

    def __len__(self) -> int:
        return sum(map(self.__contains__, self._holds))

    def items(self) -> list[tuple[nn.Module, nn.Module | None]]:
        """Each layer, with its parent where that is known."""
        return [(layer, hold.parent) for layer, hold in self._holds.items() if layer in self]

    def hold(self, layer: nn.Module, parent: nn.Module | None) -> None:
        self._holds[layer] = vars(layer)["train"] = _hold_on(layer) or _HeldTrain(layer, parent)

    def release(self, layer: nn.Module) -> None:
        self._holds.pop(layer, None)
        if hold := _hold_on(layer):
            del vars(layer)["train"]
            layer.train(hold.mode())

    def release_owners(self, ids: Container[int]) -> None:
        """Release each layer that has a parameter with one of these ids.

        A layer without parameters goes when all those of the module around it do.
        """
        for layer, parent in self.items():
            if own := direct_parameters(layer):
                gone = any(id(tensor) in ids for tensor in own)
            else:
                around = [] if parent is None else [id(tensor) for _, tensor in parameters(parent)]
                gone = bool(around) and all(key in ids for key in around)
            if gone:
                self.release(layer)


def _hold_on(layer: nn.Module) -> _HeldTrain | None:
    hold = vars(layer).get("train")
    return hold if isinstance(hold, _HeldTrain) else None
