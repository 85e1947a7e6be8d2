"""What a tensor costs to manage, beyond its state's own bytes.

Most of that is allocated in C++, where Python cannot count it. So each contender trains in a fresh
process, and the cost is the growth of that process's resident memory.
"""

import ctypes
import gc
import mmap
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from optimgr import OptimizerManager
from optimgr._bench.data import Stream, flatten, parameters, set_gradients
from optimgr._bench.optimizers import Build, managed, state_copies, stock
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Entry, Figure, Lap, Memory, Role, Workload

_STATM = Path("/proc/self/statm")


def _bytes_in_use(device: str) -> int:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc otherwise keeps freed pages resident.
    resident = int(_STATM.read_text().split()[1]) * mmap.PAGESIZE
    return resident + (0 if device == "cpu" else torch.accelerator.memory_allocated(device))


def _train(settings: Settings, build: Build) -> tuple[int, NDArray[np.float32]]:
    """The bytes that an optimizer holds after one step, and the values that it gives."""
    stream = Stream(settings, "memory")
    params = parameters(stream.values(settings.tensors, settings.size))
    gradients = stream.values(settings.tensors, settings.size)
    set_gradients(params, gradients)

    before = _bytes_in_use(settings.device)
    optimizer = build(params)
    if isinstance(optimizer, OptimizerManager):
        optimizer.step(only=params)  # `track_grads` would not see gradients assigned by hand.
    else:
        optimizer.step()
    return _bytes_in_use(settings.device) - before, flatten(params).cpu().numpy()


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


def _entries(settings: Settings) -> list[Entry]:
    builds: list[tuple[str, Role, Build]] = [
        ("manager", Role.MANAGER, partial(managed, settings)),
        ("manager, track_grads", Role.MANAGER, partial(managed, settings, track_grads=True)),
        ("stock", Role.PEER, partial(stock, settings)),
    ]
    return [Entry(name, role, partial(Probe, settings, build)) for name, role, build in builds]


def _overheads(laps: list[Lap], probes: list[Probe]) -> list[Figure]:
    each = ((probe.held_bytes - probe.state_bytes) / probe.tensors for probe in probes)
    pairs = zip(laps, each, strict=True)
    return [Figure(f"per tensor beyond its state ({lap.name})", cost, "B") for lap, cost in pairs]


MEMORY = Workload(
    name="memory",
    about="resident memory for {tensors:,} tensors of {size:,} values, after one step",
    timed=None,
    defaults=Settings(tensors=100_000, size=64, steps=1, warmup=0),
    entries=_entries,
    footprint=lambda s: (6 * s.tensors, 10 * s.tensors * s.size),
    fixed=("steps",),
    figures=_overheads,
    obstacle=lambda: None if _STATM.exists() else f"it reads resident memory from {_STATM}",
)
