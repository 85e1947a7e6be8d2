"""Autograd hooks that report which tensors got a gradient."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._registry.registry import Registry
from optimgr._torch_private import add_gradient_hook, gradient_hooks


class Tracker:
    """`pending` holds by slot every watched tensor that has a gradient, and some that had one."""

    def __init__(self, registry: Registry) -> None:
        self.pending: dict[int, Tensor] = {}
        self._registry = registry
        self._report = self.pending.__setitem__
        self._key = object()  # Not `self`, or any one tensor would keep all others alive.
        self._may_be_stale = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, (self._registry,)  # Copies of tensors come without hooks.

    def watch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            slot = self._registry.slot_of(tensor)
            if tensor.is_leaf:
                # The smallest callable that binds an argument, and it runs no Python code.
                add_gradient_hook(tensor, self._key, MethodType(self._report, slot))
            if tensor.grad is not None:
                self.pending[slot] = tensor

    def unwatch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            gradient_hooks(tensor).pop(self._key, None)
            self.pending.pop(self._registry.slot_of(tensor), None)

    def candidates(self) -> tuple[Ints, list[Tensor]]:
        if self._may_be_stale:  # Gradients are being cleared by other means, or not at all.
            for slot in [slot for slot, tensor in self.pending.items() if tensor.grad is None]:
                del self.pending[slot]
        self._may_be_stale = True
        return np.fromiter(self.pending, np.int64, len(self.pending)), list(self.pending.values())

    def clear(self) -> None:
        self.pending.clear()
        self._may_be_stale = False
