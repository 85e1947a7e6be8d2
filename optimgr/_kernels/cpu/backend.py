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
from optimgr._kernels.devices import CPU
from optimgr._kernels.tables import (
    FIELDS,
    Feed,
    Lane,
    Options,
    OutOfRange,
    Reached,
    Replan,
    Touch,
    Transfer,
)
from optimgr._native.compiler import compiled_for
from optimgr._optimizers.rule import Rule

_ZEROS = {torch.float32: np.float32(0), torch.float64: np.float64(0), torch.bfloat16: np.uint16(0)}
_NONE = np.zeros(0, np.int64)


class _Desks(threading.local):
    """Working memory for the threads of a launch. Pages are given only as they are used."""

    def __init__(self) -> None:
        self._memory: list[Ints] = []  # A launch that was planned may still need an earlier one.
        self._threads, self._address, self._serial = 0, 0, 1
        self._last: tuple[Options | None, torch.dtype | None, int] = None, None, 0

    def take(self, threads: int, options: Options, dtype: torch.dtype) -> tuple[int, int, int]:
        """The address of the first, their size, and a number for the first group.

        The very same options keep their numbers, and so the factors by age that are on the desks.
        """
        if threads > self._threads:
            self._memory.append(memory := np.zeros(threads * DESK_BYTES // 8 + 8, np.int64))
            self._threads, self._address = threads, memory.ctypes.data + -memory.ctypes.data % 64
        if options is not self._last[0] or dtype is not self._last[1]:
            if self._serial + len(options) >= 1 << 31:
                self._memory[-1][:], self._serial = 0, 1
            self._last, self._serial = (options, dtype, self._serial), self._serial + len(options)
        return self._address, DESK_BYTES, self._last[2]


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
            reference.kernels = reference.kernels or _LookUps()
            self._lay_out = compiled_for(flagging.lay_out, jobs)
            found = compiled_for(regions.step, jobs, _NONE, 0, options, zero, desks, crew())
        else:
            spans = np.zeros((FIELDS, 2), np.int64)
            found = compiled_for(dense.step, spans, options, zero, True, desks, crew())
            transfer.copy(_NONE, _NONE, _NONE, crew())
        self._kernels[lane.dtype, regional] = found

    def plan_spans(self, spans: Ints, options: Options, lane: Lane) -> Callable[[], None]:
        kernel, zero, team = self._kernels[lane.dtype, False], _ZEROS[lane.dtype], crew()
        desks = _desks.take(team[1], options, lane.dtype)
        return partial(kernel, spans, options, zero, bool(self._rule.scalars), desks, team)

    def plan_regions(
        self, touches: Sequence[Touch], options: Options, lane: Lane
    ) -> Callable[[], Sequence[Reached]]:
        return self._plan(Jobs(touches, self._rule.counts_steps), lane.dtype, (), options)

    def keep_plan(self, touches: Sequence[Touch], lane: Lane) -> Replan | None:
        jobs = Jobs(touches, self._rule.counts_steps)
        return None if jobs.copies else partial(self._plan, jobs, lane.dtype)

    def _plan(
        self, jobs: Jobs, dtype: torch.dtype, feeds: Sequence[Feed], options: Options
    ) -> Callable[[], Sequence[Reached]]:
        jobs.feed(feeds)
        room, wrong = self._lay_out(jobs.records)
        if wrong >= 0:
            raise OutOfRange(wrong)
        team = crew()
        kernel, desks = self._kernels[dtype, True], _desks.take(team[1], options, dtype)

        def launch() -> Sequence[Reached]:
            kernel(jobs.records, room, jobs.windows, options, _ZEROS[dtype], desks, team)
            return jobs.reached()

        return launch

    def copy(self, work: Transfer) -> None:
        transfer.copy(*work.addresses(), work.sizes.astype(np.int64, copy=False), crew())


class _LookUps:
    """See `reference.LookUps`."""

    def __init__(self) -> None:
        self.are_within = compiled_for(transfer.are_within, 0, 0, 0)
        self._gather = compiled_for(transfer.gather, 0, 0, 0, 0, 0, crew())

    def gathered(self, table: Tensor, rows: Tensor) -> Tensor:
        (count,), (length, *cell) = rows.shape, table.shape
        values = torch.empty((count, *cell), dtype=table.dtype, device=CPU)
        addresses = values.data_ptr(), table.data_ptr(), rows.data_ptr()
        self._gather(*addresses, count, table.nbytes // length, crew())
        return values
