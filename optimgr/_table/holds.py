"""Normalisation layers that act as in eval mode, whatever `model.train()` says."""

import weakref
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from itertools import islice
from typing import Any, ClassVar, TypeAlias

from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from optimgr._table.model import direct_parameters, parameters

Layers: TypeAlias = Mapping[nn.Module, nn.Module | None]  # Each with its parent, if that is known.
_MEAN, _VARIANCE, _COUNT = "running_mean", "running_var", "num_batches_tracked"


class _StandIn:
    """Stands in for a method of one layer."""

    method: ClassVar[str]

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = weakref.ref(layer)  # The layer holds this.

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model has no manager to release it, so it gets the ordinary method.
        return partial, (getattr(type(self.layer()), self.method), self.layer())


class _KeptStatistics(_StandIn):
    """`update_bn` and its like clear statistics for the next passes to fill, as these would not."""

    method = "reset_running_stats"

    def __call__(self) -> None:
        pass


class _WholeReset(_StandIn):
    """Initialising a layer, as a lazy one does itself, includes its statistics."""

    method = "reset_parameters"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer()
        kept = vars(layer).pop(_KeptStatistics.method)
        try:
            return type(layer).reset_parameters(layer, *args, **kwargs)
        finally:
            vars(layer)[kept.method] = kept


class _HeldTrain(_StandIn):
    """Remembers which mode to go back to.

    A forward hook could do the same, but compiled models ignore hooks that are added later.
    """

    method = "train"

    def __init__(self, layer: nn.Module, parent: nn.Module | None) -> None:
        super().__init__(layer)
        self.parent = (lambda: None) if parent is None else weakref.ref(parent)
        self.displaced: dict[str, Tensor] = {}  # See `_undo_clearing`.
        self._note(layer.training)

    def __call__(self, mode: bool = True) -> Any:
        self._note(mode)
        return type(self.layer()).train(self.layer(), False)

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
            self._holds[layer] = _hold_on(layer) or _put_hold_on(layer, parent)
            self._index(layer)
        for layer in layers:
            type(layer).train(layer, False)

    def release(self, layers: Iterable[nn.Module]) -> None:
        modes = {}
        for layer in layers:
            self._holds.pop(layer, None)
            if hold := _hold_on(layer):
                modes[layer] = hold.mode()
                for kind in _HeldTrain, _KeptStatistics, _WholeReset:
                    vars(layer).pop(kind.method, None)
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


def _put_hold_on(layer: nn.Module, parent: nn.Module | None) -> _HeldTrain:
    _watch_assignments()
    hold = _HeldTrain(layer, parent)
    vars(layer).update({s.method: s for s in (hold, _KeptStatistics(layer), _WholeReset(layer))})
    return hold


@cache
def _watch_assignments() -> None:
    register_module_buffer_registration_hook(_undo_clearing)


def _undo_clearing(layer: nn.Module, name: str, new: Tensor | None) -> None:
    """Lightning's weight averaging assigns zeros and ones, and then ends with `count *= 0`.

    Only that last step, which assigns the count to itself, tells it from loading other values.
    """
    if name not in (_MEAN, _VARIANCE, _COUNT) or (hold := _hold_on(layer)) is None:
        return
    old, count = getattr(layer, name, None), getattr(layer, _COUNT, None)
    if hold.layer() is not layer or old is None or new is None or count is None:
        return
    if name != _COUNT:
        hold.displaced |= {name: old, _COUNT: count.clone()}
        return
    before, hold.displaced = hold.displaced, {}
    mean, variance = getattr(layer, _MEAN), getattr(layer, _VARIANCE)
    if new is old and len(before) == 3 and not (count or mean.any() or (variance != 1).any()):
        for key, values in before.items():
            if (cleared := getattr(layer, key)).shape == values.shape:
                cleared.copy_(values)


def _hold_on(layer: nn.Module) -> _HeldTrain | None:
    hold = vars(layer).get("train")
    return hold if isinstance(hold, _HeldTrain) else None
