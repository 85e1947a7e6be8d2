"""What a dense gradient stands for, when that is less than all of its parameter.

Both kinds of limit belong to one gradient, and users discard gradients without telling anyone. So
a hook ends them at the next backward pass.
"""

import weakref
from typing import Any

from torch import Tensor

from optimgr._native.tensors import add_gradient_hook, gradient_hooks
from optimgr._regions.geometry import Region

_NOTE = "_optimgr_covers"
_RESTRICTED = "_optimgr_restricted"


def limit(parameter: Tensor, region: Region) -> None:
    """Note on a gradient that was padded by `grow` which elements it was computed for."""
    vars(parameter.grad)[_NOTE] = region
    add_gradient_hook(parameter, _NOTE, _lift)


def of(gradient: Tensor) -> Region | None:
    return vars(gradient).get(_NOTE)


def restrict(
    parameter: Tensor, restrictions: dict[int, Any], slot: int, more: list[Region], only: bool
) -> None:
    """They are dropped once backward makes a gradient in the place of the present one."""
    if not only and parameter.grad is None and _RESTRICTED in gradient_hooks(parameter):
        del gradient_hooks(parameter)[_RESTRICTED]
        restrictions.pop(slot, None)  # They were for a gradient that has been discarded.
    restrictions[slot] = [] if only else restrictions.get(slot, [])
    restrictions[slot] += more
    if parameter.grad is None:
        return
    gradient = weakref.ref(parameter.grad)

    def check(parameter: Tensor) -> None:
        if parameter.grad is not gradient():
            restrictions.pop(slot, None)
            del gradient_hooks(parameter)[_RESTRICTED]

    add_gradient_hook(parameter, _RESTRICTED, check)


def forget(parameter: Tensor) -> None:
    gradient_hooks(parameter).pop(_RESTRICTED, None)
    _lift(parameter)


def _lift(parameter: Tensor) -> None:
    if gradient_hooks(parameter).pop(_NOTE, None) and parameter.grad is not None:
        vars(parameter.grad).pop(_NOTE, None)
