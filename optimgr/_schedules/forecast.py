"""The rate that a group would have now, had it been there from the start.

Without a floor, every rate is proportional to its base, and a template's present rate gives the
answer. With one, the answer comes from rehearsing the schedulers on the newcomer and the template
side by side. A rehearsal that arrives at the template's real rate is believed for the newcomer.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from optimgr._schedules.nesting import family
from optimgr._schedules.rehearsal import Rehearsal, in_charge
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
