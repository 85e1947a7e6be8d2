"""Saving and loading."""

from typing import Any

import attrs
from torch.optim import Optimizer

from optimgr._operations.core import Core
from optimgr._state.entries import cloned


@attrs.frozen
class LoadResult:
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    mismatched: tuple[str, ...] = ()


def save(core: Core, manager: Optimizer) -> dict[str, Any]:
    saved: dict[str, Any] = cloned(core.optimizer.state_dict())
    return saved


def load(
    core: Core, manager: Optimizer, saved: dict[str, Any], *, strict: bool, by_position: bool
) -> LoadResult:
    core.optimizer.load_state_dict(cloned(saved))
    return LoadResult()
