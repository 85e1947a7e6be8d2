"""Normalisation layers that act as in eval mode, whatever `model.train()` says."""

import weakref
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from torch import nn

from optimgr._table.model import direct_parameters, parameters

Layers: TypeAlias = Mapping[nn.Module, nn.Module | None]  # Each with its parent, if that is known.


class _HeldTrain:
    """Stands in for a layer's `train`, and remembers which mode to go back to.

    A forward hook could do the same, but compiled models ignore hooks that are added later.
    """

    def __init__(self, layer: nn.Module, parent: nn.Module | None) -> None:
        self._layer: Any = weakref.ref(layer)  # The layer holds this.
        self.parent = (lambda: None) if parent is None else weakref.ref(parent)
        self._note(layer.training)

    def __call__(self, mode: bool = True) -> Any:
        self._note(mode)
        return type(self._layer()).train(self._layer(), False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model has no manager to release it, so it gets the ordinary method.
        return partial, (type(self._layer()).train, self._layer())

    def mode(self) -> bool:
        parent = self.parent() if self._follows_parent else None
        return self._asked if parent is None else parent.training

    def _note(self, mode: bool) -> None:
        # Trainers leave eval mode by assigning `training`, which is only seen on the parent.
        self._asked, self._follows_parent = mode, getattr(self.parent(), "training", None) == mode


class Holds:
    """The layers that one manager has held. As with `requires_grad`, any manager can undo that.

    A layer's own `train` may raise, so it is called once all else is done.
    """

    def __init__(self) -> None:
        self._holds: dict[nn.Module, _HeldTrain] = {}
        # By a tensor's id, layers that may go with it. It is made when it is needed.
        self._owners: dict[int, set[weakref.ref[nn.Module]]] | None = None
        self._firsts: dict[int, list[int]] = {}  # For it, by a parent's id: its first tensor's.

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._holds and self._holds[layer] is _hold_on(layer)

    def __bool__(self) -> bool:
        return bool(self._holds)

    def layers(self) -> dict[nn.Module, nn.Module | None]:
        return {layer: hold.parent() for layer, hold in self._holds.items() if layer in self}

    def mode_of(self, layer: nn.Module) -> bool:
        """The one that it goes back to."""
        return self._holds[layer].mode()

    def hold(self, layers: Layers) -> None:
        for layer, parent in layers.items():
            self._holds[layer] = vars(layer)["train"] = _hold_on(layer) or _HeldTrain(layer, parent)
            self._index(layer)
        for layer in layers:
            type(layer).train(layer, False)

    def release(self, layers: Iterable[nn.Module]) -> None:
        modes = {}
        for layer in layers:
            self._holds.pop(layer, None)
            if hold := _hold_on(layer):
                modes[layer] = hold.mode()
                del vars(layer)["train"]
        for layer, mode in modes.items():
            layer.train(mode)

    def release_owners(self, ids: Collection[int]) -> None:
        """Release each layer that has a parameter with one of these ids.

        A layer without parameters goes when all those of the module around it do.
        """
        if self._owners is None:
            self._owners = {}
            for layer in self._holds:
                self._index(layer)
        near = dict.fromkeys(layer() for key in ids for layer in self._owners.get(key, ()))
        held = (layer for layer in near if layer is not None and layer in self)
        self.release([layer for layer in held if self._goes_with(layer, ids)])

    def forget_owners(self) -> None:
        """For when layers may have new parameters."""
        self._owners, self._firsts = None, {}

    def _goes_with(self, layer: nn.Module, ids: Collection[int]) -> bool:
        if own := direct_parameters(layer):
            return any(id(tensor) in ids for tensor in own)
        parent = self._holds[layer].parent()
        return parent is not None and all(id(tensor) in ids for _, tensor in parameters(parent))

    def _index(self, layer: nn.Module) -> None:
        if self._owners is None:
            return
        keys, parent = list(map(id, direct_parameters(layer))), self._holds[layer].parent()
        if not keys and parent is not None:
            if id(parent) not in self._firsts:
                self._firsts[id(parent)] = [id(p) for _, p in islice(parameters(parent), 1)]
            keys = self._firsts[id(parent)]
        for key in keys:
            self._owners.setdefault(key, set()).add(weakref.ref(layer))


def _hold_on(layer: nn.Module) -> _HeldTrain | None:
    hold = vars(layer).get("train")
    return hold if isinstance(hold, _HeldTrain) else None
