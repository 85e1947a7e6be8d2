"""Giving a tensor other values or another size in place."""

import weakref
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from optimgr._errors import ConflictError
from optimgr._kernels.layout import require_memory
from optimgr._native.tensors import may_be_in_a_graph, run_own_gradient_hooks
from optimgr._regions import Piece, RegionGradient
from optimgr._regions.parts import deposit
from optimgr._table import keyed


def resize_in_place(tensor: Tensor, values: Tensor) -> None:
    """Make `values` the memory of `tensor`, and clear its gradient. Hooks stay.

    Assigning `.data` would leave autograd expecting the old shape while an old loss is alive.
    """
    tensor.grad = None
    with torch.inference_mode(False):
        if tensor.requires_grad and may_be_in_a_graph(tensor):
            # Graphs made so far end in this node; later ones get a new one. It would broadcast
            # the gradient of a single row over all, and misplace that of reordered rows.
            torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_outdated(tensor))
        with torch.no_grad():
            tensor.set_(values)  # type: ignore[call-overload]


def check_writable(tensor: Tensor, describe: Callable[[Tensor], str], *, resizing: bool) -> None:
    """Refuse now what torch would refuse in the middle of an edit."""
    require_memory(tensor, describe)
    cause = None
    if tensor.is_inference() and (resizing or not torch.is_inference_mode_enabled()):
        cause = "it was made in inference mode"
    elif not resizing and tensor.layout is torch.strided and tensor.numel():
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        cause = "it is expanded" if any(size > 1 and not step for size, step in pairs) else None
    if cause:
        raise ConflictError(f"Cannot write to {describe(tensor)}: {cause}. Use a clone of it.")


def _outdated(tensor: Tensor) -> Callable[[Any], Any]:
    """Only a keyed table knows where the rows of an earlier look-up are now."""
    held = weakref.ref(tensor) if keyed.of([tensor]) else lambda: None

    def deliver(gradients: tuple[Tensor | None]) -> tuple[None]:
        (gradient,), weight = gradients, held()
        if weight is None or not isinstance(gradient, RegionGradient | None):
            raise ConflictError(
                "This loss was computed before one of its parameters was resized. Call backward() "
                "before grow(), prune() or a look-up of new ids, or compute the loss again."
            )
        for region, values in gradient.terms if gradient is not None else ():
            deposit(weight, Piece(attrs.evolve(region, shape=weight.shape), values))
        run_own_gradient_hooks(weight)
        return (None,)

    return deliver
