"""Giving a tensor another size while it stays the same object."""

import torch
from torch import Tensor

from optimgr._errors import ConflictError


def resize_in_place(tensor: Tensor, values: Tensor) -> None:
    """Make `values` the memory of `tensor`, and clear its gradient. Hooks stay.

    Assigning `.data` would leave autograd expecting the old shape while an old loss is alive.
    """
    tensor.grad = None
    with torch.inference_mode(False):
        if tensor.requires_grad:
            # Graphs made so far end in this node; later ones get a new one. It would broadcast
            # the gradient of a single row over all, and misplace that of reordered rows.
            torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_refuse)
        with torch.no_grad():
            tensor.set_(values)  # type: ignore[call-overload]


def _refuse(_: object) -> None:
    raise ConflictError(
        "This loss was computed before one of its parameters was resized. Call backward() before "
        "grow() or prune(), or compute the loss again."
    )
