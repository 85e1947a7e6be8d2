"""One group's share of the schedules, and how a new share is derived from it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs
import torch
from torch import Tensor
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from optimgr._schedules.lists import Column, Kind

Rate: TypeAlias = float | Tensor
Group: TypeAlias = dict[str, Any]

RATE_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr")
MOMENTUM_KEYS = ("base_momentum", "max_momentum")
SCHEDULER_KEYS = frozenset(RATE_KEYS + MOMENTUM_KEYS)

# A peak of zero has erased the divisors that OneCycleLR was given, so its defaults stand in.
_ONE_CYCLE_SHARES = {"initial_lr": 1 / 25, "min_lr": 1 / 25 / 1e4}


@attrs.frozen(eq=False)
class Share:
    """All that the schedulers know of one group. It refers to no parameter.

    Attributes:
        ancestor: The original group from which its functions and bounds descend.
        options: The group's options, marks included.
        entries: Its entry in each per-group list.
    """

    ancestor: int
    options: Group
    entries: dict[Column, Any]

    @property
    def base(self) -> Rate | None:
        """The rate that its whole schedule is proportional to: the peak, if it has one."""
        bases: list[Rate] = []
        for column, entry in self.entries.items():
            if column.name == "max_lrs" and isinstance(column.scheduler, CyclicLR):
                bases.insert(0, entry)
            elif column.name == "base_lrs":
                if isinstance(column.scheduler, OneCycleLR):
                    bases.insert(0, self.options.get("max_lr", entry))
                else:
                    bases.append(entry)
        base: Rate | None = bases[0] if bases else None
        return self.options.get("max_lr", self.options.get("initial_lr")) if base is None else base

    def rescaled(self, old: Rate, new: Rate) -> "Share":
        """This share, had its base been `new` and not `old`."""
        marks = {
            key: _rescale(self.options[key], old, new)
            for key in ("lr", *RATE_KEYS)
            if key in self.options
        }
        entries = {
            column: _rescale(entry, old, new)
            if column.kind in (Kind.BOUND, Kind.PRESENT)
            else entry
            for column, entry in self.entries.items()
        }
        if not old:
            self._fill_in_from_zero(marks, entries, new)
        return Share(self.ancestor, self.options | marks, entries)

    def _fill_in_from_zero(self, marks: Group, entries: dict[Column, Any], base: Rate) -> None:
        if "max_lr" in marks:
            marks |= {key: base * share for key, share in _ONE_CYCLE_SHARES.items()}
        for column in entries:
            if column.name == "base_lrs":
                entries[column] = unshared(marks.get("initial_lr", base))
            elif column.name == "min_lrs":
                entries[column] = self.entries[column]


def options_of(group: Mapping[str, Any]) -> Group:
    """A copy of a group's options that later steps do not change."""
    return {
        key: unshared(value) for key, value in group.items() if key not in ("params", "param_names")
    }


def unshared(value: Any) -> Any:
    """Schedulers write tensor rates in place, so no two places may hold the same one."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def shaped_like(model: Rate, value: float) -> Rate:
    """`value` as a new tensor where `model` is one."""
    return torch.full_like(model, value) if isinstance(model, Tensor) else value


def _rescale(rate: Rate, old: Rate, new: Rate) -> Rate:
    if not old:
        return shaped_like(new, float(rate) or float(new))
    if float(old) == float(new):
        return shaped_like(new, float(rate))
    # Dividing first keeps a rate that equals the old base exactly equal to the new one.
    return shaped_like(new, float(new) * (float(rate) / float(old)))
