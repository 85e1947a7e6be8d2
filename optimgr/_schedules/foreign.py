"""A newcomer's rate under a scheduler whose `step` is not torch's, and so has no known formula.

One that counts its steps takes its last one again, on a copy. One that is told the position, as
timm's are, does not keep it, so positions are tried until the template gets its real rate.
"""

import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

from torch.optim.lr_scheduler import ReduceLROnPlateau

from optimgr._schedules.lists import STEP_METHODS, Scheduler, Share, family, is_torchs
from optimgr._schedules.rehearsal import Rehearsal, explains, steps_taken, unnoticed

Rates: TypeAlias = list[Any]  # By group. None for one that a step left alone.
_OF_A_METRIC = re.compile("metric|loss|score|acc|val|err")
# Every epoch, since noise may make each differ. Beyond them, updates, between which it bisects.
_POSITIONS = [*range(512), *(int(512 * 1.02**i) for i in range(600))]


def has_own_step(scheduler: Scheduler) -> bool:
    return not is_torchs(next((c for c in type(scheduler).__mro__ if "step" in vars(c)), None))


def progress(scheduler: Scheduler) -> int:
    """A number that changes as it steps, if it counts its steps at all."""
    return sum(_counts(scheduler).values()) if has_own_step(scheduler) else steps_taken(scheduler)


def present_rate(
    scheduler: Scheduler, template: Share, newcomer: Share, witnessed: bool
) -> float | None:
    """None if no rehearsal tells. Unless `witnessed`, the template's rate is no evidence."""
    # Once a metric has had its say, the rate is no function of the position.
    if any(isinstance(each, ReduceLROnPlateau) and each.last_epoch for each in family([scheduler])):
        return None
    rehearse = partial(Rehearsal, [scheduler], [template, newcomer])
    for name, is_told in _steps(scheduler):
        with unnoticed():
            if not is_told:
                rate = _by_counting(scheduler, rehearse, name, template, witnessed)
            else:
                rate = _by_search(_stepper(scheduler, rehearse(), name), template)
            if rate is not None:
                return rate
    return None


def by_proportion(template: Share, newcomer: Share) -> float:
    """The newcomer's `lr` under timm's `lr_scale`, and within any bounds that it has."""
    rate, scale = float(newcomer.options["lr"]), template.options.get("lr_scale", 1)
    if scale and template.base is not None:
        rate *= newcomer.options.get("lr_scale", 1) / scale
    for column, bound in newcomer.entries.items():
        # A group may start beyond a bound, which then only stops it from going further.
        if column.name == "min_lrs":
            rate = max(rate, min(float(bound), float(newcomer.base or rate)))
        elif column.name == "max_lrs":
            rate = min(rate, max(float(bound), float(newcomer.base or rate)))
    return rate


def samples(scheduler: Scheduler, rehearsal: Rehearsal) -> Iterator[Rates]:
    """The outcomes of a few steps that set rates."""
    for name, is_told in _steps(scheduler):
        step = _stepper(scheduler, rehearsal, name)
        outcomes = [step(0), step(1), step(100)] if is_told else [step()]
        yield from (rates for rates in outcomes if rates[0] is not None)


def _steps(scheduler: Scheduler) -> Iterator[tuple[str, bool]]:
    """Its methods that need no metric, and whether each is told the position."""
    for name in (name for name in STEP_METHODS if callable(getattr(type(scheduler), name, None))):
        listed = inspect.signature(getattr(type(scheduler), name)).parameters.values()
        own = [p for p in list(listed)[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        needed = [p for p in own if p.default is p.empty]
        if not needed:
            yield name, False
        if own and len(needed) <= 1 and not _OF_A_METRIC.search(own[0].name):
            yield name, True


def _stepper(scheduler: Scheduler, rehearsal: Rehearsal, name: str) -> Callable[..., Rates]:
    """Each of its steps starts from the rates that the groups have now."""
    method, groups = getattr(rehearsal.double(scheduler), name), rehearsal.groups
    starts = [_Unset(group["lr"]) for group in groups]

    def step(*position: int) -> Rates:
        for group, start in zip(groups, starts, strict=True):
            group["lr"] = start
        method(*position)
        return [None if isinstance(g["lr"], _Unset) else float(g["lr"]) for g in groups]

    return step


class _Unset(float):
    """A rate that no step has written."""


def _counts(scheduler: Scheduler) -> dict[str, int]:
    return {name: value for name, value in vars(scheduler).items() if type(value) is int}


def _by_counting(
    scheduler: Scheduler,
    rehearse: Callable[[], Rehearsal],
    name: str,
    template: Share,
    witnessed: bool,
) -> float | None:
    ahead, again = rehearse(), rehearse()
    next_old, next_new = _stepper(scheduler, ahead, name)()
    for each in family([scheduler]):
        after = _counts(ahead.double(each))
        stepped = {key: n - 1 for key, n in _counts(each).items() if after.get(key) == n + 1}
        vars(again.double(each)).update(stepped)
    old, new = _stepper(scheduler, again, name)()
    if old is not None and new is not None and (not witnessed or explains(old, template)):
        return float(new)
    is_blind = next_old is not None and next_old == next_new and old == new
    # It takes no notice of bases. Only before its first step does that leave a rate unexplained.
    return float(template.options["lr"]) if is_blind else None


def _by_search(step: Callable[..., Rates], template: Share) -> float | None:
    """The rate that the most positions agree on, among those that explain the template's."""
    real, seen = float(template.options["lr"]), dict[int, Rates]()

    def excess(position: int) -> float:
        if position not in seen:
            try:
                seen[position] = step(position)
            except (ArithmeticError, LookupError, ValueError):  # It is past the schedule's end.
                seen[position] = [None, None]
        return math.nan if seen[position][0] is None else float(seen[position][0] - real)

    def search(positions: list[int], peaks: int) -> None:
        for low, high in pairwise(positions):
            while excess(low) * excess(high) < 0 and high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if excess(low) * excess(middle) < 0 else (middle, high)
        # A peak, such as the end of a warm-up, may reach the rate between two positions.
        # Noise has peaks everywhere and at every scale, so only the closest are followed.
        close = sorted(
            (abs(excess(middle)), low, middle, high)
            for low, middle, high in zip(positions, positions[1:], positions[2:], strict=False)
            if high - low > 2 and abs(excess(low)) > abs(excess(middle)) < abs(excess(high))
        )
        for _, low, middle, high in close[:peaks]:
            search(sorted({middle, high, *range(low, high, max((high - low) // 8, 1))}), peaks=1)

    search(_POSITIONS, peaks=16)
    found = (
        new for old, new in seen.values() if None not in (old, new) and explains(old, template)
    )
    return next((float(rate) for rate, _ in Counter(found).most_common(1)), None)
