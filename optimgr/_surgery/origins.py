"""Where the elements of one tensor came from, and their share of anything that sources have."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from optimgr._regions import padded
from optimgr._surgery.graph import View
from optimgr._surgery.replaying import Replay, ValuesOf
from optimgr._surgery.sources import Source


class Origins:
    """A tensor that stays, with its shape, is its `own` source where nothing was copied in."""

    def __init__(self, tensor: Tensor, view: View, before: Source | None) -> None:
        self.tensor, self._view = tensor, view
        self.own = before if before and before.geometry.shape == tensor.shape else None
        self.history = view.node.history() if view.node and tensor.numel() else []
        self._traced = [source for node in self.history for source in node.sources]

    @property
    def is_unchanged(self) -> bool:
        return self.own is not None and (not self.history or self._plain_original is self.own)

    @cached_property
    def counts(self) -> dict[Source, int]:
        """How many elements each source gave, the most first."""
        if not self.history or self.history[-1].sole:
            sole = self.history[-1].sole if self.history else self.own
            return {sole: self.tensor.numel()} if sole and self.tensor.numel() else {}
        labels, sources = self._labels, [self.own, *self._traced]
        cells = torch.bincount(labels.flatten(), minlength=len(sources)).tolist()
        counts: dict[Source, int] = {}
        for source, count in zip(sources, cells, strict=True):
            if source is not None and count:
                counts[source] = (
                    counts.get(source, 0) + count * self.tensor.numel() // labels.numel()
                )
        return dict(sorted(counts.items(), key=lambda pair: -pair[1]))

    @property
    def main(self) -> Source | None:
        return next(iter(self.counts), None)

    def original(self) -> Source | None:
        """The source of which it is a whole copy, with each element in its old place."""
        if (source := self._plain_original) or list(self.counts.values()) != [self.tensor.numel()]:
            return source
        (source,), shape = self.counts, self.tensor.shape
        if source.geometry.shape != shape:
            return None
        places = torch.arange(1, shape.numel() + 1, device=self.tensor.device).view(shape)
        return source if self.plane({source: places}.get, torch.int64).equal(places) else None

    def plane(self, values_of: ValuesOf, dtype: torch.dtype) -> Tensor:
        """Each element's value in its source, or 0."""
        plane = self._replayed(values_of, dtype)
        has_gaps = self.own in self.counts and not self.history[-1].sole
        if has_gaps and self.own and (own := values_of(self.own)) is not None:
            gaps = padded(self._labels == 0, plane.ndim)
            torch.where(gaps, own.to(plane.device, dtype), plane, out=plane)
        return plane

    def grid(self, grid_of: Callable[[Source], Tensor | None], dtype: torch.dtype) -> Tensor:
        """The same for grids, at the coarsest grain that will do."""
        grids = {s: grid for s in self.counts if (grid := grid_of(s)) is not None}
        if any(grid.ndim for grid in grids.values()):
            full = {s: padded(grid, len(s.geometry.shape)) for s, grid in grids.items()}
            return _coarsest(self.plane(full.get, dtype))
        by_label = [grids[s].item() if s in grids else 0 for s in (self.own, *self._traced)]
        table = torch.tensor(by_label, dtype=dtype, device=self.tensor.device)
        return _coarsest(table[self._labels.int()])

    @cached_property
    def _plain_original(self) -> Source | None:
        """`original`, where the trace shows it."""
        sources = self._traced if len(self.history) == 1 else []
        geometry, among = self._view.geometry, [self.own] if self.own in sources else sources
        alike = (s for s in among if s and s.geometry.has_order_of(geometry))
        return next((s for s in alike if s.geometry.offset == geometry.offset), None)

    @cached_property
    def _labels(self) -> Tensor:
        """A grid of positions among the traced, from 1. It has 0 where nothing was copied in."""
        dtype, device = torch.uint8 if len(self._traced) < 256 else torch.int32, self.tensor.device
        numbers = torch.arange(len(self._traced) + 1, device=device).to(dtype)
        labels: dict[Source, Tensor] = dict(zip(self._traced, numbers[1:], strict=True))
        if not self.history:
            return numbers[0]
        if sole := self.history[-1].sole:
            return labels[sole]
        return _coarsest(self._replayed(labels.get, dtype))

    def _replayed(self, values_of: ValuesOf, dtype: torch.dtype) -> Tensor:
        return Replay(values_of, dtype, self.tensor.device).run(self.history, self._view.geometry)


def _coarsest(grid: Tensor) -> Tensor:
    while grid.ndim and grid.equal(grid[..., :1].expand_as(grid)):
        grid = grid[..., 0]
    return grid.clone(memory_format=torch.contiguous_format)
