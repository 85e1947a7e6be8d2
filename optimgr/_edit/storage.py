"""Giving a tensor other values, or another size, while it stays the same object."""

from collections.abc import Callable

import torch
from torch import Tensor

from optimgr._errors import ConflictError
from optimgr._kernels.layout import require_memory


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


def _refuse(_: object) -> None:
    raise ConflictError(
        "This loss was computed before one of its parameters was resized. Call backward() before "
        "grow() or prune(), or compute the loss again."
    )
