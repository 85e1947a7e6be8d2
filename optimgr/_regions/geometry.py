"""The forms of a region. They are always within bounds, so kernels may trust them.

A region's *depth* is the number of leading dimensions that it cuts; it takes the rest whole. It
can therefore read and write any grid of the tensor that is at least that deep.
"""

import functools
import math
from itertools import starmap
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import attrs
import torch
from torch import Tensor

from optimgr._kernels import reference
from optimgr._kernels.tables import Rows

_BOUNDS = attrgetter("start", "stop", "step")


@attrs.frozen
class Window:
    """What slices pick: one range for each dimension."""

    shape: torch.Size
    ranges: tuple[range, ...]

    @classmethod
    def whole(cls, shape: torch.Size) -> "Window":
        return cls(shape, tuple(map(range, shape)))

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def depth(self) -> int:
        depth = len(self.shape)
        while depth and len(self.ranges[depth - 1]) == self.shape[depth - 1]:
            depth -= 1
        return depth

    @property
    def is_empty(self) -> bool:
        return not all(self.ranges)

    def read(self, tensor: Tensor) -> Tensor:
        """A view."""
        return tensor[tuple(starmap(slice, map(_BOUNDS, self.ranges[: tensor.ndim])))]

    def write(self, tensor: Tensor, values: Tensor | complex) -> None:
        self.read(tensor)[...] = values  # type: ignore[assignment]

    def cells(self, depth: int, device: torch.device) -> "Cells":
        flat = torch.zeros(1, dtype=torch.int64, device=device)
        for size, picked in zip(self.shape[:depth], self.ranges, strict=False):
            steps = picked.start + picked.step * torch.arange(len(picked), device=device)
            flat = (flat[:, None] * size + steps).flatten()
        return Cells(self.shape, depth, flat)


@attrs.frozen(eq=False)
class Cells:
    """What anything else picks: positions among the first `depth` dimensions, in row-major order.

    At depth 1 they are rows.
    """

    shape: torch.Size
    depth: int
    flat: Tensor

    @property
    def extent(self) -> tuple[int, ...]:
        return (self.flat.numel(), *self.shape[self.depth :])

    @property
    def is_empty(self) -> bool:
        return not (self.flat.numel() and all(self.shape))

    def read(self, tensor: Tensor) -> Tensor:
        """A copy, with one leading dimension for the cells."""
        listed, index = self.indexed(tensor)
        return reference.gathered(listed, self.flat) if len(index) == 1 else listed[index]

    def write(self, tensor: Tensor, values: Tensor | complex) -> None:
        listed, index = self.indexed(tensor)
        if not (isinstance(values, Tensor) or tensor.is_cpu):  # torch would copy it over, and wait.
            values = torch.full((), values, dtype=tensor.dtype, device=tensor.device)
        listed[index] = values  # type: ignore[assignment]

    def cells(self, depth: int, device: torch.device) -> "Cells":
        if depth == self.depth and device == self.flat.device:
            return self
        flat = self.flat.to(device)
        if depth > self.depth:
            flat = Rows(flat, self.depth).deepened(self.shape, depth).flat
        return Cells(self.shape, depth, flat)

    def coordinates(self) -> tuple[Tensor, ...]:
        strides = [math.prod(self.shape[dim + 1 : self.depth]) for dim in range(self.depth)]
        return tuple(self.flat // s % n for s, n in zip(strides, self.shape, strict=False))

    def indexed(self, tensor: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A view of `tensor`, and the index of the cells in that."""
        if self.depth == 1:
            return tensor, (self.flat,)
        if self.depth == 0 or tensor.is_contiguous():
            count = math.prod(self.shape[: self.depth])
            return tensor.view(count, *tensor.shape[self.depth :]), (self.flat,)
        return tensor, self.coordinates()


@attrs.frozen(eq=False)
class Masked:
    """What a mask over the leading dimensions picks. Its cells are listed only when asked for."""

    shape: torch.Size
    grid: Tensor  # Boolean and contiguous.

    @property
    def depth(self) -> int:
        return self.grid.ndim

    @property
    def extent(self) -> tuple[int, ...]:
        return self.listed.extent

    @property
    def is_empty(self) -> bool:
        """As far as is known without reading the mask."""
        return not all(self.shape)

    def read(self, tensor: Tensor) -> Tensor:
        return self.listed.read(tensor)

    def write(self, tensor: Tensor, values: Tensor | complex) -> None:
        if isinstance(values, Tensor):
            self.listed.write(tensor, values)
        else:
            tensor.masked_fill_(padded(self.grid.to(tensor.device), tensor.ndim), values)

    def cells(self, depth: int, device: torch.device) -> Cells:
        return self.listed.cells(depth, device)

    @functools.cached_property
    def listed(self) -> Cells:
        return Cells(self.shape, self.depth, self.grid.flatten().nonzero().flatten())


Region: TypeAlias = Window | Cells | Masked


def padded(grid: Tensor, depth: int) -> Tensor:
    """A view of a grid with trailing dimensions of size 1, so that it broadcasts to `depth`."""
    return grid.view([*grid.shape, *[1] * (depth - grid.ndim)])


def deepened(grid: Tensor, shape: torch.Size, depth: int) -> Tensor:
    """`grid`, or a copy of it that has at least `depth` dimensions of `shape`."""
    if grid.ndim >= depth:
        return grid
    return padded(grid, depth).expand(shape[:depth]).clone(memory_format=torch.contiguous_format)


class Piece(NamedTuple):
    """A region, and values shaped like its `extent`. The values are never changed in place."""

    region: Region
    values: Tensor

    @classmethod
    def blank(cls, region: Region, device: torch.device) -> "Piece":
        """With values that take no memory, for doing to a region what is done to pieces."""
        return cls(region, torch.zeros((), dtype=torch.bool, device=device).expand(region.extent))

    def as_cells(self, depth: int) -> tuple[Cells, Tensor]:
        cells = self.region.cells(depth, self.values.device)
        return cells, self.values.reshape(cells.extent)

    def add_to(self, dense: Tensor) -> None:
        """It must be merged, if only eagerly."""
        region, values = self
        if isinstance(region, Cells) and not dense.is_cpu:
            listed, index = region.indexed(dense)
            listed.index_put_(index, values.to(dense.dtype), accumulate=True)
        else:
            region.write(dense, region.read(dense) + values)
