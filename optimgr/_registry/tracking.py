"""Autograd hooks that report which tensors got a gradient."""

from collections.abc import Iterable
from itertools import islice
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._registry.registry import Registry
from optimgr._torch_private import add_gradient_hook, body_of, gradient_hooks


class Tracker:
    """`pending` has the slot of every watched tensor that has a gradient, and of some that had one.

    Hooks reach nothing but that set: the collector cannot break a cycle that runs through one.
    """

    def __init__(self, registry: Registry) -> None:
        self.pending = pending = set[int]()
        self._registry = registry
        self._report = lambda slot, _: pending.add(slot)
        self._key = object()
        self._may_be_stale = False
        self._canary = 0, 0  # A slot and its tensor's body, which show a swap of the whole model.

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, (self._registry,)  # Copies of tensors come without hooks.

    def watch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            slot = self._registry.slot_of(tensor)
            if tensor.is_leaf:
                # A method is the smallest callable that binds an argument.
                add_gradient_hook(tensor, self._key, MethodType(self._report, slot))
            if tensor.grad is not None:
                self.pending.add(slot)
            if not self._canary[0]:
                self._canary = slot, body_of(tensor)

    def unwatch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            gradient_hooks(tensor).pop(self._key, None)
            self.pending.discard(slot := self._registry.slot_of(tensor))
            if slot == self._canary[0]:
                self._canary = 0, 0

    def candidates(self) -> Ints:
        tensors, (canary, body) = self._registry.tensors, self._canary
        if canary and body_of(tensors[canary]) != body:
            self._canary = 0, 0
            self.watch(self._registry.tensors_at(self._registry.everything()))
        elif not canary:
            self.watch([tensors[slot] for slot in islice(self.pending, 1)])
        if self._may_be_stale:  # Gradients are being cleared by other means, or not at all.
            self.pending -= {slot for slot in self.pending if tensors[slot].grad is None}
        self._may_be_stale = True
        return np.fromiter(self.pending, np.int64, len(self.pending))

    def tensors(self, *, clear: bool) -> list[Tensor]:
        tensors = list(map(self._registry.tensors.__getitem__, self.pending))
        if clear:
            self.pending.clear()
            self._may_be_stale = False
        return tensors
