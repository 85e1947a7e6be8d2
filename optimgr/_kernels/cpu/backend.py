"""The numba backend: launches kernels on as many threads as torch is set to use."""

import sys

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels.cpu import step as steps, transfer
from optimgr._kernels.cpu.team import crew
from optimgr._kernels.reference import tuned
from optimgr._kernels.tables import FIELDS, Lane, Options, Transfer
from optimgr._optimizers.rule import Rule

_ZEROS = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


def prepare(rule: Rule, lane: Lane, *, clocked: bool) -> None:
    """Compile, or load from the cache, by running each kernel on no work."""
    none, spans = np.zeros(0, np.int64), np.zeros((FIELDS, 1), np.int64)
    step(spans, np.zeros(1, rule.record), lane, clocked=clocked)
    transfer.copy(none, none, none, *crew())
    if clocked:
        steps.tick(np.zeros((FIELDS, 0), np.int64))
        transfer.gather(0, 0, 0, 0, 0, *crew())
        transfer.add_up(0, 0, 0, 0, _ZEROS[lane.dtype])
        tuned[lane.dtype] = sys.modules[__name__]


def step(spans: Ints, options: Options, lane: Lane, *, clocked: bool) -> None:
    kernel = steps.step_clocked if clocked else steps.step_plain
    kernel(spans, options, _ZEROS[lane.dtype], *crew())


def tick(spans: Ints, clocks: Tensor) -> int:
    return int(steps.tick(spans))


def copy(work: Transfer) -> None:
    transfer.copy(*work.addresses(), work.sizes.astype(np.int64, copy=False), *crew())


def gather_rows(table: Tensor, picked: Tensor) -> Tensor:
    (count,), (length, *cell) = picked.shape, table.shape
    values = torch.empty((count, *cell), dtype=table.dtype, device="cpu")
    addresses = values.data_ptr(), table.data_ptr(), picked.data_ptr()
    transfer.gather(*addresses, count, table.nbytes // length, *crew())
    return values


def sum_rows(picked: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    count, *cell = values.shape
    addresses, zero = (values.data_ptr(), picked.data_ptr()), _ZEROS[values.dtype]
    distinct, sums = transfer.add_up(*addresses, count, values.numel() // count, zero)
    return torch.from_numpy(distinct), torch.from_numpy(sums.reshape(count, *cell)[: len(distinct)])
