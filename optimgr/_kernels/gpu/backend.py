"""The Triton backend: one launch per table, on the current stream of the table's device."""

import functools
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels import reference
from optimgr._kernels.gpu import selfcheck, step, transfer
from optimgr._kernels.gpu.rules import RULES, constants_of
from optimgr._kernels.gpu.transfer import THREADS
from optimgr._kernels.tables import Lane, Options, Transfer
from optimgr._optimizers.rule import Rule

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_KEPT = 4  # The spans and constants of two steps that take turns.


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
        _vouch(selfcheck.check_copy, lane.device)
        _vouch(selfcheck.check_step, rule, lane, clocked)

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
def _vouch(check: Any, *what: Any) -> None:
    check(TritonBackend(), *what)


def upload(table: NDArray[Any], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # It may be updated outside the mode it was made in.
        return _staged(table, device).to(device, non_blocking=True, copy=True)


class Mirrors:
    """The latest tables on one device, each beside the array that it was made from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: dict[Hashable, tuple[NDArray[Any], Tensor]] = {}

    def of(self, table: NDArray[Any]) -> Tensor:
        """`table` on the device, for the next launch. The caller must not change it afterwards."""
        # Only work on the same stream is sure to have read a table before it is overwritten.
        key = _current_stream(self._device), table.shape, table.dtype
        if key in self._recent:
            before, mirror = self._recent.pop(key)
            if len(changed := np.flatnonzero((table != before).any(axis=1))):
                rows = slice(int(changed[0]), int(changed[-1]) + 1)
                mirror[rows].copy_(_staged(table[rows], self._device), non_blocking=True)
        else:
            mirror = upload(table, self._device)
        self._recent[key] = table, mirror
        if len(self._recent) > _KEPT:
            del self._recent[next(iter(self._recent))]
        return mirror


def _staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A new pinned buffer each time: torch reuses one only after the copy from it has ended."""
    host = torch.from_numpy(np.ascontiguousarray(array))
    return host.pin_memory() if device.type == "cuda" else host


def _current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
