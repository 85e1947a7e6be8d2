"""Facts about regions of one tensor, kept at the coarsest grain that is needed.

A *grid* of depth `d` has the shape of the tensor's first `d` dimensions, and each of its *cells*
stands for all elements below it. Depth 0 is the whole tensor, depth 1 its rows.
"""

from typing import Any

import attrs
import torch
from torch import Tensor

from optimgr._regions.geometry import padded
from optimgr._state.entries import cloned
from optimgr._state.packing import Entry


def deepened(grid: Tensor, shape: torch.Size, depth: int) -> Tensor:
    """`grid`, or a copy of it that has at least `depth` dimensions of `shape`."""
    if grid.ndim >= depth:
        return grid
    return padded(grid, depth).expand(shape[:depth]).clone(memory_format=torch.contiguous_format)


@attrs.define(eq=False)
class Clocks:
    """Step counts, and any other scalar state, by cell.

    The parameter's `entry` shows the values of the oldest cell. `shown` remembers them, so that
    one that the user has since changed can be told from one that was only left there.
    """

    ticks: Tensor  # int32. 0 marks a cell that is as newly built.
    scalars: dict[str, Tensor] = attrs.Factory(dict)
    entry: Entry = attrs.Factory(dict)
    shown: dict[str, tuple[Any, float]] = attrs.Factory(dict)

    @property
    def grids(self) -> list[Tensor]:
        return [self.ticks, *self.scalars.values()]

    @property
    def differ(self) -> bool:
        return any(bool((grid != grid.flatten()[:1]).any()) for grid in self.grids if grid.ndim)

    def copy(self, device: torch.device | str | None = None) -> "Clocks":
        """The grids alone, attached to no entry."""
        return Clocks(cloned(self.ticks, device), cloned(self.scalars, device))

    def attach(self, entry: Entry) -> None:
        """Take what `entry` holds now as what was shown."""
        self.entry = entry
        keys = [key for key in ("step", *self.scalars) if key in entry]
        self.shown = {key: (entry[key], float(entry[key])) for key in keys}

    def describes(self, entry: Entry) -> bool:
        """Whether `entry` is this state still, perhaps in a new dict or on another device."""
        if entry is self.entry:
            return True
        pairs = [(value, self.entry.get(key)) for key, value in entry.items()]
        return any(
            isinstance(new, Tensor) and (new is old or _is_elsewhere(new, old))
            for new, old in pairs
        )

    def take_assignments(self) -> None:
        """A scalar that was assigned or changed in place since `attach` sets every cell."""
        for key, (held, shown) in self.shown.items():
            value = self.entry.get(key, held)
            if float(value) != shown or not (value is held or _is_elsewhere(value, held)):
                self.scalars.get(key, self.ticks).fill_(float(value))
            self.shown[key] = value, float(value)

    def deepen(self, shape: torch.Size, depth: int) -> None:
        scalars = {key: deepened(grid, shape, depth) for key, grid in self.scalars.items()}
        self.ticks, self.scalars = deepened(self.ticks, shape, depth), scalars


def _is_elsewhere(new: Any, old: Any) -> bool:
    return isinstance(new, Tensor) and isinstance(old, Tensor) and new.device != old.device
