"""What every engine does with a call: check it, see that all ranks make it, and follow it up."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from optimgr._distributed import calls
from optimgr._distributed.agreement import agree
from optimgr._distributed.calls import Call
from optimgr._operations import surgery
from optimgr._operations.core import Closure, Core
from optimgr._operations.snapshots import Snapshot

T = TypeVar("T")


class Lockstep:
    """An engine overrides the methods without a body, as far as it has anything to do there."""

    def __init__(self, groups: "list[dist.ProcessGroup]") -> None:
        self._groups = groups
        self._steps = self._calls = 0
        self._taken: WeakKeyDictionary[Snapshot, str] = WeakKeyDictionary()

    def carry_out(
        self,
        core: Core,
        verb: str,
        arguments: dict[str, Any],
        act: Callable[[], T],
        *,
        structural: bool,
    ) -> T:
        if not dist.is_initialized():  # The run is over, and this process goes on alone.
            return act()
        self._prepare()
        call = calls.read(surgery.catch_up(core, groups=verb != "sync"), verb, arguments)
        facts = [*call.facts, *self._progress()]
        if isinstance(snapshot := arguments.get("snapshot"), Snapshot):
            facts.append(f"{snapshot!r} ({self._taken.get(snapshot, 'by another manager')})")
        for group in self._groups:
            agree(group, f"called {verb}()", facts)
        self._check(core, call)
        result = act()
        self._calls += 1
        if structural or verb in ("restore", "load_state_dict"):
            self._follow(core, call)
        return result

    def look(self, core: Core, act: Callable[[], T]) -> T:
        result = act()
        if isinstance(result, Snapshot):
            self._taken[result] = " and ".join([f"{self._calls} calls made", *self._progress()])
        return result

    def begin_step(self, core: Core, closure: Closure | None) -> Closure | None:
        def checked_closure() -> Any:
            loss = None if closure is None else closure()
            self._before_update(core)
            return loss

        self._steps += 1
        return checked_closure() if closure is None else checked_closure

    def attach(self, core: Core) -> None:
        """Once the manager has been built."""

    def before_reading_gradients(self, core: Core) -> None:
        """Before clipping, and before each update."""

    def _before_update(self, core: Core) -> None:
        self.before_reading_gradients(core)

    def _progress(self) -> list[str]:
        """Calls on either side of a step do not have the same effect."""
        return [f"{self._steps} steps taken"]

    def _prepare(self) -> None:
        """Make the model show the parameters that the optimizer has."""

    def _check(self, core: Core, call: Call) -> None:
        """Refuse a call that cannot be right on this engine."""

    def _follow(self, core: Core, call: Call) -> None:
        """Bring the engine up to date with a call that may have changed the parameters."""
