"""What a newcomer waits for: importing, compiling, wrapping, small steps and single calls."""

import compileall
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import torch
from torch import nn, optim

import optimgr
from optimgr import OptimizerManager

FRESH_PROCESS = """
from time import perf_counter
import torch
start = perf_counter()
import optimgr
imported = perf_counter() - start
model = torch.nn.Linear(8, 8)
manager = optimgr.OptimizerManager(torch.optim.AdamW(model.parameters()))
model(torch.ones(8)).sum().backward()
start = perf_counter()
manager.step()
manager.step()
stepped = perf_counter()
manager.zero_grad()
optimgr.part(model.weight)[[1, 3]].sum().backward()
manager.step()
print(imported, stepped - start, perf_counter() - start)
"""


def parameters(count: int) -> list[nn.Parameter]:
    return [nn.Parameter(torch.randn(64)) for _ in range(count)]


def with_gradients(count: int) -> list[nn.Parameter]:
    params = parameters(count)
    for param in params:
        param.grad = torch.randn(64)
    return params


def medians(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds for each call, taken in turns, after three rounds of warm-up.

    The order is new in each round, so that no call always inherits the same neighbour's caches.
    """
    shuffler = random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(3 + rounds):
        for name, call in shuffler.sample(list(calls.items()), len(calls)):
            start = perf_counter()
            call()
            seconds[name].append(perf_counter() - start)
    return {name: statistics.median(taken[3:]) for name, taken in seconds.items()}


def starting() -> Iterator[str]:
    compileall.compile_dir(optimgr.__path__[0], quiet=2)  # As installing it does.
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FRESH_PROCESS]
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
        runs = [subprocess.check_output(command, env=environment).split() for _ in range(6)]
    imported, *warm = (
        statistics.median(map(float, column)) for column in zip(*runs[1:], strict=True)
    )
    yield f"import optimgr after torch: {imported:.3f} s"
    cases = "first two steps", "with a step of rows after them"
    for case, cold, cached in zip(cases, runs[0][1:], warm, strict=True):
        yield f"{case}: {float(cold):.1f} s with a cold cache, {cached:.2f} s warm"


def wrapping() -> Iterator[str]:
    for track_grads in False, True:
        optimizer, start = optim.AdamW(parameters(1_000_000)), perf_counter()
        manager = OptimizerManager(optimizer, track_grads=track_grads)
        yield f"wrapping 1,000,000 tensors, {track_grads=}: {perf_counter() - start:.1f} s"
        manager.unwrap()


def small_steps() -> Iterator[str]:
    calls = {
        "manager": OptimizerManager(optim.AdamW(with_gradients(10))).step,
        "fused": optim.AdamW(with_gradients(10), fused=True).step,
    }
    ours, fused = medians(calls, 2000).values()
    yield f"a step of 10 small tensors: {ours * 1e6:.0f} us, {fused / ours:.2f}x as fast as fused"


def many_groups() -> Iterator[str]:
    groups = [{"params": with_gradients(10), "lr": 1e-6 * (1 + i)} for i in range(1000)]
    calls = {
        "one": OptimizerManager(optim.AdamW(with_gradients(10_000))).step,
        "many": OptimizerManager(optim.AdamW(groups)).step,
    }
    one, many = medians(calls, 30).values()
    yield f"a step of 10,000 tensors in 1,000 groups: {many / one:.2f}x the time of one group"


def single_calls() -> Iterator[str]:
    params = with_gradients(100_000)
    manager, stock = OptimizerManager(optim.AdamW(params)), optim.AdamW(parameters(100_000))
    manager.step()
    old, new = params[1000::900], parameters(120)
    manager.freeze(frozen := params[1003::900])

    def on_next(verb: Callable[[nn.Parameter], object], targets: Iterator[nn.Parameter]) -> None:
        verb(next(targets))

    calls = {
        name: partial(on_next, getattr(manager, name), iter(targets))
        for name, targets in {
            "add": new,
            "remove": old,
            "freeze": params[1001::900],
            "thaw": frozen,
            "reset_state": params[1002::900],
        }.items()
    }
    calls["stock"] = partial(on_next, lambda p: stock.add_param_group({"params": p}), iter(new))
    *ours, (_, theirs) = medians(calls, 100).items()
    for name, taken in ours:
        share = f"1/{theirs / taken:.0f} of add_param_group"
        yield f"{name} of one tensor among 100,000: {taken * 1e6:.0f} us, {share}"


if __name__ == "__main__":
    for measure in starting, small_steps, many_groups, single_calls, wrapping:
        for line in measure():
            print(line, flush=True)
