"""One step of several optimizers: one after the other, once none of them would refuse."""

from typing import Any

from torch.optim import Optimizer

from optimgr._native.optimizers import STEPPED, registered_hooks
from optimgr._step.gradients import Only
from optimgr._step.stepper import Closure
from optimgr._table import roster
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
    """A closure is run by one optimizer, and again by each that cannot do without it."""
    for optimizer in team.optimizers:
        vars(optimizer)[STEPPED] = True
    order = [i for i, some in enumerate(only) if some != []] or [0]
    rules = [table.rule for table in team.tables]
    # The one that may need a closure goes first: to run it, or to raise for want of one.
    needy = (
        i for i in order if (not rules[i].is_understood if closure else rules[i].couples_tensors)
    )
    first = next(needy, order[0])
    order.sort(key=lambda i: i != first)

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
    for i in order[1:]:
        team.steppers[i].step(closure if rules[i].couples_tensors else None, only[i], flag)
    return loss
