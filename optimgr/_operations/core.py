"""Everything about a manager that changes, in one object that proxies of the manager share."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import attrs
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from optimgr._errors import ConflictError, warn
from optimgr._kernels.backends import Backends
from optimgr._regions.geometry import Region
from optimgr._registry.holds import Holds
from optimgr._registry.registry import Registry
from optimgr._registry.tracking import Tracker
from optimgr._schedules import Schedules
from optimgr._schemas import Schema, schema_for
from optimgr._state import upkeep
from optimgr._state.store import StateStore

T = TypeVar("T")
Closure = Callable[[], Any]


class Engine(Protocol):
    """What keeps the other ranks in step, where the model is distributed."""

    def attach(self, core: "Core") -> None: ...

    def carry_out(
        self,
        core: "Core",
        verb: str,
        arguments: dict[str, Any],
        act: Callable[[], T],
        *,
        structural: bool,
    ) -> T:
        """Run a verb that every rank calls. `act` reads `arguments` as they are by then."""

    def look(self, core: "Core", act: Callable[[], T]) -> T: ...

    def note_restriction(self, core: "Core") -> None: ...

    def before_reading_gradients(self, core: "Core") -> None: ...

    def begin_step(self, core: "Core", closure: Closure | None) -> Closure | None:
        """Returns the closure to step with."""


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
    engine: Engine | None = None
    warned_of_ranks: bool = False
    stepping: bool = False
    stepped_regions: bool = False  # Last time, so that the express step is not worth trying.
    unwrapped: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # Copies of tensors and optimizers come without hooks and gradients.
        return {
            **vars(self),
            "handles": [],
            "restrictions": {},
            "engine": None,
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

    def set_frozen_cells(self, slot: int, grid: Tensor | None) -> None:
        if grid is None:
            self.frozen_cells.pop(slot, None)
        else:
            self.frozen_cells[slot] = grid
            self.registry.columns.regional[slot] = True

    def run_on(self, engine: Engine | None) -> None:
        self.engine = engine
        if engine is not None:
            engine.attach(self)

    def warn_if_one_of_many(self, verb: str) -> None:
        """After a structural change that no engine has followed."""
        if self.warned_of_ranks or not (dist.is_available() and dist.is_initialized()):
            return
        if dist.get_world_size() > 1:
            self.warned_of_ranks = True
            warn(
                f"{verb}() was called in a process group, but the manager was not given a "
                "DistributedDataParallel or fully_shard model. If this one is wrapped, the ranks "
                "will drift apart: build the manager after the wrapper, and pass that as model."
            )

    def tidy(self) -> None:
        """The end of every lifecycle call that may leave holes."""
        if self.auto_compact:
            upkeep.tidy(self.store)
