"""Finding a scheduler's per-group lists, and what a third party's constructor would put in them.

A list may have one entry for each group by chance, as milestones may. So a copy is built and
stepped with one group more: a list is per-group if it then comes out longer, or has to be.
"""

import math
import re
import weakref
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from optimgr._native.optimizers import PRESENT_RATES
from optimgr._schedules import foreign
from optimgr._schedules.lists import (
    Column,
    Group,
    Kind,
    Rate,
    Scheduler,
    Share,
    is_torchs,
    kind_by_name,
    options_of,
)
from optimgr._schedules.rehearsal import Rehearsal, unnoticed

_TORCH_LISTS = {"base_lrs", "max_lrs", "min_lrs", "base_momentums", "max_momentums", "lr_lambdas"}
_OF_RATES = re.compile(r"(^|_)(lrs?|learning_rates?)(_|$)")


def columns_of(scheduler: Scheduler, groups: int) -> list[Column]:
    """Its per-group lists, for an optimizer with so many `groups`. Their length is not checked."""
    held = {name: v for name, v in vars(scheduler).items() if isinstance(v, list | tuple)}
    kinds = {
        name: kind
        for name, entries in held.items()
        if (name in _TORCH_LISTS or name == PRESENT_RATES or len(entries) == groups)
        and (kind := kind_by_name(scheduler, name)) is not None
    }
    if not is_torchs(type(scheduler)):
        lengths = {len(held[name]) for name in kinds}
        kinds |= _by_trial(scheduler, held, kinds, groups) if lengths <= {groups} else {}
        absent = (name for name, value in vars(scheduler).items() if value is None)
        kinds |= {name: Kind.PASSING for name in absent if name.lstrip("_") == "restore_lr"}
    return [Column(weakref.ref(scheduler), name, kind) for name, kind in kinds.items()]


def with_built_entries(template: Share, scaled: Share, old: Rate, new: Rate, group: Group) -> Share:
    """`scaled` with the constructor's entries for `group`, where it gets the template's right."""
    columns = [c for c in scaled.entries if c.kind is Kind.BUILT and c.scheduler is not None]
    entries = dict(scaled.entries)
    for scheduler in {id(column.scheduler): column.scheduler for column in columns}.values():
        shares = [_at_start(template, template.options, old), _at_start(scaled, group, new)]
        with unnoticed():
            built = vars(Rehearsal([scheduler], shares).build(scheduler))
            for column in (column for column in columns if column.scheduler is scheduler):
                if _same(built[column.name][0], template.entries[column]):
                    entries[column] = built[column.name][1]
    return Share(scaled.ancestor, scaled.options, entries)


def _by_trial(
    scheduler: Scheduler, held: Mapping[str, Sequence[Any]], named: dict[str, Kind], groups: int
) -> dict[str, Kind]:
    fitting = [name for name, v in held.items() if len(v) == groups and all(map(_is_entry, v))]
    unknown, kinds = [name for name in fitting if name not in named], dict[str, Kind]()
    if unknown and _serves_one_more(scheduler, [*named, *unknown]):
        for name in unknown:
            if not _serves_one_more(scheduler, [*named, *(n for n in unknown if n != name)]):
                kinds[name] = _guess(scheduler, name)

    # What descends from one of torch's schedules keeps torch's meaning for torch's lists.
    parents = (cls for cls in type(scheduler).__mro__ if not cls.__name__.endswith("LRScheduler"))
    settled = {PRESENT_RATES, *(_TORCH_LISTS if any(map(is_torchs, parents)) else ())}
    with unnoticed():
        rehearsal = _with_one_more(scheduler, [*named, *kinds], at_start=True)
        bases, given = [g["lr"] for g in rehearsal.groups], vars(rehearsal.double(scheduler))
        for name, built in vars(rehearsal.build(scheduler)).items():
            is_longer = isinstance(built, list | tuple) and len(built) == len(bases)
            if name in settled or name not in held or not is_longer or built is given[name]:
                continue
            if all(map(_is_entry, built)) and (name in fitting or held[name] != built):
                presumed = named.get(name) or kinds.get(name) or _guess(scheduler, name)
                kinds[name] = _kind_of(name, built, held[name], bases, presumed)
    return kinds


def _kind_of(
    name: str, built: Sequence[Any], real: Sequence[Any], bases: list[float], presumed: Kind
) -> Kind:
    if presumed is Kind.FUNCTION or not all(isinstance(entry, Real | Tensor) for entry in built):
        return presumed
    if all(map(_same, built, bases)):
        return Kind.BOUND if name == "base_lrs" and presumed is Kind.BOUND else Kind.BASE
    if not _same(built[-1], built[-2]):
        return Kind.BUILT
    return Kind.SHARED if all(_same(built[0], entry) for entry in real) else presumed


def _guess(scheduler: Scheduler, name: str) -> Kind:
    """For a list whose origin the constructor does not show."""
    entries, groups = getattr(scheduler, name), scheduler.optimizer.param_groups
    if any(map(callable, entries)):
        return Kind.FUNCTION
    if not all(isinstance(entry, Real | Tensor) for entry in entries):
        return Kind.SHARED
    if all(map(_same, entries, (group.get("initial_lr", group["lr"]) for group in groups))):
        return Kind.BASE
    return Kind.BOUND if _OF_RATES.search(name) else Kind.SHARED


def _with_one_more(scheduler: Scheduler, longer: list[str], *, at_start: bool) -> Rehearsal:
    """The further group repeats the last one's entries, and `at_start` it has another base."""
    groups, ref = scheduler.optimizer.param_groups, weakref.ref(scheduler)
    columns, shares = [Column(ref, name, Kind.SHARED) for name in longer], []
    for position in (*range(len(groups)), -1):
        share = Share(0, options_of(groups[position]), {c: c.read()[position] for c in columns})
        base = float(share.options["initial_lr" if "initial_lr" in share.options else "lr"])
        base = base if position >= 0 else 0.37 * base or 0.37
        shares.append(_at_start(share, share.options, base) if at_start else share)
    return Rehearsal([scheduler], shares)


def _serves_one_more(scheduler: Scheduler, longer: list[str]) -> bool:
    """Whether, with these lists `longer`, it gives a further group a rate whenever it gives any."""
    with unnoticed():
        rehearsal = _with_one_more(scheduler, longer, at_start=False)
        if isinstance(scheduler, LRScheduler) and not foreign.has_own_step(scheduler):
            double = rehearsal.double(scheduler)
            for double.last_epoch in (scheduler.last_epoch, 1):
                if len(rehearsal.next_rates(scheduler)) != len(rehearsal.groups):
                    return False
            return True
        return all(rates[-1] is not None for rates in foreign.samples(scheduler, rehearsal))
    return False


def _at_start(share: Share, group: Group, base: Rate) -> Share:
    marks = {"initial_lr": base} if "initial_lr" in share.options else {}
    return Share(share.ancestor, options_of(group) | marks | {"lr": base}, share.entries)


def _is_entry(entry: Any) -> bool:
    if isinstance(entry, list | tuple):
        return all(isinstance(item, Real) for item in entry)
    return (
        isinstance(entry, Real) or callable(entry) or (isinstance(entry, Tensor) and not entry.ndim)
    )


def _same(one: Any, other: Any) -> bool:
    coarse = isinstance(one, Tensor) or isinstance(other, Tensor)
    return math.isclose(one, other, rel_tol=1e-6 if coarse else 1e-12)
