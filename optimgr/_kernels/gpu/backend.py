"""The Triton backend: one launch per table, on the current stream of the table's device."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import triton.language as tl

from optimgr._columns import Ints
from optimgr._kernels import tables
from optimgr._kernels.gpu import regions, selfcheck, step, transfer
from optimgr._kernels.gpu.constants import advance_scalars, constants_of, start_scalars
from optimgr._kernels.gpu.jobs import Jobs
from optimgr._kernels.gpu.mirrors import Mirrors, upload
from optimgr._kernels.gpu.rules import NEXT_SCALARS, RULES
from optimgr._kernels.gpu.transfer import THREADS
from optimgr._kernels.tables import Lane, Options, Reached, Touch, Transfer
from optimgr._optimizers.rule import Rule

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class TritonBackend:
    """One for each manager, whose tables it keeps on the devices."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._mirrors: dict[Lane, Mirrors] = {}

    def prepare(self, lane: Lane, *, regional: bool) -> None:
        # Tables hold raw addresses, and the host cannot follow a device's, nor the reverse.
        if step.INTERPRETED.value != (lane.device.type == "cpu"):
            raise RuntimeError(
                f"the kernels were loaded {'with' if step.INTERPRETED else 'without'} "
                f"TRITON_INTERPRET=1, so they cannot serve tensors on {lane.device}"
            )
        _vouch(self._rule, lane, regional)

    def step(self, spans: Ints, options: Options, lane: Lane) -> None:
        if not spans.size:
            return
        rule, mirrors = self._rule, self._mirrors.setdefault(lane, Mirrors(lane.device))
        start_scalars(rule, spans, options)
        table, blocks, base_step = step.tabulate(spans, lane.dtype.itemsize)
        with _working_on(lane.device):
            constants = mirrors.of(constants_of(rule, options, lane.dtype))
            args = mirrors.of(table), spans.shape[1], base_step, constants
            launch(step.step_spans, blocks, *args, RULES[rule.record], _DTYPES[lane.dtype])
        advance_scalars(rule, spans, options)

    def plan(
        self, touches: Sequence[Touch], options: Options, lane: Lane
    ) -> Callable[[], Sequence[Reached]]:
        rule, device, jobs = self._rule, lane.device, Jobs(touches, lane.device)
        late = sum(plane.starts_late << bit for bit, plane in enumerate(rule.planes))
        variant = RULES[rule.record], _DTYPES[lane.dtype], late
        constants = upload(constants_of(rule, options, lane.dtype), device)
        args, ticks = (
            (upload(jobs.table, device), len(touches), constants),
            jobs.table[regions.TICKS],
        )
        by_block = torch.zeros(jobs.blocks, 3, dtype=torch.float64, device=device)

        def run() -> Sequence[Reached]:
            with _working_on(device):
                launch(regions.step_regions, jobs.blocks, *args, *variant)
                if ticks.any():
                    ticking = NEXT_SCALARS.get(rule.record), rule.counts_steps
                    launch(regions.tick_regions, jobs.blocks, *args, by_block, *ticking)
            spans = jobs.table[: tables.FIELDS].copy()
            start_scalars(rule, spans, options)
            advance_scalars(rule, spans, options)
            reached = np.vstack([spans[tables.STEP], spans[tables.SCALARS :].view(np.float64)]).T
            if ticks.any():
                by_job = np.split(by_block.cpu().numpy(), jobs.table[step.FIRST_BLOCK, 1:])
                for job in ticks.nonzero()[0]:
                    reached[job] = by_job[job][by_job[job][:, 0].argmax()]
            return reached.tolist()  # type: ignore[no-any-return]

        return run

    def copy(self, work: Transfer) -> None:
        if not len(work.sizes):
            return
        table, blocks = transfer.tabulate(work)
        with _working_on(work.target.device):
            launch(transfer.copy_runs, blocks, upload(table, work.target.device), table.shape[1])


def launch(kernel: Any, blocks: int, *args: Any) -> None:
    # No fused multiply-adds: a value must round the same on the aligned path as on the other, or
    # results would depend on where state lies.
    kernel[(blocks,)](*args, num_warps=THREADS.value // 32, enable_fp_fusion=False)


def _working_on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device. Its interpreter would warn of masked-off numbers."""
    return torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")


@functools.cache
def _vouch(rule: Rule, lane: Lane, regional: bool) -> None:
    backend = TritonBackend(rule)
    if regional:
        selfcheck.check_regions(backend, rule, lane)
    else:
        selfcheck.check_copy(backend, lane.device)
        selfcheck.check_spans(backend, rule, lane)
