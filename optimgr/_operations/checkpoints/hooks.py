"""The `state_dict` and `load_state_dict` hooks of the manager and of the optimizer it wraps."""

from typing import Any

from torch.optim import Optimizer

from optimgr._torch_private import registered_hooks


def overrides(optimizer: Optimizer, method: str) -> bool:
    """Whether its class has a `method` of its own, which must then be called, and runs hooks."""
    return getattr(type(optimizer), method) is not getattr(Optimizer, method)


def outside_in(manager: Optimizer, optimizer: Optimizer, method: str) -> list[Optimizer]:
    """Those whose hooks on `method` are ours to run."""
    return [manager] if overrides(optimizer, method) else [manager, optimizer]


def notify(owners: list[Optimizer], kind: str) -> None:
    for owner in owners:
        for hook in registered_hooks(owner, kind):
            hook(owner)


def pass_through(owners: list[Optimizer], kind: str, saved: dict[str, Any]) -> dict[str, Any]:
    for owner in owners:
        for hook in registered_hooks(owner, kind):
            if (result := hook(owner, saved)) is not None:
                saved = result
    return saved
