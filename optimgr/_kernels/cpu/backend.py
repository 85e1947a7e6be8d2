"""The numba backend: launches kernels on as many threads as torch is set to use."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels import reference
from optimgr._kernels.cpu import dense, flagging, regions, transfer
from optimgr._kernels.cpu.jobs import DESK_BYTES, JOB, Jobs
from optimgr._kernels.cpu.team import crew
from optimgr._kernels.tables import FIELDS, Lane, Options, OutOfRange, Reached, Touch, Transfer
from optimgr._native.compiler import compiled_for
from optimgr._optimizers.rule import Rule

_ZEROS = {torch.float32: np.float32(0), torch.float64: np.float64(0), torch.bfloat16: np.uint16(0)}
_NONE = np.zeros(0, np.int64)


class _Desks(threading.local):
    """Working memory for the threads of a launch. Pages are given only as they are used."""

    memory, address, serial = _NONE, 0, 1

    def take(self, threads: int, groups: int) -> tuple[int, int, int]:
        """The address of the first, their size, and a number for the first group."""
        if self.serial + groups >= 1 << 31:
            self.memory[:], self.serial = 0, 1
        if self.memory.nbytes < threads * DESK_BYTES + 64:
            self.memory = np.zeros(threads * DESK_BYTES // 8 + 8, np.int64)
            self.address = self.memory.ctypes.data + -self.memory.ctypes.data % 64
        self.serial += groups
        return self.address, DESK_BYTES, self.serial - groups


_desks = _Desks()


class NumbaBackend:
    """It keeps each kernel as compiled for its rule, since finding that takes microseconds."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._kernels: dict[tuple[torch.dtype, bool], Any] = {}

    def prepare(self, lane: Lane, *, regional: bool) -> None:
        options, zero, desks = np.zeros(1, self._rule.record), _ZEROS[lane.dtype], (0, 0, 0)
        if regional:
            jobs = np.zeros(0, JOB)
            transfer.gather(0, 0, 0, 0, 0, crew())
            reference.gather_rows = _gather_rows
            self._sort = compiled_for(flagging.sort, jobs, _NONE, _NONE)
            found = compiled_for(
                regions.step, jobs, _NONE, _NONE, _NONE, _NONE, options, zero, desks, crew()
            )
        else:
            spans = np.zeros((FIELDS, 2), np.int64)
            found = compiled_for(dense.step, spans, options, zero, True, desks, crew())
            transfer.copy(_NONE, _NONE, _NONE, crew())
        self._kernels[lane.dtype, regional] = found

    def plan_spans(self, spans: Ints, options: Options, lane: Lane) -> Callable[[], None]:
        kernel, zero, team = self._kernels[lane.dtype, False], _ZEROS[lane.dtype], crew()
        desks = _desks.take(team[1], len(options))
        return partial(kernel, spans, options, zero, bool(self._rule.scalars), desks, team)

    def plan_regions(
        self, touches: Sequence[Touch], options: Options, lane: Lane
    ) -> Callable[[], Sequence[Reached]]:
        jobs, (fork, threads) = Jobs(touches, self._rule.counts_steps), crew()
        order, starts = np.empty(jobs.entries, np.int64), np.zeros(jobs.buckets, np.int64)
        if jobs.entries and (wrong := self._sort(jobs.records, order, starts)) >= 0:
            raise OutOfRange(wrong)
        team = fork, min(threads, jobs.work // dense.GRAIN + 1)
        oldest, kernel = np.empty(jobs.slabs, np.int64), self._kernels[lane.dtype, True]
        _desks.take(team[1], 0)

        def launch() -> Sequence[Reached]:
            tables = jobs.records, order, starts, jobs.windows, oldest
            desks = _desks.take(team[1], len(options))
            kernel(*tables, options, _ZEROS[lane.dtype], desks, team)
            return jobs.reached()

        return launch

    def copy(self, work: Transfer) -> None:
        transfer.copy(*work.addresses(), work.sizes.astype(np.int64, copy=False), crew())


def _gather_rows(table: Tensor, picked: Tensor) -> Tensor:
    (count,), (length, *cell) = picked.shape, table.shape
    values = torch.empty((count, *cell), dtype=table.dtype, device="cpu")
    addresses = values.data_ptr(), table.data_ptr(), picked.data_ptr()
    transfer.gather(*addresses, count, table.nbytes // length, crew())
    return values
