"""Which tensors may be trained."""

from collections.abc import Iterable

import torch
from torch import Tensor

from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._table.reconciling import check_initialised
from optimgr._table.table import ParamTable


def can_train(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def can_require_grad(tensor: Tensor) -> bool:
    """torch refuses to switch it on for one that was made in inference mode."""
    made_there = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return tensor.requires_grad or (can_train(tensor) and not made_there)


def check_trainable(table: ParamTable, tensors: Iterable[Tensor]) -> None:
    rule = table.rule
    for tensor in tensors:
        check_initialised(table, tensor)
        if not can_train(tensor):
            raise InvalidTypeError(
                f"Cannot train {table.describe(tensor)}: its dtype is {tensor.dtype}, which has no "
                "gradient. Leave it out, or convert it to a floating-point dtype."
            )
        if not (tensor.is_leaf or table.optimizer.defaults.get("differentiable")):
            raise InvalidValueError(
                f"Cannot train {table.describe(tensor)}: it is the result of an operation, not a "
                "leaf. Pass the parameter it came from, or wrap it in nn.Parameter."
            )
        if rule.only_matrices and tensor.ndim != 2:
            raise InvalidValueError(
                f"{rule.name} trains only matrices, and {table.describe(tensor)} is none. Give it "
                "to another optimizer."
            )
