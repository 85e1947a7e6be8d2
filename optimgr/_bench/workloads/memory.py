"""What a tensor costs to manage, beyond its state's own bytes.

Most of that is allocated in C++, where Python cannot count it. So each contender trains in a fresh
process, and the cost is the growth of that process's resident memory.
"""

import ctypes
import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import attrs
import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from optimgr import OptimizerManager
from optimgr._bench.optimizers import Build, managed, state_copies, stock
from optimgr._bench.settings import Settings, Stream, flatten, parameters, set_gradients
from optimgr._bench.workload import Contender, Entry, Figure, Lap, Memory, Workload, ours


def bytes_in_use(device: str) -> int:
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc otherwise keeps freed pages resident.
    resident: int = psutil.Process().memory_info().rss
    return resident + (0 if device == "cpu" else torch.accelerator.memory_allocated(device))


def _train(settings: Settings, build: Build) -> tuple[int, NDArray[np.float32]]:
    """The bytes that an optimizer holds after one step, and the values that it gives."""
    stream = Stream(settings, "memory")
    params = parameters(stream.values(settings.tensors, settings.size))
    gradients = stream.values(settings.tensors, settings.size)
    set_gradients(params, gradients)

    before = bytes_in_use(settings.device)
    optimizer = build(params)
    # `track_grads` would not see gradients assigned by hand.
    optimizer.step(only=params) if isinstance(optimizer, OptimizerManager) else optimizer.step()
    return bytes_in_use(settings.device) - before, flatten(params).cpu().numpy()


def _measure(settings: Settings, build: Build, threads: int) -> tuple[int, NDArray[np.float32]]:
    torch.set_num_threads(threads)
    # Load the serial and the threaded kernels first: their code is not a cost per tensor.
    for size in (4, 2**18):
        _train(attrs.evolve(settings, tensors=4, size=size), build)
    return _train(settings, build)


class Probe(Contender):
    def __init__(self, settings: Settings, build: Build) -> None:
        self.measure = partial(_measure, settings, build, torch.get_num_threads())
        self.tensors, values = settings.tensors, settings.tensors * settings.size
        self.state_bytes = 4 * state_copies(settings) * values

    def run(self) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            self.held_bytes, self.result = process.submit(self.measure).result()

    def values(self) -> torch.Tensor:
        return torch.from_numpy(self.result)

    def memory(self) -> Memory:
        return Memory(self.state_bytes, self.held_bytes)


def _overheads(laps: list[Lap], probes: list[Probe]) -> list[Figure]:
    each = ((probe.held_bytes - probe.state_bytes) / probe.tensors for probe in probes)
    pairs = zip(laps, each, strict=True)
    return [Figure(f"per tensor beyond its state ({lap.name})", cost, "B") for lap, cost in pairs]


MEMORY = Workload(
    name="memory",
    about="resident memory for {tensors:,} tensors of {size:,} values, after one step",
    timed=None,
    defaults=Settings(tensors=100_000, size=64, steps=1, warmup=0),
    entries=lambda s: [
        ours("manager", Probe, s, partial(managed, s)),
        ours("manager, track_grads", Probe, s, partial(managed, s, track_grads=True)),
        Entry("stock", Probe, s, partial(stock, s)),
    ],
    footprint=lambda s: (6 * s.tensors, 10 * s.tensors * s.size),
    fixed=("steps",),
    figures=_overheads,
)
