"""A change of size along one dimension, and what it does to tensors, grids and regions."""

import attrs
import torch
from torch import Tensor

from optimgr._kernels.layout import require_memory
from optimgr._native.pages import on_huge_pages
from optimgr._regions import Cells, Piece, Region, Window, deepened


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

    @property
    def size_after(self) -> int:
        return self.survivors + self.added

    @property
    def adds_fresh(self) -> bool:
        """Whether it adds slices that inherit nothing."""
        return self.added > 0 and self.parents is None

    @property
    def only_appends(self) -> bool:
        """Whether every cell keeps its row-major position."""
        return self.kept is None and self.dim == 0

    def as_splice(self) -> "Splice":
        return self

    def shape_of(self, shape: torch.Size) -> torch.Size:
        return torch.Size([*shape[: self.dim], self.size_after, *shape[self.dim + 1 :]])

    @torch.no_grad()
    def apply(self, tensor: Tensor, fill: Tensor | complex, *, inherit: bool = False) -> Tensor:
        """A new tensor in the same memory format. `fill` is for the slices that inherit nothing."""
        require_memory(tensor)
        order = range(tensor.ndim) if tensor.is_contiguous() else tensor.dim_order()
        shape = self.shape_of(tensor.shape)
        result = torch.empty_permuted(shape, tuple(order), dtype=tensor.dtype, device=tensor.device)
        head, tail = on_huge_pages(result).split([self.survivors, self.added], self.dim)
        self._select(tensor, self.kept, head)
        self.fill_tail(tail, tensor, fill, inherit=inherit)
        return result

    def fill_tail(
        self, tail: Tensor, tensor: Tensor, fill: Tensor | complex, *, inherit: bool
    ) -> None:
        if inherit and self.parents is not None:
            self._select(tensor, self.parents, tail)
        elif isinstance(fill, Tensor):
            tail.copy_(fill)
        else:
            tail.fill_(fill)

    def apply_to_grid(self, grid: Tensor, shape: torch.Size, *, inherit: bool) -> Tensor:
        """New cells are zero. A grid gets deeper only if they must be told from the old."""
        if grid.ndim <= self.dim and (not self.added or (inherit and self.parents is not None)):
            return grid.clone()
        return self.apply(deepened(grid, shape, self.dim + 1), 0, inherit=inherit)

    def apply_to_piece(self, piece: Piece) -> Piece:
        """Where the survivors among the cells of `piece` end up. Only appending allows repeats."""
        shape, device = piece.region.shape, piece.values.device
        if self.only_appends and isinstance(piece.region, Window | Cells) and piece.region.depth:
            return Piece(attrs.evolve(piece.region, shape=self.shape_of(shape)), piece.values)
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
class Swap:
    """A cut in which survivors from the end fill the holes. It lists only what changes."""

    dim: int
    size: int  # Before.
    removed: Tensor  # In rising order.
    sources: Tensor
    destinations: Tensor

    @classmethod
    def removing(cls, removed: Tensor, dim: int, size: int) -> "Swap":
        left = size - len(removed)
        holes, stays = removed[removed < left], torch.ones_like(removed, dtype=torch.bool)
        stays[removed[len(holes) :] - left] = False
        return cls(dim, size, removed, stays.nonzero().flatten() + left, holes)

    @property
    def survivors(self) -> int:
        return self.size - len(self.removed)

    @property
    def size_after(self) -> int:
        return self.survivors

    @property
    def adds_fresh(self) -> bool:
        return False

    def as_splice(self) -> Splice:
        kept = torch.arange(self.survivors, device=self.removed.device)
        return Splice(self.dim, self.size, kept.index_copy_(0, self.destinations, self.sources))
