"""Giving a tensor another size while it stays the same object."""

import torch
from torch import Tensor


@torch.no_grad()
def resize_in_place(tensor: Tensor, values: Tensor) -> None:
    """Make `values` the memory of `tensor`, and clear its gradient. Hooks stay.

    Assigning `.data` would leave autograd expecting the old shape while an old loss is alive.
    """
    tensor.grad = None
    tensor.set_(values)  # type: ignore[call-overload]
