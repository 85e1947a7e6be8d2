"""What a storage holds at one moment, as a recipe that starts from the parameters."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch
from torch import Tensor

from optimgr._kernels.layout import is_raw

if TYPE_CHECKING:
    from optimgr._surgery.sources import Source

_serials = count()


def storage_of(tensor: Any) -> torch.UntypedStorage | None:
    """It stays one object while any tensor uses it. None if it does not hold the values."""
    return tensor.untyped_storage() if isinstance(tensor, Tensor) and is_raw(tensor) else None


class Geometry(NamedTuple):
    """Where a tensor lies in its storage, in elements."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def within(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)

    def fills(self, size: int) -> bool:
        """Whether it has each element of a storage of that size once."""
        filled = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != filled:
                return False
            filled *= length
        return filled == size and not self.offset

    def is_within(self, size: int) -> bool:
        """False for a storage that was freed or shrunk."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((length - 1) * stride for length, stride in pairs) < size

    def has_order_of(self, other: "Geometry") -> bool:
        """The stride of a lone element is arbitrary."""
        triples = zip(self.shape, self.strides, other.strides, strict=False)
        return self.shape == other.shape and all(n == 1 or a == b for n, a, b in triples)


@attrs.define(eq=False)
class Node:
    """It starts as `base`, or as its `sources`, or blank. Then `operator` writes to its `target`.

    Without an operator, the one argument is written as it is.
    """

    size: int
    base: "Node | None" = None
    sources: "list[Source]" = attrs.Factory(list)
    target: Geometry | None = None
    operator: Callable[..., Any] | None = None
    arguments: dict[str, Any] = attrs.Factory(dict)  # Values are given as `View`s.
    in_place: bool = False  # Whether the operator takes the target as its `self`.
    sole: "Source | None" = None  # The one that every element is from, where that is plain.
    serial: int = attrs.Factory(_serials.__next__)

    def inputs(self) -> Iterator["Node"]:
        if self.base is not None:
            yield self.base
        yield from (view.node for view in views_in(self.arguments) if view.node is not None)

    def history(self) -> list["Node"]:
        """All that lead to it, and itself, in the order in which they were made."""
        found, waiting = {self}, [self]
        while waiting:
            new = set(waiting.pop().inputs()) - found
            found |= new
            waiting += new
        return sorted(found, key=lambda node: node.serial)


@attrs.frozen
class View:
    """A tensor at one moment. Without a node, none of it is from a parameter."""

    node: Node | None
    geometry: Geometry


def views_in(arguments: dict[str, Any]) -> Iterator[View]:
    for value in arguments.values():
        yield from (v for v in (value if type(value) is list else [value]) if type(v) is View)
