"""The one way into a verb: through the guard, a catch-up, and the other ranks."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from optimgr._edit.catching_up import catch_up
from optimgr._native.tracing import never_compiled
from optimgr._verbs.spec import VERBS, Effect, VerbSpec

F = TypeVar("F", bound=Callable[..., Any])


def verb(effect: Effect, *, ordered: bool, in_plans: bool) -> Callable[[F], F]:
    """Declare a method of the manager. See `VerbSpec`."""
    changes = effect >= Effect.LOCAL
    settling = changes and effect is not Effect.SYNCS
    concerns_ranks = effect not in (Effect.REPORTS, Effect.LOCAL)

    def declare(method: F) -> F:
        spec = VerbSpec(name=method.__name__, effect=effect, ordered=ordered, in_plans=in_plans)
        VERBS[spec.name] = spec

        def carry_out(manager: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            catch_up(manager._table, manager._store, settling=settling)
            if concerns_ranks:
                return manager._ranks.carry_out(spec, method, (manager, *args), kwargs)
            return method(manager, *args, **kwargs)

        @never_compiled
        @wraps(method)
        def call(manager: Any, /, *args: Any, **kwargs: Any) -> Any:
            return manager._guard.run(changes, carry_out, manager, args, kwargs)

        return cast(F, call)

    return declare


def local(effect: Effect) -> Callable[[F], F]:
    """For a verb that one rank may call alone. No plan calls those."""
    assert effect <= Effect.LOCAL
    return verb(effect, ordered=False, in_plans=False)
