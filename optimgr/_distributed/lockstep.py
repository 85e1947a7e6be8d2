"""What every engine does with a call: check it, see that all ranks make it, and follow it up."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from optimgr._distributed import calls
from optimgr._distributed.agreement import agree
from optimgr._distributed.calls import Call
from optimgr._guard import Guard
from optimgr._step.stepper import Closure
from optimgr._table.table import ParamTable
from optimgr._verbs.snapshots import Snapshot
from optimgr._verbs.spec import Effect, VerbSpec

T = TypeVar("T")


class Lockstep:
    """An engine overrides the methods without a body, as far as it has anything to do there."""

    def __init__(self, table: ParamTable, groups: "list[dist.ProcessGroup]") -> None:
        self._table, self._groups = table, groups
        self._steps = self._calls = 0
        self._taken: WeakKeyDictionary[Snapshot, str] = WeakKeyDictionary()

    def carry_out(self, spec: VerbSpec, arguments: dict[str, Any], act: Callable[[], T]) -> T:
        """Run a verb that every rank calls. `act` reads `arguments` as they are by then."""
        if not dist.is_initialized():  # The run is over, and this process goes on alone.
            return act()
        self._prepare()
        call = calls.read(self._table, spec, arguments)
        facts = [*call.facts, *self._progress()]
        if isinstance(snapshot := arguments.get("snapshot"), Snapshot):
            facts.append(f"{snapshot!r} ({self._taken.get(snapshot, 'by another manager')})")
        for group in self._groups:
            agree(group, f"called {spec.name}()", facts)
        self._check(call)
        result = act()
        self._calls += 1
        if spec.effect >= Effect.REWINDS:
            self._adapt_to(call)
        return result

    def look(self, act: Callable[[], T]) -> T:
        result = act()
        if isinstance(result, Snapshot):
            self._taken[result] = " and ".join([f"{self._calls} calls made", *self._progress()])
        return result

    def begin_step(self, closure: Closure | None, guard: Guard) -> Closure | None:
        """Returns the closure to step with."""

        def checked_closure() -> Any:
            loss = None if closure is None else closure()
            guard.run(True, self.before_update)
            return loss

        self._steps += 1
        if closure is None:
            self.before_update()
        return closure and checked_closure

    def before_update(self) -> None:
        """Once a step has its gradients."""
        self.before_reading_gradients()

    def attach(self) -> None:
        """Once the manager has been built."""

    def note_restriction(self) -> None:
        """Before `restrict`."""

    def before_reading_gradients(self) -> None:
        """Before clipping, and before each update."""

    def _progress(self) -> list[str]:
        """Calls on either side of a step do not have the same effect."""
        return [f"{self._steps} steps taken"]

    def _prepare(self) -> None:
        """Make the model show the parameters that the optimizer has."""

    def _check(self, call: Call) -> None:
        """Refuse a call that cannot be right on this engine."""

    def _adapt_to(self, call: Call) -> None:
        """Bring the engine up to date with a call that may have changed the parameters."""
