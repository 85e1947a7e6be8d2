"""A verb's traits, each declared once and without a default, and the one way into a verb."""

import enum
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import attrs

from optimgr._guard import Admits
from optimgr._native.tensors import never_compiled

F = TypeVar("F", bound=Callable[..., Any])


class Effect(enum.IntEnum):
    """What a verb does. From `STATE` on, every rank must call it alike."""

    REPORTS = enum.auto()  # It reads the manager.
    CLEARS = enum.auto()  # It clears gradients, which a closure's worker threads may do.
    LOOKS = enum.auto()  # It reads the model's parameters too, past what FSDP has gathered.
    LOCAL = enum.auto()  # What it changes is one rank's own affair.
    REDIRECTS = enum.auto()  # That too. From here on, a step that was captured is out of date.
    STATE = enum.auto()  # It changes state or options, but not what trains.
    REWINDS = enum.auto()  # It goes back to something saved, which an engine must follow.
    LIMITS = enum.auto()  # It makes less train. From here on, ranks need an engine to stay alike.
    ADMITS = enum.auto()  # It may take in the tensors that it names.
    SYNCS = enum.auto()  # It may take in any of the model's, and reports what was edited by hand.
    RESIZES = enum.auto()


@attrs.frozen(kw_only=True)
class VerbSpec:
    """No verb enters a graph: all are kept from `torch.compile`."""

    name: str
    effect: Effect
    ordered: bool  # Whether the order of its targets matters, so that ranks must agree on it.
    in_plans: bool  # Whether an entry of a plan may call it.


VERBS: dict[str, VerbSpec] = {}  # Filled in as the manager declares them.


def verb(effect: Effect, *, ordered: bool, in_plans: bool, name: str = "") -> Callable[[F], F]:
    """Declare a method of the manager. See `VerbSpec`. `name` is the one that users know it by."""
    changes, reports = effect >= Effect.LOCAL, effect is Effect.REPORTS
    settling = changes and effect is not Effect.SYNCS
    concerns_ranks = effect not in (Effect.REPORTS, Effect.CLEARS, Effect.LOCAL, Effect.REDIRECTS)
    outdates_graphs = effect >= Effect.REDIRECTS

    def declare(method: F) -> F:
        spec = VerbSpec(
            name=name or method.__name__, effect=effect, ordered=ordered, in_plans=in_plans
        )
        VERBS[method.__name__] = spec

        def carry_out(manager: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            (team := manager._team).catch_up(settling=settling)
            if concerns_ranks:
                result = team.ranks.carry_out(spec, method, (manager, *args), kwargs)
            else:
                result = method(manager, *args, **kwargs)
            for store in team.stores if outdates_graphs else ():
                store.backends.outdate_graph(spec.name)
            return result

        @never_compiled
        @wraps(method)
        def call(manager: Any, /, *args: Any, **kwargs: Any) -> Any:
            guard = manager._guard
            if reports and guard.admits == Admits.REPORTS and guard.is_mine:
                return method(manager, *args, **kwargs)
            return guard.run(changes, carry_out, manager, args, kwargs)

        return cast(F, call)

    return declare


def local(effect: Effect) -> Callable[[F], F]:
    """For a verb that one rank may call alone. No plan calls those."""
    assert effect < Effect.STATE
    return verb(effect, ordered=False, in_plans=False)
