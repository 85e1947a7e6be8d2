"""The Triton backend: one launch per table, on the current stream of the table's device."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels import reference
from optimgr._kernels.gpu import selfcheck, step, transfer
from optimgr._kernels.gpu.blocks import THREADS
from optimgr._kernels.gpu.rules import RULES, constants_of
from optimgr._kernels.gpu.uploads import Mirrors, upload
from optimgr._kernels.tables import Lane, Options, Transfer
from optimgr._optimizers.rule import Rule

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class TritonBackend:
    """One for each manager, whose tables it keeps on the devices."""

    def __init__(self) -> None:
        self._mirrors: dict[tuple[Lane, bool], Mirrors] = {}

    def prepare(self, rule: Rule, lane: Lane, *, clocked: bool) -> None:
        # Tables hold raw addresses, and the host cannot follow a device's, nor the reverse.
        if step.INTERPRETED.value != (lane.device.type == "cpu"):
            raise RuntimeError(
                f"the kernels were loaded {'with' if step.INTERPRETED else 'without'} "
                f"TRITON_INTERPRET=1, so they cannot serve tensors on {lane.device}"
            )
        _vouch_for_copy(lane.device)
        _vouch_for_step(rule, lane, clocked)

    def step(self, spans: Ints, options: Options, lane: Lane, *, clocked: bool) -> None:
        if not spans.size:
            return
        mirrors = self._mirrors.setdefault((lane, clocked), Mirrors(lane.device))
        table, blocks, base_step = step.tabulate(spans, lane.dtype.itemsize)
        variant = RULES[options.dtype][1], _DTYPES[lane.dtype], clocked
        with _working_on(lane.device):
            args = mirrors.of(table), spans.shape[1], base_step, mirrors.of(constants_of(options))
            launch(step.step_spans, blocks, *args, *variant)

    def tick(self, spans: Ints, clocks: Tensor) -> int:
        return reference.tick(spans, clocks)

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
def _vouch_for_copy(device: torch.device) -> None:
    selfcheck.check_copy(TritonBackend(), device)


@functools.cache
def _vouch_for_step(rule: Rule, lane: Lane, clocked: bool) -> None:
    selfcheck.check_step(TritonBackend(), rule, lane, clocked)
