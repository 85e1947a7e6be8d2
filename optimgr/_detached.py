"""Run a module so that gradient reaches its inputs and not its weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import compiler, nn

from optimgr._errors import InvalidTypeError
from optimgr._native.shadows import Shadows, check


def detached(module: nn.Module) -> Callable[..., Any]:
    """A callable that runs `module`, and passes gradient to its inputs but none to its weights.

    Every call uses the weights, layers, hooks and train or eval mode of that moment, so it can be
    made once. No parameter is copied. Buffers are, so running statistics stay as they are. Hooks
    fire, and receive a stand-in for their module. Of a compiled or DDP module, the inner one runs,
    uncompiled.

    A weight that `module` reaches through a global variable or through an object that is no
    module, function or plain container is not seen, and still gets its gradient.

    Example:
        >>> import torch
        >>> encoder, x = nn.Linear(3, 2), torch.ones(3, requires_grad=True)
        >>> detached(encoder)(x).sum().backward()
        >>> x.grad is not None, encoder.weight.grad is None
        (True, True)

    Raises:
        OptimgrError: If `module` is no module, is sharded by FSDP or is TorchScript, or, on the
            call, if it has lazy parameters that are not initialised yet.
    """
    if not isinstance(module, nn.Module):
        raise InvalidTypeError(
            f"detached() takes a torch.nn.Module, not a {type(module).__name__}. Pass the module "
            "itself; for a tensor, use tensor.detach()."
        )
    for name, layer in module.named_modules():
        check(name, layer)
    return partial(_run, module)


def _run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # Shadows cannot be traced. As a decorator, `disable` would import the compiler for all.
    run = compiler.disable(_run_shadow) if compiler.is_compiling() else _run_shadow
    return run(module, args, kwargs)


def _run_shadow(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return Shadows(module).of(module)(*args, **kwargs)
