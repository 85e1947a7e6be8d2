"""Finding the scheduler inside what was given, and the optimizers that it schedules."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from torch.optim.lr_scheduler import LRScheduler

from optimgr._errors import InvalidTypeError, InvalidValueError, OptimgrError
from optimgr._schedules import discovery, lists
from optimgr._schedules.attached import Schedules
from optimgr._schedules.lists import Scheduler


def attach(scheduler: object, among: Sequence[Schedules], manager: object) -> None:
    """Keep `scheduler`, and those nested in it, aligned with the optimizers that it schedules."""
    root = _unwrapped(scheduler)
    scheduled = set(map(id, lists.layers(getattr(root, "optimizer", None), "optimizer")))

    def is_scheduled(owner: object) -> bool:
        return not scheduled.isdisjoint(map(id, lists.layers(owner, "optimizer")))

    if not (chosen := [s for s in among if is_scheduled(manager) or is_scheduled(s.optimizer())]):
        raise InvalidValueError(
            f"This {type(root).__name__} schedules another optimizer. Build it on the manager or "
            "on the optimizer that the manager wraps."
        )
    for commit in [each.attaching(root, spanning=len(chosen) > 1) for each in chosen]:
        commit()


@contextmanager
def fitting_strangers(among: Sequence[Schedules], manager: object) -> Iterator[None]:
    """For a load that brings other groups: attach meanwhile the schedulers that nobody has yet.

    A Trainer builds its own, loads the optimizer and then the scheduler, and only afterwards lets a
    callback attach it. Nothing leads from an optimizer to it, so it is looked for in the heap.
    """
    marked = (
        any("initial_lr" in group for group in each.optimizer().param_groups) for each in among
    )
    found: list[Scheduler] = []
    if not any(each.roots for each in among) and any(marked):
        gc.collect()
        found = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        nested = {child for each in found for child in lists.children(each)}
        for scheduler in (each for each in found if each not in nested):
            with suppress(OptimgrError):  # It is another optimizer's, or fits the new groups.
                attach(scheduler, among, manager)
    try:
        yield
    finally:
        for each in among if found else ():
            for root in each.roots:
                each.detach(root, may_return=True)


def _unwrapped(scheduler: object) -> Scheduler:
    """What is inside any wrappers, such as accelerate's, that keep no list of their own."""
    found: list[Scheduler] = list(filter(lists.is_scheduler, lists.layers(scheduler, "scheduler")))
    if not found:
        raise InvalidTypeError(
            f"{type(scheduler).__name__} is not a scheduler. Pass an instance of "
            "torch.optim.lr_scheduler.LRScheduler, or of a class that has `optimizer` and `step` "
            "and is no optimizer and holds no module."
        )
    *outer, root = found
    for each in outer[::-1]:
        if isinstance(each, LRScheduler) or discovery.columns_of(
            each, len(each.optimizer.param_groups)
        ):
            root = each
    if (field := getattr(root, "param_group_field", "lr")) != "lr":
        raise InvalidValueError(
            f"This {type(root).__name__} schedules {field!r}, and a new group can only join a "
            "schedule of 'lr'. Leave it unattached, and build it again after changing groups."
        )
    return root
