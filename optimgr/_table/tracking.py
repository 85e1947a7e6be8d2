"""Autograd hooks that report which tensors got a gradient."""

from array import array
from collections.abc import Iterable
from functools import lru_cache
from types import MethodType

import numpy as np
from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._native.tensors import add_gradient_hook, body_of, gradient_hooks


class _Pending:
    """A set of slots that reads as an array, without a visit to an int object for each.

    Backward may add to it from another thread at any time, so only what was read is overwritten.
    """

    def __init__(self) -> None:
        self.flags = bytearray()  # By slot.
        self.reports = 0  # How many have come to their end.
        self._log = array("q")
        self._is_exact = True  # Whether the log lists nothing that was discarded.

    def add(self, slot: int, reporter: object = None) -> None:
        if not self.flags[slot]:
            self.flags[slot] = True
            self._log.append(slot)
        self.reports += reporter is not None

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

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors  # The table's list, by slot.
        self._pending = _Pending()
        # Ctrl-C in backward is raised on entering a hook. This wrapper counts calls before that.
        self._report, self._lost = lru_cache(maxsize=0)(self._pending.add), 0
        self._key = object()
        self._may_be_stale = False
        self._canary = 0, 0  # A slot and its tensor's body, which show a swap of the whole model.

    def watch(self, slots: Iterable[int] | None = None) -> None:
        """None stands for all."""
        tensors, flags = self._tensors, self._pending.flags
        flags += bytes(len(tensors) - len(flags))
        for slot in range(len(tensors)) if slots is None else slots:
            if (tensor := tensors[slot]) is None or nn.parameter.is_lazy(tensor):
                continue
            if tensor.is_leaf:
                # A method is the smallest callable that binds an argument.
                add_gradient_hook(tensor, self._key, MethodType(self._report, slot))
            if tensor.grad is not None:
                self._pending.add(slot)
            if not self._canary[0]:
                self._canary = slot, body_of(tensor)

    def unwatch(self, slots: Iterable[int]) -> None:
        for slot in slots:
            gradient_hooks(self._tensors[slot]).pop(self._key, None)
            self._pending.discard(slot)
            if slot == self._canary[0]:
                self._canary = 0, 0

    def candidates(self) -> Ints:
        tensors, (canary, body) = self._tensors, self._canary
        if canary and body_of(tensors[canary]) != body:
            self._canary = 0, 0
            self.watch()
        elif not canary:
            self.watch(self._pending.slots()[:1].tolist())
        if self._may_be_stale:  # Gradients are being cleared by other means, or not at all.
            for slot in self._pending.slots().tolist():
                if tensors[slot].grad is None:
                    self._pending.discard(slot)
        self._may_be_stale = True
        return self._pending.slots()

    def reported(self, *, clear: bool) -> Ints:
        if (lost := self._report.cache_info().misses - self._pending.reports) != self._lost:
            self._lost = lost
            self.watch()
        if not clear:
            return self._pending.slots()
        self._may_be_stale = False
        return self._pending.take()
