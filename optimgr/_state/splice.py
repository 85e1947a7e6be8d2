"""The one way in which anything is resized: keep some slices, then add some."""

import attrs
import torch
from torch import Tensor

from optimgr._kernels.layout import require_memory
from optimgr._kernels.memory import on_huge_pages
from optimgr._regions.geometry import Cells, Piece, Region, deepened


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
        result = torch.empty_permuted(
            self.shape_of(tensor.shape), tuple(order), dtype=tensor.dtype, device=tensor.device
        )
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
