"""How far an `SWALR` has come, which its `last_epoch` does not tell: Lightning starts that high."""

from typing import Any


def annealed(swa: Any) -> float:
    """The weight that `swa_lr` has in the present rate."""
    steps = getattr(swa, "_step_count", swa.last_epoch + 1) - 1
    return float(swa.anneal_func(min(1, steps / swa.anneal_epochs) if swa.anneal_epochs else 1))
