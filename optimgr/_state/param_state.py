"""All that travels with one parameter, as a value apart from any optimizer, and its resizing."""

import attrs
import torch
from torch import Tensor

from optimgr._copying import cloned
from optimgr._kernels.layout import Layout, require_memory
from optimgr._native.pages import on_huge_pages
from optimgr._optimizers.rule import Entry, Group, Rule
from optimgr._regions import Cells, Piece, Region, Window, deepened, union
from optimgr._regions.gradient import RegionGradient, as_sparse, pieces_of
from optimgr._state import entries
from optimgr._state.clocks import Clocks


@attrs.frozen(eq=False)
class Splice:
    dim: int
    size: int  # Before.
    kept: Tensor | None = None  # Positions, in their new order. None keeps all.
    added: int = 0
    parents: Tensor | None = None  # For each added slice, the old one that it inherits from.

    @property
    def survivors(self) -> int:
        return self.size if self.kept is None else len(self.kept)

    def shape_of(self, shape: torch.Size) -> torch.Size:
        return torch.Size([*shape[: self.dim], self.survivors + self.added, *shape[self.dim + 1 :]])

    @torch.no_grad()
    def apply(self, tensor: Tensor, fill: Tensor | complex, *, inherit: bool = False) -> Tensor:
        """A new tensor in the same memory format. `fill` is for the slices that inherit nothing."""
        require_memory(tensor)
        order = range(tensor.ndim) if tensor.is_contiguous() else tensor.dim_order()
        shape = self.shape_of(tensor.shape)
        result = torch.empty_permuted(shape, tuple(order), dtype=tensor.dtype, device=tensor.device)
        head, tail = on_huge_pages(result).split([self.survivors, self.added], self.dim)
        self._select(tensor, self.kept, head)
        if inherit and self.parents is not None:
            self._select(tensor, self.parents, tail)
        elif isinstance(fill, Tensor):
            tail.copy_(fill)
        else:
            tail.fill_(fill)
        return result

    def apply_to_grid(self, grid: Tensor, shape: torch.Size, *, inherit: bool) -> Tensor:
        """New cells are zero. A grid gets deeper only if they must be told from the old."""
        if grid.ndim <= self.dim and (not self.added or (inherit and self.parents is not None)):
            return grid.clone()
        return self.apply(deepened(grid, shape, self.dim + 1), 0, inherit=inherit)

    def apply_to_piece(self, piece: Piece) -> Piece:
        """Where the survivors among the cells of `piece` end up. It has no repeated cells."""
        shape, device = piece.region.shape, piece.values.device
        depth = max(piece.region.depth, self.dim + 1 if self.added else 1)
        old, values = piece.as_cells(depth)
        if depth <= self.dim:
            inner = attrs.evolve(self, dim=self.dim - depth + 1)
            return Piece(Cells(self.shape_of(shape), depth, old.flat), inner.apply(values, 0))
        numbers = torch.full((shape[:depth].numel(),), -1, device=device)
        numbers[old.flat] = torch.arange(len(old.flat), device=device)
        numbers = self.apply(numbers.view(shape[:depth]), -1).flatten()
        flat = (numbers >= 0).nonzero().flatten()
        return Piece(Cells(self.shape_of(shape), depth, flat), values[numbers[flat]])

    def apply_to_region(self, region: Region, device: torch.device) -> Region:
        return self.apply_to_piece(Piece.blank(region, device)).region

    def _select(self, tensor: Tensor, positions: Tensor | None, out: Tensor) -> None:
        if positions is None:
            out.copy_(tensor)
        elif out.is_contiguous() and out.numel():
            torch.index_select(tensor, self.dim, positions.to(tensor.device), out=out)
        else:
            out.copy_(tensor.index_select(self.dim, positions.to(tensor.device)))


@attrs.frozen(eq=False)
class Pending:
    """What the next step would apply."""

    grad: Tensor | None
    covered: Region | None  # What a dense gradient stands for, if that is not everything.
    restrictions: list[Region] | None

    def spliced(self, splice: Splice, before: Tensor, after: Tensor) -> "Pending":
        """New slices are not touched."""
        grad, covered, restrictions, device = self.grad, None, self.restrictions, before.device
        if restrictions is not None:
            restrictions = [splice.apply_to_region(r, device) for r in union(restrictions, device)]
        if isinstance(grad, RegionGradient):
            grad = RegionGradient.of(after, map(splice.apply_to_piece, grad.pieces))
        elif grad is not None and grad.is_sparse:
            grad = as_sparse(list(map(splice.apply_to_piece, pieces_of(grad))), after)
        elif grad is not None:
            if self.covered is not None:
                covered = splice.apply_to_region(self.covered, device)
            elif splice.added:
                covered = Window(after.shape, Window.whole(before.shape).ranges)
            grad = splice.apply(grad, 0)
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
        return ParamState(entry, clocks if ticks.ndim else None, cells, self.offloaded)
