"""What a kernel is given: the contract between the step and every backend."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from optimgr._columns import Ints

# A span is a run of consecutive real numbers that share their options. A table of spans is an
# int64 array with one column per span and these rows.
PARAM = 0  # Address of the first value.
GRAD = 1  # Address of its gradient.
STATE = 2  # Addresses of up to three state planes, in the rule's order; 0 for an absent one.
COUNT = 5  # How many real numbers; a complex one counts twice.
GROUP = 6  # Row in the options.
STEP = 7  # The step count, this step included.
FRESH = 8  # Non-zero if the state's memory is uninitialised and stands for newly built state.
WIDE = 9  # Non-zero if its scalars are float64, not float32.
SCALARS = 10  # The bits of up to two scalars as float64, in the rule's order. A step replaces them.
FIELDS = 12

# One record for each group. Its dtype is that of a rule's kernel, and selects the arithmetic.
Options: TypeAlias = NDArray[np.void]


class Lane(NamedTuple):
    """What the spans of one launch have in common. `dtype` is real. Each step hashes one."""

    device: torch.device
    dtype: torch.dtype


Ranges: TypeAlias = tuple[range, ...]  # A window: what it takes of each leading dimension.
# The highest count among the cells that were stepped, or 0, and then the scalars of such a cell.
# None if only the grids know, on a device that the host would have to wait for.
Reached: TypeAlias = Sequence[float] | None


class Rows(NamedTuple):
    """Row-major positions among the first `depth` dimensions, as int64. They may repeat."""

    flat: Tensor
    depth: int

    def deepened(self, shape: torch.Size, depth: int) -> "Rows":
        within = math.prod(shape[self.depth : depth])
        inner = torch.arange(within, device=self.flat.device)
        return Rows((self.flat.reshape(-1, 1) * within + inner).flatten(), depth)


class Clock(NamedTuple):
    """A step count and scalars that all cells share, before the step."""

    count: int = 0  # type: ignore[assignment]
    scalars: Sequence[float] = ()
    wide: bool = False  # Whether scalars are float64, not float32. It holds for grids too.
    fresh: bool = False  # Whether they, and planes that start late, are yet to be set.


WHOLE: Sequence[Ranges] = ((),)  # One window, which cuts nothing.
_NO_CLOCK = Clock()


@attrs.define(eq=False)
class Touch:
    """The step of some regions of one tensor, as they were given. All tensors are contiguous.

    An element is stepped once if it lies in the index or in any window, is allowed, and is not
    frozen. Its gradient is in `dense`, or is the sum of all that `values` has for it: taken in
    a fixed order, in float32 at least, and rounded once.
    """

    tensor: Tensor
    depth: int  # Of the cells that are told apart. No region or mask is deeper.
    index: Rows | None  # Nobody has checked its bounds.
    windows: Sequence[Ranges]  # If there is no index. None is empty.
    values: Sequence[Tensor]  # For the index or for each window, unless there is `dense`.
    dense: Tensor | None = None
    allowed: Tensor | None = None  # Boolean grids.
    frozen: Tensor | None = None
    # The gradient has said all of the above. The rest is filled in as its state is found.
    group: int = 0  # Row in the options.
    planes: Sequence[Tensor | None] = ()  # In the rule's order.
    grids: Sequence[Tensor] = ()  # Each cell's int32 count and scalars, which the step advances ...
    clock: Clock = _NO_CLOCK  # ... or, without them, what all share.
    by_column: bool = False  # Whether the grids are of one row and stand for all. All is touched.
    skip: Tensor | None = None  # On a GPU: a float32 that, unless it is 0, calls the step off.


# What is new in a touch by rows from step to step: its index, its values and its clock's count.
Feed: TypeAlias = tuple[Tensor, Tensor, int]
Replan: TypeAlias = Callable[[Sequence[Feed], Options], Callable[[], Sequence[Reached]]]


@functools.lru_cache(1024)
def cell_sizes(shape: torch.Size, is_complex: bool) -> tuple[int, ...]:
    """The real numbers in a cell of each depth."""
    return tuple(math.prod(shape[depth:]) << is_complex for depth in range(len(shape) + 1))


class OutOfRange(Exception):
    """Its argument is the position of a touch whose index is not within its tensor."""


@attrs.frozen(eq=False)
class Transfer:
    """Copies into one dense tensor from others on its device. Offsets and sizes are in bytes.

    Copy `i` reads `sources[origins[i]]`. No source is the target, so order does not matter.
    """

    target: Tensor
    target_offsets: Ints
    sources: list[Tensor]
    origins: Ints
    source_offsets: Ints
    sizes: Ints

    def bases(self) -> Ints:
        return np.array([source.data_ptr() for source in self.sources], np.int64)

    def addresses(self) -> tuple[Ints, Ints]:
        """Where each copy writes and where it reads."""
        written = self.target.data_ptr() + self.target_offsets.astype(np.int64, copy=False)
        return written, self.bases().take(self.origins) + self.source_offsets


class Backend(Protocol):
    """A set of tuned kernels for one rule, which its constructor takes."""

    def prepare(self, lane: Lane, *, regional: bool) -> None:
        """Do all that can fail, such as compiling, so that a planned launch will not."""

    def plan_spans(self, spans: Ints, options: Options, lane: Lane) -> Callable[[], None]:
        """Allocate, and return the launch that updates every span. Spans do not overlap."""

    def plan_regions(
        self, touches: Sequence[Touch], options: Options, lane: Lane
    ) -> Callable[[], Sequence[Reached]]:
        """Check and allocate, and return the launch. The tensors do not overlap, and outlive it."""

    def keep_plan(self, touches: Sequence[Touch], lane: Lane) -> Replan | None:
        """If it can: `plan_regions` for touches by rows that differ from these only by a `Feed`.

        It keeps no tensor, only addresses, and serves one launch at a time.
        """

    def copy(self, transfer: Transfer) -> None:
        """Carry out `transfer`."""
