"""The numba backend: launches kernels on as many threads as torch is set to use."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch

from optimgr._columns import Ints
from optimgr._kernels.backends import in_forked_child
from optimgr._kernels.cpu import step as steps
from optimgr._kernels.cpu import ticking, transfer
from optimgr._kernels.tables import COUNT, FIELDS, Lane, Options, Transfer

_GRAIN = 16_384  # Numbers per thread, below which waking it costs more than it saves.
_CACHED_BYTES = 2 << 20
_ZEROS = {torch.float32: np.float32(0), torch.float64: np.float64(0)}
_pool_lock = threading.Lock()  # numba's workqueue layer aborts when two threads enter it.


def prepare(rule: np.dtype[Any], lane: Lane, *, clocked: bool) -> None:
    """Compile, or load from the cache, by running each kernel on no work."""
    none = np.zeros(0, np.int64)
    spans, ends = np.zeros((FIELDS, 1), np.int64), np.zeros(1, np.int64)
    args = (spans, ends, np.zeros(1, rule), _ZEROS[lane.dtype])
    serial, threaded = _kernels(clocked)
    serial(*args, 0, 0)
    transfer.copy(none, none, none, False)
    if clocked:
        tick(np.zeros((FIELDS, 0), np.int64))
    if not in_forked_child():
        _on_threads(1, threaded, *args, none)


def step(spans: Ints, options: Options, lane: Lane, *, clocked: bool) -> None:
    ends = np.cumsum(spans[COUNT])
    total = int(ends[-1])
    args = (spans, ends, options, _ZEROS[lane.dtype])
    serial, threaded = _kernels(clocked)
    if (threads := _threads_for(total)) == 1:
        serial(*args, 0, total)
    else:
        _on_threads(threads, threaded, *args, np.arange(threads + 1) * total // threads)


def tick(spans: Ints) -> int:
    return int(ticking.tick(spans))


def copy(work: Transfer) -> None:
    total, count = int(work.sizes.sum()), len(work.sizes)
    args = (*work.addresses(), work.sizes.astype(np.int64, copy=False), total > _CACHED_BYTES)
    if (threads := _threads_for(total // 16)) > 1:
        # Few runs need this kernel, so it compiles now. If it cannot be cached, one thread does.
        with suppress(OSError):
            cuts = np.arange(threads + 1) * count // threads
            return _on_threads(threads, transfer.copy_threaded, *args, cuts)
    transfer.copy(*args)
    return None


def _kernels(clocked: bool) -> tuple[Any, Any]:
    if clocked:
        return steps.step_clocked, steps.step_clocked_threaded
    return steps.step_plain, steps.step_plain_threaded


def _threads_for(numbers: int) -> int:
    if numbers < 2 * _GRAIN or in_forked_child():
        return 1
    return int(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS, numbers // _GRAIN))


def _on_threads(threads: int, kernel: Callable[..., None], *args: Any) -> None:
    """Run `kernel`, and leave both libraries' thread counts as the user set them."""
    with _pool_lock:
        torch_threads = torch.get_num_threads()
        numba_threads = numba.get_num_threads()  # Starts the pool, which can reset torch's count.
        numba.set_num_threads(threads)
        try:
            kernel(*args)
        finally:
            numba.set_num_threads(numba_threads)
            if torch.get_num_threads() != torch_threads:
                torch.set_num_threads(torch_threads)
