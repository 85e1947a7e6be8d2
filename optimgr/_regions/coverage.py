"""A dense gradient that was padded by `grow` covers only the elements it was computed for.

The note sits on the gradient and so goes away with it. Another backward pass ends it too.
"""

from torch import Tensor

from optimgr._regions.geometry import Region
from optimgr._torch_private import add_gradient_hook, gradient_hooks

_NOTE = "_optimgr_covers"


def limit(parameter: Tensor, region: Region) -> None:
    vars(parameter.grad)[_NOTE] = region
    add_gradient_hook(parameter, _NOTE, lift)


def of(gradient: Tensor) -> Region | None:
    region: Region | None = vars(gradient).get(_NOTE)
    return region


def lift(parameter: Tensor) -> None:
    if gradient_hooks(parameter).pop(_NOTE, None) and parameter.grad is not None:
        vars(parameter.grad).pop(_NOTE, None)
