"""Staying out of the way of `torch.compile`, tracers and dispatch modes."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from optimgr._native import private

F = TypeVar("F", bound=Callable[..., Any])

_modes = private("_C._len_torch_dispatch_stack", lambda: 1)


def never_compiled(function: F) -> F:
    """Keep `torch.compile` out of `function` and all that it calls.

    It marks the function itself. torch's own decorator wraps it, at a tenth of a small step's time,
    and imports the compiler.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return cast(F, torch.compiler.disable(function))
    vars(function)["_torchdynamo_disable"] = True  # Or a compiled caller would inline it.
    return function


def is_dispatch_watched() -> bool:
    """Whether a tracer or another mode may need to see every operation."""
    return bool(_modes() or torch.jit.is_tracing())


# Whether `torch.vmap` or another of `torch.func`'s transforms is running.
is_transformed: Callable[[], bool] = private("_C._are_functorch_transforms_active", lambda: False)
