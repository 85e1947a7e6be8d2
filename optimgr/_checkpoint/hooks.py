"""The `state_dict` and `load_state_dict` hooks of the manager and of the optimizer it wraps."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from optimgr._guard import Guard
from optimgr._native.optimizers import OwnHook, registered_hooks


def overrides(optimizer: Optimizer, method: str) -> bool:
    """Whether its class has a `method` of its own, which must then be called, and runs hooks."""
    return getattr(type(optimizer), method) is not getattr(Optimizer, method)


class Hooks:
    """Those of one optimizer or manager on one `method`."""

    def __init__(self, owner: Optimizer, method: str, guard: Guard, *, ours: bool = True) -> None:
        """They are not `ours` to run where a `method` is called that runs them itself."""
        self._owner, self._method, self._guard, self._ours = owner, method, guard, ours
        self.postponed: list[Callable[..., Any]] = []

    @classmethod
    def of_wrapped(cls, optimizer: Optimizer, method: str, guard: Guard) -> "Hooks":
        return cls(optimizer, method, guard, ours=not overrides(optimizer, method))

    def before(self, *saved: Any) -> Any:
        return self._run([], "pre", saved)

    def after(self, *saved: Any) -> Any:
        return self._run(self.postponed, "post", saved)

    def _run(self, first: list[Any], when: str, saved: Any) -> Any:
        """A hook that is given the dict may return another."""
        registered = registered_hooks(self._owner, f"{self._method}_{when}") if self._ours else []
        for hook in (hook for hook in first + registered if not isinstance(hook, OwnHook)):
            result = self._guard.aside(hook, self._owner, *saved)
            saved = (result,) if saved and result is not None else saved
        return saved[0] if saved else None
