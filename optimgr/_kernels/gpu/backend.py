"""The Triton backend: a fixed number of launches for each table, and no wait for any."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from optimgr._columns import Ints
from optimgr._kernels import tables
from optimgr._kernels.gpu import launching, regions, selfcheck, step, transfer
from optimgr._kernels.gpu.constants import advance_scalars, constants_of, start_scalars
from optimgr._kernels.gpu.jobs import Jobs
from optimgr._kernels.gpu.mirrors import Mirrors, upload
from optimgr._kernels.gpu.rules import NEXT_SCALARS, RULES
from optimgr._kernels.tables import Lane, Options, Reached, Touch, Transfer
from optimgr._optimizers.rule import Rule

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class TritonBackend:
    """One for each manager, whose tables it keeps on the devices."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._mirrors: dict[Lane, Mirrors] = {}
        self._latest: dict[torch.dtype, tuple[bytes, NDArray[np.float32]]] = {}

    def prepare(self, lane: Lane, *, regional: bool) -> None:
        # Tables hold raw addresses, and the host cannot follow a device's, nor the reverse.
        if step.INTERPRETED.value != (lane.device.type == "cpu"):
            raise RuntimeError(
                f"the kernels were loaded {'with' if step.INTERPRETED else 'without'} "
                f"TRITON_INTERPRET=1, so they cannot serve tensors on {lane.device}"
            )
        _vouch(self._rule, lane, regional)

    def plan_spans(self, spans: Ints, options: Options, lane: Lane) -> Callable[[], None]:
        rule, mirrors = self._rule, self._mirrors.setdefault(lane, Mirrors(lane.device))
        start_scalars(rule, spans, options)
        fields, blocks, base_step = step.tabulate(spans, lane.dtype.itemsize)
        table, constants = map(mirrors.lend, (fields, self._constants(options, lane)))

        def run() -> None:
            args = table.tensor, base_step, constants.tensor, RULES[rule.record]
            launching.launch(step.step_spans, blocks, *args, _DTYPES[lane.dtype])
            mirrors.take_back(table, constants)
            advance_scalars(rule, spans, options)

        return run

    def plan_regions(
        self, touches: Sequence[Touch], options: Options, lane: Lane
    ) -> Callable[[], Sequence[Reached]]:
        rule, dtype, jobs = self._rule, _DTYPES[lane.dtype], Jobs(touches, lane)
        table = upload(jobs.table, lane.device)
        constants = upload(self._constants(options, lane), lane.device)
        if jobs.summing_blocks:
            launching.launch(regions.sum_stretches, jobs.summing_blocks, table, dtype)
        late = sum(plane.starts_late << bit for bit, plane in enumerate(rule.planes))
        spans = jobs.table[: tables.FIELDS].copy()
        start_scalars(rule, spans, options)
        advance_scalars(rule, spans, options)
        shared = np.vstack([spans[tables.STEP], spans[tables.SCALARS :].view(np.float64)]).T

        def run() -> Sequence[Reached]:
            stepping = RULES[rule.record], dtype, late
            launching.launch(regions.step_regions, jobs.blocks, table, constants, *stepping)
            if jobs.ticking_blocks:
                ticking = constants, NEXT_SCALARS.get(rule.record), rule.counts_steps
                launching.launch(regions.tick_regions, jobs.ticking_blocks, table, *ticking)
            pairs = zip(touches, shared.tolist(), strict=True)
            return [None if touch.grids else reached for touch, reached in pairs]

        return run

    def keep_plan(self, touches: Sequence[Touch], lane: Lane) -> None:
        """Its tables and sorted indices lie on the device, and are made anew for each launch."""

    def copy(self, work: Transfer) -> None:
        if len(work.sizes):
            table, blocks = transfer.tabulate(work)
            launching.launch(transfer.copy_runs, blocks, upload(table, work.target.device))

    def _constants(self, options: Options, lane: Lane) -> NDArray[np.float32]:
        """Working them out takes a third of a small step's time on the host."""
        key = options.tobytes()
        if (latest := self._latest.get(lane.dtype)) is None or latest[0] != key:
            latest = self._latest[lane.dtype] = key, constants_of(self._rule, options, lane.dtype)
        return latest[1]


@functools.cache
def _vouch(rule: Rule, lane: Lane, regional: bool) -> None:
    backend = TritonBackend(rule)
    if regional:
        selfcheck.check_regions(backend, rule, lane)
    else:
        selfcheck.check_copy(backend, lane.device)
        selfcheck.check_spans(backend, rule, lane)
