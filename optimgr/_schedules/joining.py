"""Give a new group its marks, its present rate and its entries in the per-group lists."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from optimgr._schedules.forecast import forecast
from optimgr._schedules.lists import Column, Kind, family
from optimgr._schedules.share import (
    SCHEDULER_KEYS,
    Group,
    Rate,
    Share,
    options_of,
    shaped_like,
    unshared,
)

# CyclicLR reads these lists, and only writes the marks of the same meaning.
_MARK_OF_LIST = {"base_momentums": "base_momentum", "max_momentums": "max_momentum"}


def follow(roots: Sequence[LRScheduler], group: Group, leader: Share) -> Share:
    """Make `group` continue exactly the present rate and schedule of `leader`."""
    if "lr" in leader.options:
        group["lr"] = unshared(leader.options["lr"])
    group.update(_missing_marks(group, leader))
    group.update(_cycled_momentum(roots, group, leader.options))
    entries = {column: unshared(entry) for column, entry in leader.entries.items()}
    return Share(leader.ancestor, options_of(group), entries)


def join(
    roots: Sequence[LRScheduler],
    group: Group,
    template: Share,
    *,
    up_to_date: bool,
    given: Mapping[Column, Any],
) -> Share:
    """Put `group` where it would be, had it been there from the start.

    Args:
        roots: The outermost schedulers. With none, the group gets marks and keeps its rate.
        group: The new group, which is written to. Marks that it has already are kept.
        template: The share whose functions and bounds it takes.
        up_to_date: Whether the template's rate is that of the present position.
        given: Entries that the user has chosen for it.
    """
    old, new = _bases(template, group)
    scaled = template.rescaled(old, new)
    options = options_of(group) | _missing_marks(group, scaled)
    entries = scaled.entries | _entries_from_marks(group, template) | dict(given)

    if roots and template.base is not None:
        options |= _cycled_momentum(roots, options, template.options)
        present = forecast(
            roots,
            template,
            Share(template.ancestor, options | {"lr": scaled.options["lr"]}, entries),
            witnessed=up_to_date and bool(old),
            proportional=not given and "swa_lr" not in group,
        )
        options["lr"] = shaped_like(group["lr"], float(present["lr"]))
        options |= _cycled_momentum(roots, options, present)

    changed = ["lr", *_missing_marks(group, scaled), *_cycled_momentum(roots, options, options)]
    group.update({key: unshared(options[key]) for key in changed})
    for column in entries:
        if column.kind is Kind.PRESENT:
            entries[column] = unshared(group["lr"])
    return Share(template.ancestor, options, entries)


def _bases(template: Share, group: Group) -> tuple[Rate, Rate]:
    """The template's and the group's rates that stand for the same point of the schedule."""
    for key in ("max_lr", "initial_lr"):
        if key in group and key in template.options:
            return template.options[key], group[key]
    base = template.base
    return template.options["lr"] if base is None else base, group["lr"]


def _missing_marks(group: Group, source: Share) -> Group:
    missing = (SCHEDULER_KEYS & source.options.keys()) - group.keys()
    return {key: unshared(source.options[key]) for key in sorted(missing)}


def _entries_from_marks(group: Group, template: Share) -> dict[Column, Any]:
    return {
        column: group[_MARK_OF_LIST[column.name]]
        for column in template.entries
        if _MARK_OF_LIST.get(column.name) in group
    }


def _cycled_momentum(roots: Sequence[LRScheduler], group: Group, source: Group) -> Group:
    """The option that gives `group` the momentum of `source`, if a scheduler cycles it."""
    if not any(getattr(scheduler, "cycle_momentum", False) for scheduler in family(roots)):
        return {}
    if "betas" in group:
        return {"betas": (unshared(source["betas"][0]), *group["betas"][1:])}
    return {"momentum": unshared(source["momentum"])}
