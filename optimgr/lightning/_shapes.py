"""Letting Lightning load weights that were saved after `grow` or `prune`."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch.utils.hooks import RemovableHandle

from optimgr._checkpoint.shapes import match_shapes


def expect_resized_weights(module: LightningModule) -> RemovableHandle:
    """Weights load before any callback sees the checkpoint, so it takes a hook on the module."""
    handle: RemovableHandle = module.register_load_state_dict_pre_hook(_match_shapes)
    return handle


def _match_shapes(module: LightningModule, weights: Mapping[str, Any], *_: Any) -> None:
    # Weights that the user's own code loads keep torch's check of their shapes.
    if module._trainer is not None and module._trainer.ckpt_path is not None:
        match_shapes(module, weights)
