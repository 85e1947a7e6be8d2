"""Joining an `SWALR`, which takes over part-way and moves each rate from there to `swa_lr`."""

import math
from collections.abc import Callable

from torch.optim.swa_utils import SWALR

from optimgr._native.annealing import annealed
from optimgr._schedules.lists import Group, Share, has_lost_base, unshared
from optimgr._schedules.rehearsal import Roots


def with_common_target(roots: Roots, template: Share, scaled: Share) -> Share:
    """`scaled` with the template's own `swa_lr`, if the groups show that it follows no base."""
    if not roots or (target := template.options.get("swa_lr")) is None:
        return scaled
    marks, entries = {"swa_lr": unshared(target)}, dict(scaled.entries)
    if has_lost_base(template.options):
        marks["initial_lr"] = unshared(target)
        for column in entries:
            if column.name == "base_lrs" and isinstance(column.scheduler, SWALR):
                entries[column] = unshared(target)
    else:
        groups = [group for group in roots[0].optimizer.param_groups if "swa_lr" in group]
        bases = {float(group["initial_lr"]) for group in groups if "initial_lr" in group}
        if len(bases) < 2 or any(group["swa_lr"] != target for group in groups):
            return scaled
    return Share(scaled.ancestor, scaled.options | marks, entries)


def is_proportional(template: Share, newcomer: Share) -> bool:
    """Whether their targets, if they have any, are in the ratio of their bases."""
    if "swa_lr" not in template.options or template.base is None or newcomer.base is None:
        return True
    old, new = template.options["swa_lr"], newcomer.options["swa_lr"]
    return math.isclose(old * newcomer.base, new * template.base, rel_tol=1e-6)


def forecast(
    swa: SWALR,
    template: Share,
    newcomer: Share,
    witnessed: bool,
    earlier: Callable[[Share, Share, bool], Group] | None,
) -> Group:
    """The newcomer's options now. `earlier` forecasts for the schedulers that it took over from."""
    weight, target = annealed(swa), float(newcomer.options["swa_lr"])
    if weight == 1:
        return newcomer.options | {"lr": target}
    options, start = newcomer.options, float(newcomer.base or newcomer.options["lr"])
    if template.base is not None:
        rate, its_target = float(template.options["lr"]), float(template.options["swa_lr"])
        its_start = (rate - weight * its_target) / (1 - weight)
        start *= its_start / float(template.base) if witnessed else 1
        if earlier is not None:
            then = earlier(_before(template, its_start), _before(newcomer, start), witnessed)
            options, start = then, float(then["lr"])
    return options | {"lr": weight * target + (1 - weight) * start}


def _before(share: Share, rate: float) -> Share:
    """As it was when annealing began."""
    options = {key: value for key, value in share.options.items() if key != "swa_lr"}
    if has_lost_base(share.options):
        options["initial_lr"] = share.base
    return Share(share.ancestor, options | {"lr": rate}, share.entries)
