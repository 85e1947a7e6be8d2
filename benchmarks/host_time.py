"""The host's share of a step, of churn and of compaction on CUDA, with the launches left out.

Without a GPU it runs on the tests' simulated device: `python -m benchmarks.host_time`.
"""

import gc
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from unittest import mock

import torch
from torch import nn, optim

from benchmarks.overheads import medians
from optimgr import OptimizerManager
from optimgr._bench.optimizers import exchange
from tests import simulated_cuda

SIZE, ROUNDS = 64, 20


def with_gradients(count: int, size: int = SIZE) -> list[nn.Parameter]:
    values, gradients = torch.empty(2, count, size, device="cuda")
    params = list(map(nn.Parameter, values))
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    return params


def nothing(*_: object, **__: object) -> None:
    pass


@contextmanager
def launches_left_out() -> Iterator[None]:
    """Triton's, and those of fused AdamW. The kernels check themselves beforehand."""
    OptimizerManager(optim.AdamW(with_gradients(1))).step()
    with ExitStack() as patches:
        for name in ("triton.JITFunction.run", "torch._fused_adamw_", "torch._foreach_add_"):
            patches.enter_context(mock.patch(name, nothing))
        yield


def against_fused(
    prepare: Callable[[optim.Optimizer, list[nn.Parameter]], Callable[[], object]], tensors: int
) -> str:
    ours, theirs = with_gradients(tensors), with_gradients(tensors)
    manager, fused = OptimizerManager(optim.AdamW(ours)), optim.AdamW(theirs, fused=True)
    taken = medians({"ours": prepare(manager, ours), "fused": prepare(fused, theirs)}, ROUNDS)
    ratio = taken["fused"] / taken["ours"]
    return f"{taken['ours'] * 1e3:.2f} ms, {ratio:.1f}x as fast as fused AdamW"


def churning(optimizer: optim.Optimizer, params: list[nn.Parameter]) -> Callable[[], None]:
    chooser, arrivals = random.Random(0), [with_gradients(100) for _ in range(ROUNDS + 3)]

    def iterate() -> None:
        optimizer.step()
        places, new = chooser.sample(range(len(params)), 100), arrivals.pop()
        exchange(optimizer, [params[i] for i in places], new)
        for i, param in zip(places, new, strict=True):
            params[i] = param

    return iterate


def compaction(tensors: int, size: int) -> str:
    seconds, chooser = [], random.Random(0)
    for _ in range(8):
        params = with_gradients(tensors, size)
        manager = OptimizerManager(optim.AdamW(params), auto_compact=False)
        manager.step()
        manager.remove(chooser.sample(params, tensors // 2))
        gc.collect()
        start = perf_counter()
        moved = manager.compact().moved_bytes
        seconds.append(perf_counter() - start)
    return f"{statistics.median(seconds[1:]) * 1e3:.2f} ms to move {moved / 1e6:,.0f} MB"


def main() -> None:
    if not torch.cuda.is_available():
        simulated_cuda.install()
    with launches_left_out():
        for size in (SIZE, 2560):
            print(
                f"compacting 100,000 tensors of {size:,} values, half removed:",
                compaction(100_000, size),
            )
        for tensors in (100, 10_000):
            print(
                f"a step of {tensors:,} tensors:", against_fused(lambda each, _: each.step, tensors)
            )
        print("a step of 10,000 tensors, and replacing 100:", against_fused(churning, 10_000))


if __name__ == "__main__":
    main()
