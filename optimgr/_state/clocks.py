"""Facts about regions of one tensor, kept at the coarsest grain that is needed.

A *grid* of depth `d` has the shape of the tensor's first `d` dimensions, and each of its *cells*
stands for all elements below it. Depth 0 is the whole tensor, depth 1 its rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from optimgr._copying import cloned
from optimgr._kernels.devices import sent, unless_out_of_memory
from optimgr._native.tensors import other_holders
from optimgr._optimizers.rule import Entry, Rule
from optimgr._regions import deepened, padded
from optimgr._state.numbers import number_in, show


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
    # While all cells outside a frozen grid are of one age, the grids above are theirs, of depth 0
    # and on the host. This has that grid, and the clocks at which the cells inside it stand.
    resting: "tuple[Tensor, Clocks] | None" = None
    uneven_outside: Tensor | None = None  # A frozen grid for which that is known not to hold.
    # While all rows are alike, as after columns were reset, this is their number. The grids are
    # then those of one row, without the first dimension.
    rows: int = 0
    rows_differ: bool = False  # Whether that is known not to hold.
    behind: bool = False  # Whether a device has stepped cells since the entry was last written.

    @classmethod
    def of(cls, entry: Entry, tensor: Tensor, rule: Rule) -> "Clocks":
        """The depth-0 clocks that ordinary state stands for.

        Where the optimizer counts no steps, 1 says only that the first one has been taken.
        """
        count = int(entry.get("step", any(value is not None for value in entry.values())))
        keys = (k for k, v in entry.items() if k != "step" and rule.is_scalar(k, v, tensor.shape))
        with torch.inference_mode(False):
            scalars = {key: as_grid(entry[key], tensor.device) for key in keys}
            return cls(torch.full((), count, dtype=torch.int32, device=tensor.device), scalars)

    @property
    def grids(self) -> list[Tensor]:
        return [self.ticks, *self.scalars.values()]

    @property
    def all_grids(self) -> list[Tensor]:
        """With those of the cells that rest."""
        return self.grids + (self.resting[1].grids if self.resting else [])

    @property
    def differ(self) -> bool:
        return any(bool((grid != grid.flatten()[:1]).any()) for grid in self.grids if grid.ndim)

    def copy(self, device: torch.device | str | None = None) -> "Clocks":
        """The grids alone, attached to no entry."""
        return Clocks(cloned(self.ticks, device), cloned(self.scalars, device))

    def on_host(self) -> "Clocks":
        """For reading at once. It takes no memory on the device."""
        resting = self.resting and (self.resting[0].cpu(), self.resting[1].on_host())
        scalars = {key: grid.cpu() for key, grid in self.scalars.items()}
        return Clocks(self.ticks.cpu(), scalars, resting=resting, rows=self.rows)

    def reopened(self) -> "Clocks":
        """With the same grids, to which more can be added."""
        known = self.resting, self.uneven_outside, self.rows, self.rows_differ
        return Clocks(self.ticks, dict(self.scalars), {}, {}, *known)

    def with_scalars(self, keys: Sequence[str], *, wide: bool) -> "Clocks":
        """Clocks that have a grid for each key, as kernels take it. These are left as they are.

        Where a grid is missing, no cell has taken a step.
        """
        dtype = torch.float64 if wide else torch.float32
        clocks, wanted = self, (dtype, self.ticks.shape, True)
        for key in keys:
            grid = self.scalars.get(key)
            if grid is None or (grid.dtype, grid.shape, grid.is_contiguous()) != wanted:
                clocks = clocks.reopened()
                with torch.inference_mode(False):
                    clocks.scalars[key] = torch.zeros_like(self.ticks, dtype=dtype)
                if grid is not None:
                    clocks.scalars[key].copy_(padded(grid, self.ticks.ndim))
        return clocks

    def attach(self, entry: Entry) -> None:
        """Take what `entry` holds now as what was shown."""
        self.entry = entry
        keys = [key for key in ("step", *self.scalars) if key in entry]
        self.shown = {key: (entry[key], number_in(entry[key])) for key in keys}

    def show_reached(self, values: Mapping[str, float]) -> None:
        """A cell has reached that count and those scalars."""
        if values["step"] >= self.shown["step"][1]:
            show(entry := self.entry, values)
            for key in values:
                self.shown[key] = entry[key], number_in(entry[key])

    def is_watched(self, loose: Mapping[Any, Entry], tensor: Tensor) -> bool:
        """Whether someone else holds the entry, or one of its counts, and may read it unnoticed."""
        if other_holders(loose, tensor) > 1:
            return True
        held = (key for key in self.shown if isinstance(self.entry[key], Tensor))
        return any(other_holders(self.entry, key) > 1 for key in held)

    def catch_up(self) -> None:
        """Have the entry show the oldest cell again. It waits for the device."""
        if not self.behind:
            return
        self.take_assignments()
        with unless_out_of_memory():
            has_begun = (self.by_cell() if self.resting else self).recount(self.entry)
            self.behind = False
        if self.behind:
            has_begun = self.on_host().by_cell().recount(self.entry)
            self.behind = False
        if not has_begun:
            show(self.entry, {"step": 0})
        self.attach(self.entry)

    def describes(self, entry: Entry) -> bool:
        """Whether `entry` is this state still, perhaps in a new dict or on another device."""
        return entry is self.entry or any(
            _is_same(v, self.entry.get(key)) for key, v in entry.items() if isinstance(v, Tensor)
        )

    def assign(self, values: Mapping[str, float]) -> None:
        """To every cell."""
        for key, value in values.items():
            if (grid := self.ticks if key == "step" else self.scalars.get(key)) is not None:
                grid.fill_(value)

    @torch.inference_mode(False)
    def split(self, frozen: Tensor) -> "Clocks | None":
        """With the cells in `frozen` resting. None unless there are others, and all alike."""
        depth = max(frozen.ndim, self.ticks.ndim)
        inside, keys = padded(frozen, depth), list(self.scalars)
        grids = [padded(grid, depth) for grid in self.grids]
        if (running := _common(grids, ~inside)) is None:
            return None
        ticks, *scalars = _common(grids, inside) or self.copy().grids
        resting = frozen, Clocks(ticks, dict(zip(keys, scalars, strict=True)))
        ticks, *scalars = (grid.cpu() for grid in running)
        return Clocks(ticks, dict(zip(keys, scalars, strict=True)), resting=resting)

    @torch.inference_mode(False)
    def _spelt_out(self, frozen: Tensor, resting: "Clocks") -> "Clocks":
        def joined(outside: Tensor, inside: Tensor) -> Tensor:
            depth, outside = max(frozen.ndim, inside.ndim), as_grid(outside, inside.device)
            return torch.where(padded(frozen, depth), padded(inside, depth), outside).contiguous()

        none, stand = torch.zeros_like(resting.ticks), resting.scalars
        scalars = {k: joined(v, stand.get(k, none).to(v.dtype)) for k, v in self.scalars.items()}
        return Clocks(joined(self.ticks, resting.ticks), scalars)

    def by_column(self) -> "Clocks | None":
        """A copy that has one row for all, if they are alike."""
        if not all(grid.ndim > 1 and grid.equal(grid[0].expand_as(grid)) for grid in self.grids):
            return None
        return attrs.evolve(self._each(lambda grid: grid[0]), rows=len(self.ticks))

    @torch.inference_mode(False)
    def _each(self, view: Callable[[Tensor], Tensor]) -> "Clocks":
        ticks, *scalars = (view(g).clone(memory_format=torch.contiguous_format) for g in self.grids)
        return Clocks(ticks, dict(zip(self.scalars, scalars, strict=True)))

    def by_cell(self) -> "Clocks":
        """Itself, or a copy in which none is resting and each row has its own."""
        if self.rows:
            return self._each(lambda grid: grid.expand(self.rows, *grid.shape))
        return self._spelt_out(*self.resting) if self.resting else self

    def take_assignments(self) -> None:
        """A scalar that was assigned or changed in place since `attach` sets every cell."""
        for key, (held, shown) in self.shown.items():
            value = self.entry.get(key, held)
            if (number := number_in(value)) == shown and value is held:
                continue
            if number != shown or not _is_same(value, held):
                self.assign({key: number})
                if resting := self.resting and self.resting[1]:
                    if key in self.scalars:  # It has none if no resting cell has taken a step.
                        dtype = self.scalars[key].dtype
                        with torch.inference_mode(False):
                            resting.scalars[key] = torch.empty_like(resting.ticks, dtype=dtype)
                    resting.assign({key: number})
            self.shown[key] = value, number

    def recount(self, entry: Entry) -> bool:
        """Show the oldest cell, after clocks went back or cells went. False if all is fresh."""
        if not (entry and self.ticks.numel()):
            return False
        # numpy's is ten times as fast.
        cell = int((self.ticks.numpy() if self.ticks.is_cpu else self.ticks).argmax())
        if not self.ticks.flatten()[cell]:
            return False
        grids = {"step": self.ticks, **self.scalars}
        show(entry, {key: grid.flatten()[cell].item() for key, grid in grids.items()})
        return True

    @torch.inference_mode(False)
    def deepened(self, shape: torch.Size, depth: int) -> "Clocks":
        """Attached to no entry. It shares the grids that are deep enough."""
        scalars = {key: deepened(grid, shape, depth) for key, grid in self.scalars.items()}
        return Clocks(deepened(self.ticks, shape, depth), scalars)


def _common(grids: list[Tensor], among: Tensor) -> list[Tensor] | None:
    """Each grid's one value `among` some cells, if there are any and it has no other there."""
    if not among.any():
        return None
    found = [grid.masked_select(among) if grid.numel() > 1 else grid.flatten() for grid in grids]
    return [each[0].clone() for each in found] if all((e == e[0]).all() for e in found) else None


def as_grid(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return sent(value.detach().reshape(()), device)
    dtype = torch.float64 if isinstance(value, float) else None
    return torch.full((), value, dtype=dtype, device=device)


def _is_same(new: Any, old: Any) -> bool:
    """Or a tensor that has gone to another device."""
    return new is old or (type(new) is type(old) is Tensor and new.device != old.device)
