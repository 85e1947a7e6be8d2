"""The `state_dict` and `load_state_dict` hooks of the manager and of the optimizer it wraps."""

from typing import Any

from torch.optim import Optimizer

from optimgr._errors import warn
from optimgr._native.optimizers import registered_hooks
from optimgr._registry.groups import METADATA_KEY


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
            if hook is not before_own_load and (result := hook(owner, saved)) is not None:
                saved = result
    return saved


def before_own_load(_: Optimizer, saved: dict[str, Any]) -> None:
    """The wrapped optimizer's own `load_state_dict` stays torch's. This says what that costs."""
    from optimgr._operations.checkpoints.metadata import Metadata  # Keeps `import optimgr` light.

    if METADATA_KEY in saved and Metadata.decode(saved[METADATA_KEY]).clocks:
        warn(
            "This checkpoint has step counts by row or element, which the wrapped optimizer's "
            "load_state_dict replaces with the largest. Call the manager's to keep them."
        )
