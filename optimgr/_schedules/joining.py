"""A new group's marks, entries and rate, as if it had been there from the start.

Without a floor, every rate is proportional to its base, and a template's present rate gives the
answer. With one, the answer comes from rehearsing the schedulers on the newcomer and the template
side by side. A rehearsal that arrives at the template's real rate is believed for the newcomer.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from optimgr._native import optimizers
from optimgr._schedules.lists import Group, Kind, Share, family, options_of, shaped_like, unshared

# CyclicLR reads these lists, and only writes the marks of the same meaning.
_MARK_OF_LIST = {"base_momentums": "base_momentum", "max_momentums": "max_momentum"}
Roots = Sequence[LRScheduler]  # The outermost ones, in the order in which they were attached.


def follow(roots: Sequence[LRScheduler], group: Group, leader: Share) -> Share:
    """Make `group` continue exactly the present rate and schedule of `leader`."""
    if "lr" in leader.options:
        group["lr"] = unshared(leader.options["lr"])
    group.update(_missing_marks(group, leader))
    group.update(_cycled_momentum(roots, group, leader.options))
    entries = {column: unshared(entry) for column, entry in leader.entries.items()}
    return Share(leader.ancestor, options_of(group), entries)


def join(
    roots: Sequence[LRScheduler], group: Group, template: Share, up_to_date: bool, given: Any
) -> Share:
    """Put `group` where it would be, had it been there from the start. Its marks are kept.

    It takes the functions and bounds of `template`, whose rate may be `up_to_date`, but for the
    entries that the user has `given` it. Without schedulers it gets marks and keeps its rate.
    """
    old, new = _bases(template, group)
    scaled = template.rescaled(old, new)
    options = options_of(group) | _missing_marks(group, scaled)
    marks = {column: _MARK_OF_LIST.get(column.name, "") for column in template.entries}
    entries = scaled.entries | {c: group[key] for c, key in marks.items() if key in group} | given

    if roots and template.base is not None:
        options |= _cycled_momentum(roots, options, template.options)
        newcomer = Share(template.ancestor, options | {"lr": scaled.options["lr"]}, entries)
        proportional = not given and "swa_lr" not in group
        present = forecast(roots, template, newcomer, up_to_date and bool(old), proportional)
        options["lr"] = shaped_like(group["lr"], float(present["lr"]))
        options |= _cycled_momentum(roots, options, present)

    changed = ["lr", *_missing_marks(group, scaled), *_cycled_momentum(roots, options, options)]
    group.update({key: unshared(options[key]) for key in changed})
    for column in entries:
        if column.kind is Kind.PRESENT:
            entries[column] = unshared(group["lr"])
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


def _cycled_momentum(roots: Sequence[LRScheduler], group: Group, source: Group) -> Group:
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
    leaves = [leaf for root in roots for leaf in in_charge(root)]

    def rehearse(how: Callable[[Rehearsal], list[Group] | None]) -> list[list[Group]]:
        # A third party's scheduler may need more of an optimizer than the stand-in has.
        with contextlib.suppress(Exception):
            return list(filter(None, [how(Rehearsal(roots, [template, newcomer]))]))
        return []

    if witnessed or len(leaves) == 1:
        for leaf in leaves:
            for old, new in rehearse(partial(Rehearsal.formula, scheduler=leaf)):
                if not witnessed or _explains(old["lr"], template):
                    return new
    if witnessed and proportional and not _has_floor(roots, template):
        return newcomer.options

    misses = []
    # Schedulers do not record how their steps were mixed, so these are the usual ways.
    usual = list(product((roots, roots[::-1]), (True, False)))
    for order, together in usual if len(roots) > 1 else usual[:1]:
        for old, new in rehearse(partial(Rehearsal.replay, order=order, together=together)):
            if not witnessed or _explains(old["lr"], template):
                return new
            if old["lr"]:
                misses.append(new["lr"] / old["lr"])
    # Something else has moved the template's rate, and would have moved the newcomer's alike.
    if misses:
        return newcomer.options | {"lr": misses[0] * float(template.options["lr"])}
    return newcomer.options


def _explains(rate: float, template: Share) -> bool:
    real = template.options["lr"]
    # A rate that is updated from its last value drifts from its formula, more so in float32.
    coarse = isinstance(real, Tensor) and real.dtype != torch.float64
    return math.isclose(rate, float(real), rel_tol=1e-4 if coarse else 1e-9)


def _has_floor(roots: Roots, template: Share) -> bool:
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
        inside = optimizers.member_at(scheduler, scheduler.last_epoch)
    else:
        inside = optimizers.members(scheduler) if isinstance(scheduler, ChainedScheduler) else []
    if inside:
        return [leaf for child in inside for leaf in in_charge(child)]
    return [] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else [scheduler]


def steps_taken(scheduler: LRScheduler) -> int:
    if isinstance(scheduler, ChainedScheduler) and (inside := optimizers.members(scheduler)):
        return steps_taken(inside[0])
    return int(getattr(scheduler, "last_epoch", 0))


class Rehearsal:
    """Copies of `roots` that schedule one stand-in group per share, in plain floats."""

    def __init__(self, roots: Roots, shares: Sequence[Share]) -> None:
        options = ({key: _plain(v) for key, v in share.options.items()} for share in shares)
        self.groups: list[Group] = [{"params": [], **each} for each in options]
        defaults = roots[0].optimizer.defaults
        optimizer = optimizers.quiet_optimizer(param_groups=self.groups, defaults=defaults)
        originals = family(roots)
        self._copies: dict[int, Any] = {id(each): object.__new__(type(each)) for each in originals}
        for original in originals:
            # A `step` that was patched onto the instance would step the original.
            own = {"step", *(c.name for c in shares[0].entries if c.scheduler is original)}
            state = {key: self._stand_in(v) for key, v in vars(original).items() if key not in own}
            vars(self._copies[id(original)]).update(state, optimizer=optimizer)
        for column in shares[0].entries:
            if id(column.scheduler) in self._copies:
                entries = [_plain(share.entries[column]) for share in shares]
                setattr(self._copies[id(column.scheduler)], column.name, entries)

    def next_rates(self, scheduler: LRScheduler) -> list[float]:
        """What `scheduler` makes of the groups' rates at its present position."""
        return optimizers.next_rates(self._copies[id(scheduler)])

    def formula(self, scheduler: LRScheduler) -> list[Group] | None:
        """The groups as `scheduler` alone would have them now, if that needs no history."""
        rates = self.next_rates(scheduler)
        self._set_rates([2 * group["lr"] + 1 for group in self.groups])
        if self.next_rates(scheduler) != rates:
            if (closed := optimizers.closed_form_rates(self._copies[id(scheduler)])) is None:
                return None
            rates = closed
        self._set_rates(rates)
        return self.groups

    def replay(self, order: Roots, *, together: bool) -> list[Group]:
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
            for child in optimizers.members(double):
                self._rewind(child)
            if isinstance(double, SequentialLR):
                double.last_epoch = 0
                self._start_over()
                double.recursive_undo()
                optimizers.take_initial_step(*optimizers.member_at(double, 0))
            return
        double.last_epoch = -1
        if isinstance(double, lr_scheduler.CosineAnnealingWarmRestarts):
            double.T_cur, double.T_i = -1, double.T_0
        optimizers.take_initial_step(double)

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
