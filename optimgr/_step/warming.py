"""The share of a step that a warm-up allows: in a kernel's options, or by going part way back."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError
from optimgr._kernels.routing import is_capturing
from optimgr._kernels.tables import Options
from optimgr._table import ParamTable


def among(table: ParamTable, slots: Ints) -> Ints:
    """Those that are warming up."""
    warming = np.intersect1d(slots, table.warmups.slots())
    if len(warming) and is_capturing():
        raise ConflictError(
            f"{table.describe(table.tensors[warming[0]])} is warming up, and a CUDA graph would "
            "repeat its present pace for good. Capture the step once the warm-up is over."
        )
    return warming


def advance(table: ParamTable, warming: Ints) -> None:
    """After a step. Those without a gradient have taken none."""
    took_it = [tensor.grad is not None for tensor in table.tensors_at(warming)]
    table.warmups.advance(warming[np.array(took_it, np.bool_)])


def in_kernels(table: ParamTable, slots: Ints, options: Options) -> tuple[Options, Ints]:
    """Options for a launch, and the row of each slot in them."""
    assert table.rule.kernel is not None
    return table.rule.kernel.at_paces(
        options, table.columns.group[slots], table.warmups.paces(slots)
    )


@contextmanager
def around_own_code(table: ParamTable, warming: Ints) -> Iterator[None]:
    tensors, paces = table.tensors_at(warming), table.warmups.paces(warming).tolist()
    slowed = [
        (t, t.detach().clone(), pace) for t, pace in zip(tensors, paces, strict=True) if pace < 1
    ]
    yield
    for tensor, before, pace in slowed:
        pull_back(tensor, before, pace)


@torch.no_grad()
def pull_back(moved: Tensor, before: Tensor, pace: float) -> None:
    """What did not move stays bit for bit, even if it is infinite."""
    moved.copy_(torch.where(moved == before, moved, before.lerp(moved, pace)))
