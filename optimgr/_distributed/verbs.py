"""The two decorators by which a manager's methods come to its engine, if it has one.

Both also keep `torch.compile` out of the method.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from optimgr._native.tracing import never_compiled
from optimgr._operations.core import Core

F = TypeVar("F", bound=Callable[..., Any])


def on_every_rank(*, structural: bool) -> Callable[[F], F]:
    """For a verb that all ranks must call alike. A `structural` one may change what trains."""

    def decorate(verb: F) -> F:
        signature = inspect.signature(verb)

        @never_compiled
        @wraps(verb)
        def call(manager: Any, /, *args: Any, **kwargs: Any) -> Any:
            core: Core = manager._core
            if core.engine is None:
                result = verb(manager, *args, **kwargs)
                if structural:
                    core.warn_if_one_of_many(verb.__name__)
                return result
            bound = signature.bind(manager, *args, **kwargs)
            bound.apply_defaults()
            return core.engine.carry_out(
                core,
                verb.__name__,
                bound.arguments,
                lambda: verb(*bound.args, **bound.kwargs),
                structural=structural,
            )

        return cast(F, call)

    return decorate


def looking(method: F) -> F:
    """For a method that reads the model's parameters, and that one rank may call alone."""

    @never_compiled
    @wraps(method)
    def call(manager: Any, /, *args: Any, **kwargs: Any) -> Any:
        core: Core = manager._core
        if core.engine is None:
            return method(manager, *args, **kwargs)
        return core.engine.look(core, lambda: method(manager, *args, **kwargs))

    return cast(F, call)
