"""Letting `torch.amp.GradScaler` step a manager that has no gradient at all.

A scaler records one overflow check for each device on which it finds gradients, and both its
`step` and its `update` assert that there is one. With everything frozen there is none.

The one thing that `GradScaler.step` asks of an optimizer first is whether it unscales by itself.
The manager never does, and uses the question to file the missing check. The scaler is read off the
asking frame, since torch hands it over only by a deprecated keyword that warns and that
accelerate's wrapper hides. Should this stop working, torch's assertion is all that returns.
"""

import sys
from contextlib import suppress

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer


def unscales_by_itself(manager: Optimizer) -> bool:
    """The getter of `_step_supports_amp_scaling`. It must be called by the asker directly."""
    asker = sys._getframe(1)
    if asker.f_code.co_name == "step" and isinstance(
        scaler := asker.f_locals.get("self"), GradScaler
    ):
        with suppress(AttributeError, KeyError):
            _check_for_overflow(scaler, manager)
    return False


def _check_for_overflow(scaler: GradScaler, manager: Optimizer) -> None:
    record = scaler._per_optimizer_states[id(manager)]
    if record["stage"].name == "READY":
        scaler.unscale_(manager)  # What the scaler would do next.
    if not record["found_inf_per_device"] and (scale := scaler._scale) is not None:
        record["found_inf_per_device"] = {scale.device: torch.zeros_like(scale)}
