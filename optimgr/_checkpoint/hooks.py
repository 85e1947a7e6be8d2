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
        return self._run(self._of(self._owners, "pre"), saved)

    def after(self, *saved: dict[str, Any]) -> Any:
        return self._run([*self.postponed, *self._of(self._owners[::-1], "post")], saved)

    def _of(self, owners: list[Optimizer], when: str) -> list[tuple[Optimizer, Callable[..., Any]]]:
        kind = f"{self._method}_{when}"
        return [(owner, hook) for owner in owners for hook in registered_hooks(owner, kind)]

    def _run(self, hooks: list[tuple[Optimizer, Any]], saved: tuple[Any, ...]) -> Any:
        """A hook that is given the dict may return another."""
        for owner, hook in hooks:
            result = None if isinstance(hook, OwnHook) else self._guard.aside(hook, owner, *saved)
            saved = (result,) if saved and result is not None else saved
        return saved[0] if saved else None
