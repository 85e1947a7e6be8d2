"""Everything about a manager that changes, in one object that proxies of the manager share."""

from typing import Any

import attrs
from torch import Tensor, nn
from torch.optim import Optimizer

from optimgr._errors import ConflictError
from optimgr._kernels.backends import Backends
from optimgr._regions.geometry import Region
from optimgr._registry.holds import Holds
from optimgr._registry.registry import Registry
from optimgr._registry.tracking import Tracker
from optimgr._schedules import Schedules
from optimgr._schemas import Schema, schema_for
from optimgr._state.store import StateStore


@attrs.define(eq=False, slots=False, repr=False)
class Core:
    optimizer: Optimizer
    registry: Registry
    store: StateStore
    backends: Backends
    schedules: Schedules
    tracker: Tracker | None
    auto_compact: bool
    holds: Holds = attrs.Factory(Holds)
    frozen_cells: dict[int, Tensor] = attrs.Factory(dict)  # By slot, a boolean grid.
    restrictions: dict[int, list[Region]] = attrs.Factory(dict)  # By slot, for the next step.
    handles: list[Any] = attrs.Factory(list)  # Of the hooks on the wrapped optimizer.
    stepping: bool = False
    unwrapped: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # Copies of tensors and optimizers come without hooks and gradients.
        return {
            **vars(self),
            "tracker": self.tracker and Tracker(),
            "handles": [],
            "restrictions": {},
        }

    @property
    def schema(self) -> Schema:
        return schema_for(self.optimizer)

    @property
    def model(self) -> nn.Module | None:
        return self.registry.names.model

    def refuse_if_coupled(self, action: str) -> None:
        if self.schema.couples_tensors:
            raise ConflictError(
                f"{type(self.optimizer).__name__} keeps one history for all its parameters, so it "
                f"cannot {action}. Build a new optimizer on the parameters that should train."
            )

    def tidy(self) -> None:
        """The end of every lifecycle call that may leave holes."""
        if self.auto_compact:
            self.store.tidy()
