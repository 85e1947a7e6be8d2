"""Letting an optimizer class that is not torch's do what it does on a load."""

from typing import Any

import torch

from optimgr._operations import surgery
from optimgr._operations.checkpoints import hooks
from optimgr._operations.checkpoints.fitting import Fit
from optimgr._operations.checkpoints.reading import Checkpoint
from optimgr._operations.checkpoints.staging import Staged
from optimgr._operations.core import Core
from optimgr._state.entries import cloned, tensors_in


def inform(core: Core, checkpoint: Checkpoint, fit: Fit, staged: Staged) -> None:
    """For when groups and state are in place."""
    optimizer = core.optimizer
    if not hooks.overrides(optimizer, "load_state_dict"):
        optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})
        surgery.catch_up(core)
        return
    before = {tensor: dict(optimizer.state.get(tensor, {})) for tensor in fit.loaded.values()}
    tensors = surgery.roster(core)[1]
    number = {id(tensor): position for position, tensor in enumerate(tensors)}
    state = {number.get(id(key), key): held for key, held in optimizer.state.items()}
    groups = [
        {**group, "params": [number[id(tensor)] for tensor in group["params"]]}
        for group in optimizer.param_groups
    ]
    optimizer.load_state_dict(
        {**cloned(checkpoint.other_keys), "state": state, "param_groups": groups}
    )
    surgery.catch_up(core)
    for tensor, entry in before.items():
        _undo_casts(optimizer.state.get(tensor, {}), entry, tensor.dtype)
    for position, copy in staged.loose.items():
        if copy.clocks is not None:
            core.store.set_clocks(core.registry.slot_of(fit.loaded[position]), copy.clocks)


def _undo_casts(entry: dict[str, Any], before: dict[str, Any], dtype: torch.dtype) -> None:
    """torch's loading casts all state to the parameter's `dtype`, and garbles strings."""
    for key in entry.keys() & before.keys():
        was, now = ({t.dtype for t in tensors_in(held[key])} for held in (before, entry))
        if isinstance(before[key], str) or (now == {dtype} and was - now):
            entry[key] = before[key]
