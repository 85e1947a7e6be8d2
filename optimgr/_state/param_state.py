"""All that travels with one parameter, as a value apart from any optimizer, and its resizing."""

import attrs
import torch
from torch import Tensor

from optimgr._copying import cloned
from optimgr._kernels.layout import Layout
from optimgr._optimizers.rule import Entry, Group, Rule
from optimgr._regions import Region, Window, coverage, union
from optimgr._regions.gradient import RegionGradient, as_sparse, pieces_of
from optimgr._state import entries
from optimgr._state.clocks import Clocks
from optimgr._state.splice import Splice


@attrs.frozen(eq=False)
class Pending:
    """What the next step would apply."""

    grad: Tensor | None
    covered: Region | None  # What a dense gradient stands for, if that is not everything.
    restrictions: list[Region] | None

    @classmethod
    def of(cls, tensor: Tensor, restrictions: list[Region] | None = None) -> "Pending":
        grad = tensor.grad
        return cls(grad, None if grad is None else coverage.of(grad), restrictions)

    def spliced(
        self, splice: Splice, before: Tensor, after: Tensor, dense: Tensor | None = None
    ) -> "Pending":
        """New slices are not touched. `dense` is what a dense gradient becomes, if known."""
        grad, covered, restrictions, device = self.grad, None, self.restrictions, before.device
        if restrictions is not None:
            restrictions = [splice.apply_to_region(r, device) for r in union(restrictions, device)]
        if isinstance(grad, RegionGradient):
            is_listed = splice.only_appends and all(region.depth for region, _ in grad.terms)
            pieces = map(splice.apply_to_piece, grad.terms if is_listed else grad.pieces)
            grad = RegionGradient.of(after, pieces, is_merged=not is_listed)
        elif grad is not None and grad.is_sparse:
            grad = as_sparse(list(map(splice.apply_to_piece, pieces_of(grad))), after)
        elif grad is not None:
            if self.covered is not None:
                covered = splice.apply_to_region(self.covered, device)
            elif splice.added:
                covered = Window(after.shape, Window.whole(before.shape).ranges)
            grad = splice.apply(grad, 0) if dense is None else dense
        return Pending(grad, covered, restrictions)


@attrs.frozen(eq=False)
class ParamState:
    """`StateStore.take` gives one, and `Edit.put` takes one. The default is that of a newcomer."""

    entry: Entry = attrs.Factory(dict)
    clocks: Clocks | None = None
    frozen_cells: Tensor | None = None
    offloaded: tuple[str, ...] = ()  # The keys of the entry that wait on the host for a thaw.
    pending: Pending | None = None  # Without one, the parameter keeps what it has.

    def copy(self, device: torch.device | str | None = None) -> "ParamState":
        """It shares nothing, and leaves out what is pending."""
        clocks, cells = self.clocks and self.clocks.copy(device), cloned(self.frozen_cells, device)
        return ParamState(cloned(self.entry, device), clocks, cells, self.offloaded)

    def moved(self, old: Layout, new: Layout, rule: Rule) -> "ParamState":
        """For a parameter laid out as `new`. It shares what needs no conversion."""
        clocks, cells = self.clocks, self.frozen_cells
        if clocks is not None and clocks.ticks.device != new.device:
            clocks = clocks.copy(new.device)
        cells = None if cells is None else cells.to(new.device)
        entry = entries.converted(self.entry, old, new, rule)
        return attrs.evolve(self, entry=entry, clocks=clocks, frozen_cells=cells)

    def spliced(self, splice: Splice, tensor: Tensor, group: Group, rule: Rule) -> "ParamState":
        """A copy for `tensor` once it is resized. New slices are not frozen.

        It leaves out what is pending, which needs the new values.
        """
        before, shape = self.clocks or Clocks.of(self.entry, tensor, rule), tensor.shape
        ticks, *scalars = (splice.apply_to_grid(grid, shape, inherit=True) for grid in before.grids)
        planes = [key for key, value in self.entry.items() if rule.is_plane(key, value, shape)]
        entry = {key: v if key in planes else cloned(v) for key, v in self.entry.items()}
        for key in planes:
            fresh = rule.fresh_value(key, group, entry[key].dtype)
            entry[key] = splice.apply(entry[key].to_dense(), fresh, inherit=True)
        if (cells := self.frozen_cells) is not None:
            cells = splice.apply_to_grid(cells, shape, inherit=False)
            cells = cells if cells.any() else None
        clocks = Clocks(ticks, dict(zip(before.scalars, scalars, strict=True)))
        if not clocks.recount(entry):
            return ParamState(frozen_cells=cells)
        return ParamState(
            entry, clocks if ticks.ndim and rule.elementwise else None, cells, self.offloaded
        )
