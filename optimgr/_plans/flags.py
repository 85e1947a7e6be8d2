"""Giving a model back frozen as it came, before a trainer builds another optimizer on it."""

from torch import Tensor, nn

Flags = dict[Tensor, bool]  # The `requires_grad` that each tensor came with.


def of(model: nn.Module) -> Flags:
    return {tensor: tensor.requires_grad for tensor in model.parameters()}


def changed(flags: Flags) -> Flags:
    """For the end of a run, to tell its changes from those that the user makes afterwards."""
    return {tensor: flag for tensor, flag in flags.items() if tensor.requires_grad != flag}


def restore(flags: Flags) -> None:
    for tensor, flag in flags.items():
        tensor.requires_grad_(flag)
