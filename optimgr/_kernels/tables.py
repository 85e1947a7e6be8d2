"""What a kernel is given: the contract between the step and every backend."""

from typing import NamedTuple, Protocol, TypeAlias

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from optimgr._columns import Ints
from optimgr._optimizers.rule import Rule

# A span is a run of consecutive real numbers that share their options. A table of spans is an
# int64 array with one column per span and these rows.
PARAM = 0  # Address of the first value.
GRAD = 1  # Address of its gradient.
STATE = 2  # Addresses of up to three state planes, in the rule's order; 0 for an absent one.
COUNT = 5  # How many real numbers; a complex one counts twice.
GROUP = 6  # Row in the options.
STEP = 7  # The step count, this step included.
FRESH = 8  # Non-zero if the state's memory is uninitialised and stands for newly built state.
CLOCK = 9  # In a clocked table, the address of int32 step counts that take the place of STEP ...
REPEAT = 10  # ... and how many consecutive numbers share each of them.
FIELDS = 11

# One record for each group. Its dtype is that of a rule's kernel, and selects the arithmetic.
Options: TypeAlias = NDArray[np.void]


class Lane(NamedTuple):
    """What the spans of one launch have in common. `dtype` is real. Each step hashes one."""

    device: torch.device
    dtype: torch.dtype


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

    def addresses(self) -> tuple[Ints, Ints]:
        """Where each copy writes and where it reads."""
        bases = np.array([source.data_ptr() for source in self.sources], np.int64)
        written = self.target.data_ptr() + self.target_offsets.astype(np.int64, copy=False)
        return written, bases.take(self.origins) + self.source_offsets


class Backend(Protocol):
    """A set of tuned kernels."""

    def prepare(self, rule: Rule, lane: Lane, *, clocked: bool) -> None:
        """Do all that can fail, such as compiling, so that `step` will not."""

    def step(self, spans: Ints, options: Options, lane: Lane, *, clocked: bool) -> None:
        """Update every span. Spans do not overlap."""

    def tick(self, spans: Ints, clocks: Tensor) -> int:
        """Add one to the `clocks` of a clocked table, and return the highest among them.

        Each span covers whole cells, and no two share one.
        """

    def copy(self, transfer: Transfer) -> None:
        """Carry out `transfer`."""
