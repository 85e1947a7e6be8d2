"""The rate that a group would have now, had it been there from the start.

Without a floor, every rate is proportional to its base, and a template's present rate gives the
answer. With one, the answer comes from rehearsing the schedulers on the newcomer and the template
side by side. A rehearsal that arrives at the template's real rate is believed for the newcomer.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    CosineAnnealingWarmRestarts,
    LRScheduler,
    ReduceLROnPlateau,
    SequentialLR,
)

from optimgr._native import schedulers as native
from optimgr._schedules.lists import family
from optimgr._schedules.share import Group, Share


def forecast(
    roots: Sequence[LRScheduler],
    template: Share,
    newcomer: Share,
    *,
    witnessed: bool,
    proportional: bool,
) -> Group:
    """The newcomer's options at the present position.

    This takes constant time, except that all steps are replayed when no single scheduler's formula
    explains the present rate and proportion is not exact either: a floor inside a chain, bounds
    of the newcomer's own, or no group to compare with.

    Args:
        roots: The outermost schedulers, in the order in which they were attached.
        template: The share that the newcomer's was derived from.
        newcomer: Its `lr` is the answer by proportion.
        witnessed: Whether the template's rate is up to date and comes from a non-zero base.
        proportional: Whether all of the newcomer's bounds are in one ratio to the template's.
    """
    roots = [root for root in roots if in_charge(root)]
    if not roots:
        return newcomer.options
    leaves = [leaf for root in roots for leaf in in_charge(root)]

    def rehearse(how: Callable[[Rehearsal], list[Group] | None]) -> Iterator[list[Group]]:
        groups = None
        # A third party's scheduler may need more of an optimizer than the stand-in has.
        with contextlib.suppress(Exception):
            groups = how(Rehearsal(roots, [template, newcomer]))
        if groups is not None:
            yield groups

    if witnessed or len(leaves) == 1:
        for leaf in leaves:
            for old, new in rehearse(partial(Rehearsal.formula, scheduler=leaf)):
                if not witnessed or _explains(old["lr"], template):
                    return new
    if witnessed and proportional and not _has_floor(roots, template):
        return newcomer.options

    misses = []
    for order, together in _histories(roots):
        for old, new in rehearse(partial(Rehearsal.replay, order=order, together=together)):
            if not witnessed or _explains(old["lr"], template):
                return new
            if old["lr"]:
                misses.append(new["lr"] / old["lr"])
    # Something else has moved the template's rate, and would have moved the newcomer's alike.
    if misses:
        return newcomer.options | {"lr": misses[0] * float(template.options["lr"])}
    return newcomer.options


def _histories(roots: Sequence[LRScheduler]) -> list[tuple[Sequence[LRScheduler], bool]]:
    """Schedulers do not record how their steps were mixed, so these are the usual ways."""
    if len(roots) == 1:
        return [(roots, True)]
    return [(order, together) for order in (roots, roots[::-1]) for together in (True, False)]


def _explains(rate: float, template: Share) -> bool:
    real = template.options["lr"]
    # A rate that is updated from its last value drifts from its formula, more so in float32.
    coarse = isinstance(real, Tensor) and real.dtype != torch.float64
    return math.isclose(rate, float(real), rel_tol=1e-4 if coarse else 1e-9)


def _has_floor(roots: Sequence[LRScheduler], template: Share) -> bool:
    """Whether a group with a base of zero would have, or have had, a rate that is not zero."""
    if any(getattr(scheduler, "eta_min", 0) for scheduler in family(roots)):
        return True
    with contextlib.suppress(Exception):
        rehearsal = Rehearsal(roots, [template.rescaled(1.0, 0.0)])
        return any(any(rehearsal.next_rates(leaf)) for root in roots for leaf in in_charge(root))
    return False


def in_charge(scheduler: LRScheduler) -> list[LRScheduler]:
    """The schedulers that set the rate by position when this one steps."""
    if isinstance(scheduler, SequentialLR):
        inside = native.member_at(scheduler, scheduler.last_epoch)
    else:
        inside = native.members(scheduler) if isinstance(scheduler, ChainedScheduler) else []
    if inside:
        return [leaf for child in inside for leaf in in_charge(child)]
    return [] if isinstance(scheduler, ReduceLROnPlateau) else [scheduler]


def steps_taken(scheduler: LRScheduler) -> int:
    if isinstance(scheduler, ChainedScheduler) and (inside := native.members(scheduler)):
        return steps_taken(inside[0])
    return int(getattr(scheduler, "last_epoch", 0))


class Rehearsal:
    """Copies of `roots` that schedule one stand-in group per share, in plain floats."""

    def __init__(self, roots: Sequence[LRScheduler], shares: Sequence[Share]) -> None:
        self.groups: list[Group] = [
            {"params": [], **{key: _plain(value) for key, value in share.options.items()}}
            for share in shares
        ]
        defaults = roots[0].optimizer.defaults
        optimizer = native.quiet_optimizer(param_groups=self.groups, defaults=defaults)
        originals = family(roots)
        self._copies: dict[int, Any] = {id(each): object.__new__(type(each)) for each in originals}
        for original in originals:
            # A `step` that was patched onto the instance would step the original.
            own = {"step", *(c.name for c in shares[0].entries if c.scheduler is original)}
            state = {
                k: self._stand_in(value) for k, value in vars(original).items() if k not in own
            }
            vars(self._copies[id(original)]).update(state, optimizer=optimizer)
        for column in shares[0].entries:
            if id(column.scheduler) in self._copies:
                entries = [_plain(share.entries[column]) for share in shares]
                setattr(self._copies[id(column.scheduler)], column.name, entries)

    def next_rates(self, scheduler: LRScheduler) -> list[float]:
        """What `scheduler` makes of the groups' rates at its present position."""
        return native.next_rates(self._copies[id(scheduler)])

    def formula(self, scheduler: LRScheduler) -> list[Group] | None:
        """The groups as `scheduler` alone would have them now, if that needs no history."""
        rates = self.next_rates(scheduler)
        self._set_rates([2 * group["lr"] + 1 for group in self.groups])
        if self.next_rates(scheduler) != rates:
            if (closed := native.closed_form_rates(self._copies[id(scheduler)])) is None:
                return None
            rates = closed
        self._set_rates(rates)
        return self.groups

    def replay(self, order: Sequence[LRScheduler], *, together: bool) -> list[Group]:
        """The groups after all steps so far, taken evenly mixed or one scheduler after another."""
        self._start_over()
        for batch in [order] if together else [[scheduler] for scheduler in order]:
            runs = [(self._copies[id(scheduler)], steps_taken(scheduler)) for scheduler in batch]
            for double, _ in runs:
                self._rewind(double)
            longest = max(steps for _, steps in runs)
            for tick in range(longest):
                for double, steps in runs:
                    if (tick + 1) * steps // longest > tick * steps // longest:
                        double.step()
        return self.groups

    def _rewind(self, double: Any) -> None:
        """Do again what the constructor did to the position and to the groups."""
        if isinstance(double, SequentialLR | ChainedScheduler):
            for child in native.members(double):
                self._rewind(child)
            if isinstance(double, SequentialLR):
                double.last_epoch = 0
                self._start_over()
                double.recursive_undo()
                native.take_initial_step(*native.member_at(double, 0))
            return
        double.last_epoch = -1
        if isinstance(double, CosineAnnealingWarmRestarts):
            double.T_cur, double.T_i = -1, double.T_0
        native.take_initial_step(double)

    def _start_over(self) -> None:
        self._set_rates([group["initial_lr"] for group in self.groups])

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.groups, rates, strict=True):
            group["lr"] = float(rate)

    def _stand_in(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._copies.get(id(item), item) for item in value)
        if isinstance(value, dict | set):
            return copy.copy(value)
        return self._copies.get(id(value), value)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else value
    # A callable object may count its calls.
    return copy.copy(value) if callable(value) else value
