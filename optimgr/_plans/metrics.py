"""What the callbacks log."""

from collections.abc import Sequence

from torch.nn.parameter import is_lazy

from optimgr._manager import OptimizerManager


def measure(managers: Sequence[OptimizerManager]) -> dict[str, float]:
    return {
        f"optimgr/{name}" if len(managers) == 1 else f"optimgr/{position}/{name}": value
        for position, manager in enumerate(managers)
        for name, value in _measure(manager).items()
    }


def _measure(manager: OptimizerManager) -> dict[str, float]:
    tensors = [p for group in manager.param_groups for p in group["params"] if not is_lazy(p)]
    return {
        "trainable_params": sum(p.numel() for p in tensors if p.requires_grad),
        "frozen_params": sum(p.numel() for p in tensors if not p.requires_grad),
        "state_bytes": manager.stats().live_bytes,
    }
