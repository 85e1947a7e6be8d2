"""A new group's marks, entries and rate, as if it had been there from the start.

Without a floor, every rate is proportional to its base, and a template's present rate gives the
answer. With one, the answer comes from rehearsing the schedulers on the newcomer and the template
side by side. A rehearsal that arrives at the template's real rate is believed for the newcomer.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR
from torch.optim.swa_utils import SWALR

from optimgr._native import optimizers
from optimgr._schedules import annealing, discovery, foreign
from optimgr._schedules.lists import (
    Group,
    Kind,
    Scheduler,
    Share,
    family,
    options_of,
    shaped_like,
    unshared,
)
from optimgr._schedules.rehearsal import Rehearsal, Roots, explains

# CyclicLR reads these lists, and only writes the marks of the same meaning.
_MARK_OF_LIST = {"base_momentums": "base_momentum", "max_momentums": "max_momentum"}


def follow(roots: Roots, group: Group, leader: Share) -> Share:
    """Make `group` continue exactly the present rate and schedule of `leader`."""
    if "lr" in leader.options:
        group["lr"] = unshared(leader.options["lr"])
    group.update(_missing_marks(group, leader))
    group.update(_cycled_momentum(roots, group, leader.options))
    entries = {column: unshared(entry) for column, entry in leader.entries.items()}
    return Share(leader.ancestor, options_of(group), entries)


def join(roots: Roots, group: Group, template: Share, up_to_date: bool, given: Any) -> Share:
    """Put `group` where it would be, had it been there from the start. Its marks are kept.

    It takes the functions and bounds of `template`, whose rate may be `up_to_date`, but for the
    entries that the user has `given` it. Without schedulers it gets marks and keeps its rate.
    """
    old, new = _bases(template, group)
    scaled = discovery.with_built_entries(template, template.rescaled(old, new), old, new, group)
    scaled = annealing.with_common_target(roots, template, scaled)
    options = options_of(group) | _missing_marks(group, scaled)
    marks = {column: _MARK_OF_LIST.get(column.name, "") for column in template.entries}
    entries = scaled.entries | {c: group[key] for c, key in marks.items() if key in group} | given

    if (roots and template.base is not None) or any(map(in_charge, roots)):
        options |= _cycled_momentum(roots, options, template.options)
        newcomer = Share(template.ancestor, options | {"lr": scaled.options["lr"]}, entries)
        proportional = not given and "swa_lr" not in group
        proportional &= annealing.is_proportional(template, newcomer)
        witnessed = up_to_date and (bool(old) or template.base is None)
        present = forecast(roots, template, newcomer, witnessed, proportional)
        options["lr"] = shaped_like(group["lr"], float(present["lr"]))
        options |= _cycled_momentum(roots, options, present)

    changed = ["lr", *_missing_marks(group, scaled), *_cycled_momentum(roots, options, options)]
    group.update({key: unshared(options[key]) for key in changed})
    for column in entries:
        if column.kind is Kind.PRESENT or (column.kind is Kind.PASSING and entries[column] is None):
            entries[column] = unshared(group["lr"])
        elif column.kind is Kind.PASSING and column not in given and template.options["lr"]:
            # A rate to return to has what the present one has beside its base, as `lr_scale`.
            entries[column] = group["lr"] * (template.entries[column] / template.options["lr"])
    return Share(template.ancestor, options, entries)


def _bases(template: Share, group: Group) -> tuple[Any, Any]:
    """The template's and the group's rates that stand for the same point of the schedule."""
    for key in ("max_lr", "initial_lr"):
        if key in group and key in template.options:
            return template.options[key], group[key]
    base = template.base
    return template.options["lr"] if base is None else base, group["lr"]


def _missing_marks(group: Group, source: Share) -> Group:
    missing = source.marks - group.keys()
    return {key: unshared(source.options[key]) for key in sorted(missing)}


def _cycled_momentum(roots: Roots, group: Group, source: Group) -> Group:
    """The option that gives `group` the momentum of `source`, if a scheduler cycles it."""
    if not any(getattr(scheduler, "cycle_momentum", False) for scheduler in family(roots)):
        return {}
    if "betas" in group:
        return {"betas": (unshared(source["betas"][0]), *group["betas"][1:])}
    return {"momentum": unshared(source["momentum"])}


def forecast(
    roots: Roots, template: Share, newcomer: Share, witnessed: bool, proportional: bool
) -> Group:
    """The options of a `newcomer`, whose `lr` is the answer by proportion, at the present position.

    It is `witnessed` if the template's rate is up to date and comes from a non-zero base, and
    `proportional` if all of its bounds are in one ratio to the template's.

    This takes constant time, except that all steps are replayed when no single scheduler's formula
    explains the present rate and proportion is not exact either: a floor inside a chain, bounds
    of the newcomer's own, or no group to compare with.
    """
    if not (roots := [root for root in roots if in_charge(root)]):
        return newcomer.options
    if swa := next((root for root in roots[::-1] if isinstance(root, SWALR)), None):
        others = [root for root in roots if root is not swa]
        earlier = partial(forecast, others, proportional=proportional) if others else None
        return annealing.forecast(swa, template, newcomer, witnessed, earlier)
    leaves = [leaf for root in roots for leaf in in_charge(root)]

    def rehearse(how: Callable[[Rehearsal], list[Group] | None]) -> list[list[Group]]:
        # A third party's scheduler may need more of an optimizer than the stand-in has.
        with contextlib.suppress(Exception):
            return list(filter(None, [how(Rehearsal(roots, [template, newcomer]))]))
        return []

    if witnessed or len(leaves) == 1:
        for leaf in (leaf for leaf in leaves if isinstance(leaf, LRScheduler)):
            for old, new in rehearse(partial(Rehearsal.formula, scheduler=leaf)):
                if not witnessed or explains(old["lr"], template):
                    return new
        for leaf in filter(foreign.has_own_step, leaves):
            if (rate := foreign.present_rate(leaf, template, newcomer, witnessed)) is not None:
                return newcomer.options | {"lr": rate}
    if not all(isinstance(leaf, LRScheduler) for leaf in leaves):
        return newcomer.options | {"lr": foreign.by_proportion(template, newcomer)}
    if witnessed and proportional and not _has_floor(roots, template):
        return newcomer.options

    misses = []
    # Schedulers do not record how their steps were mixed, so these are the usual ways.
    usual = list(product((roots, roots[::-1]), (True, False)))
    for order, together in usual if len(roots) > 1 else usual[:1]:
        for old, new in rehearse(partial(Rehearsal.replay, order=order, together=together)):
            if not witnessed or explains(old["lr"], template):
                return new
            if old["lr"]:
                misses.append(new["lr"] / old["lr"])
    # Something else has moved the template's rate, and would have moved the newcomer's alike.
    if misses:
        return newcomer.options | {"lr": misses[0] * float(template.options["lr"])}
    return newcomer.options


def _has_floor(roots: Roots, template: Share) -> bool:
    """Whether a group with a base of zero would have, or have had, a rate that is not zero."""
    if any(getattr(scheduler, "eta_min", 0) for scheduler in family(roots)):
        return True
    with contextlib.suppress(Exception):
        rehearsal = Rehearsal(roots, [template.rescaled(1.0, 0.0)])
        return any(any(rehearsal.next_rates(leaf)) for root in roots for leaf in in_charge(root))
    return False


def in_charge(scheduler: Scheduler) -> list[Scheduler]:
    """The schedulers that set the rate by position when this one steps."""
    if isinstance(scheduler, SequentialLR):
        inside = optimizers.member_at(scheduler, scheduler.last_epoch)
    else:
        inside = optimizers.members(scheduler) if isinstance(scheduler, ChainedScheduler) else []
    if inside:
        return [leaf for child in inside for leaf in in_charge(child)]
    return [] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else [scheduler]
