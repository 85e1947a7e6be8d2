"""Autograd hooks that report which tensors got a gradient."""

from collections.abc import Iterable

from torch import Tensor

from optimgr._torch_private import add_gradient_hook, gradient_hooks


class Tracker:
    """`pending` holds every watched tensor that has a gradient, and some that no longer do."""

    def __init__(self) -> None:
        self.pending: set[Tensor] = set()
        self._report = self.pending.add

    def __reduce__(self) -> tuple[type["Tracker"], tuple[()]]:
        return Tracker, ()  # Copies of tensors come without hooks.

    def watch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_leaf:
                add_gradient_hook(tensor, self, self._report)
            if tensor.grad is not None:
                self.pending.add(tensor)

    def unwatch(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            gradient_hooks(tensor).pop(self, None)
        if self.pending:
            self.pending.difference_update(tensors)
