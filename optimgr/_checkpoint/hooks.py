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
    """Those on one `method` that are ours to run: from the outside in, and then back."""

    def __init__(self, manager: Optimizer, optimizer: Optimizer, method: str, guard: Guard) -> None:
        self._owners = [manager] if overrides(optimizer, method) else [manager, optimizer]
        self._method, self._guard = method, guard
        self.postponed: list[tuple[Optimizer, Callable[..., Any]]] = []

    def before(self, *saved: dict[str, Any]) -> Any:
        return self._run([], self._owners, "pre", saved)

    def after(self, *saved: dict[str, Any]) -> Any:
        return self._run(self.postponed, self._owners[::-1], "post", saved)

    def _run(self, first: list[Any], owners: list[Optimizer], when: str, saved: Any) -> Any:
        """A hook that is given the dict may return another."""
        kind = f"{self._method}_{when}"
        for owner, hook in first + [(o, h) for o in owners for h in registered_hooks(o, kind)]:
            result = None if isinstance(hook, OwnHook) else self._guard.aside(hook, owner, *saved)
            saved = (result,) if saved and result is not None else saved
        return saved[0] if saved else None
