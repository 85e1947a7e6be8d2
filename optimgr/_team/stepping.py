"""One step of several optimizers: one after the other, once none of them would refuse."""

from itertools import pairwise
from typing import Any

from torch.optim import Optimizer

from optimgr._native.optimizers import STEPPED, registered_hooks
from optimgr._step.gradients import Only
from optimgr._step.stepper import Closure
from optimgr._table import ParamTable, roster
from optimgr._team.team import Team


def step(
    manager: Optimizer, team: Team, closure: Closure | None, only: list[Only], flag: Any
) -> Any:
    """The manager's own step hooks run once, around all."""
    args, kwargs = (manager,) if closure is None else (manager, closure), dict[str, Any]()
    for hook in registered_hooks(manager, "step_pre"):
        args, kwargs = team.guard.aside(hook, manager, args, kwargs) or (args, kwargs)
        team.catch_up(settling=True)
    loss = _step_each(team, args[1] if len(args) > 1 else kwargs.get("closure"), only, flag)
    for hook in registered_hooks(manager, "step_post"):
        team.guard.aside(hook, manager, args, kwargs)
    return loss


def _step_each(team: Team, closure: Closure | None, only: list[Only], flag: Any) -> Any:
    """A closure is run by the first, and again by each that needs it and by the one after that."""
    for optimizer in team.optimizers:
        vars(optimizer)[STEPPED] = True
    order = [i for i, some in enumerate(only) if some != []] or [0]
    needy = [_needs_closure(table) for table in team.tables]
    if closure is None:  # One that raises for want of it does so before any has stepped.
        order.sort(key=lambda i: not needy[i])

    def check_the_rest() -> None:
        for table, some in zip(team.tables, only, strict=True):
            if some is None and table.tracker is None:
                roster(table)
        team.catch_up(settling=True)
        for i in order[1:]:
            team.steppers[i].check(only[i])

    def checked_closure() -> Any:
        loss = closure and closure()
        team.guard.run(True, check_the_rest)
        return loss

    if closure is None:
        check_the_rest()
    loss = team.steppers[order[0]].step(closure and checked_closure, only[order[0]], flag)
    for before, i in pairwise(order):
        team.steppers[i].step(closure if needy[before] or needy[i] else None, only[i], flag)
    return loss


def _needs_closure(table: ParamTable) -> bool:
    """LBFGS and SAM's kin evaluate it at other points, and leave that gradient behind."""
    return table.rule.couples_tensors or hasattr(table.optimizer, "first_step")
