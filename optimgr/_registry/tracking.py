"""Autograd hooks that report which tensors got a gradient."""

from array import array
from collections.abc import Iterable
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._native.tensors import add_gradient_hook, body_of, gradient_hooks
from optimgr._registry.registry import Registry


class _Pending:
    """A set of slots that reads as an array, without a visit to an int object for each.

    Backward may add to it from another thread at any time, so only what was read is overwritten.
    """

    def __init__(self) -> None:
        self.flags = bytearray()  # By slot.
        self._log = array("q")
        self._is_exact = True  # Whether the log lists nothing that was discarded.

    def add(self, slot: int, _: object = None) -> None:
        if not self.flags[slot]:
            self.flags[slot] = True
            self._log.append(slot)

    def discard(self, slot: int) -> None:
        if slot < len(self.flags) and self.flags[slot]:
            self.flags[slot] = self._is_exact = False

    def take(self) -> Ints:
        np.frombuffer(self.flags, np.bool_)[slots := self.slots()] = False
        del self._log[: len(slots)]
        return slots

    def slots(self) -> Ints:
        if not self._is_exact:
            logged, self._is_exact = self._log[:], True
            flagged = filter(self.flags.__getitem__, dict.fromkeys(logged))
            self._log[: len(logged)] = array("q", flagged)
        return np.frombuffer(self._log[:], np.int64)


class Tracker:
    """Knows the slot of every watched tensor that has a gradient, and of some that had one.

    Hooks reach nothing but those slots: the collector cannot break a cycle that runs through one.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._pending = _Pending()
        self._report = self._pending.add
        self._key = object()
        self._may_be_stale = False
        self._canary = 0, 0  # A slot and its tensor's body, which show a swap of the whole model.

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, (self._registry,)  # Copies of tensors come without hooks.

    def watch(self, tensors: Iterable[Tensor]) -> None:
        flags = self._pending.flags
        flags += bytes(len(self._registry.tensors) - len(flags))
        for tensor in tensors:
            slot = self._registry.slot_of(tensor)
            if tensor.is_leaf:
                # A method is the smallest callable that binds an argument.
                add_gradient_hook(tensor, self._key, MethodType(self._report, slot))
            if tensor.grad is not None:
                self._pending.add(slot)
            if not self._canary[0]:
                self._canary = slot, body_of(tensor)

    def unwatch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            gradient_hooks(tensor).pop(self._key, None)
            self._pending.discard(slot := self._registry.slot_of(tensor))
            if slot == self._canary[0]:
                self._canary = 0, 0

    def candidates(self) -> Ints:
        tensors, (canary, body) = self._registry.tensors, self._canary
        if canary and body_of(tensors[canary]) != body:
            self._canary = 0, 0
            self.watch(self._registry.tensors_at(self._registry.everything()))
        elif not canary:
            self.watch(self._registry.tensors_at(self._pending.slots()[:1]))
        if self._may_be_stale:  # Gradients are being cleared by other means, or not at all.
            for slot in self._pending.slots().tolist():
                if tensors[slot].grad is None:
                    self._pending.discard(slot)
        self._may_be_stale = True
        return self._pending.slots()

    def reported(self, *, clear: bool) -> Ints:
        if not clear:
            return self._pending.slots()
        self._may_be_stale = False
        return self._pending.take()
