"""Saving the optimizer's state to a file, and loading it into a newly built optimizer."""

import gc
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import attrs
import torch

from optimgr._bench import workload
from optimgr._bench.agreement import Comparison, train_together
from optimgr._bench.optimizers import Build, managed, stock
from optimgr._bench.settings import Settings, Stream, parameters, set_gradients
from optimgr._bench.workload import Contender, Entry, Figure, Workload, growth, ours


class Resumer(Contender):
    """Each round saves what the last one loaded, so a loss in any of them shows at the end."""

    def __init__(self, settings: Settings, build: Build) -> None:
        stream, shape = Stream(settings, "checkpoint"), (settings.tensors, settings.size)
        self.start, self.before, self.after = (stream.values(*shape) for _ in range(3))
        self.settings, self.build, self.params = settings, build, parameters(self.start)
        self.optimizer = build(self.params)
        self.step(self.before)
        self.folder = TemporaryDirectory(prefix="optimgr-bench-")
        self.file = Path(self.folder.name, "optimizer.pt")

    def step(self, gradients: torch.Tensor) -> None:
        set_gradients(self.params, gradients)
        super().run()

    def prepare(self) -> None:
        self.saved, self.optimizer = self.optimizer, self.build(self.params)
        gc.collect()

    def run(self) -> None:
        torch.save(self.saved.state_dict(), self.file)
        self.optimizer.load_state_dict(torch.load(self.file, weights_only=True))

    def checks(self, field: Any) -> list[Comparison]:
        self.step(self.after)
        expected = train_together(self.settings, self.start, [self.before, self.after])
        return [Comparison("uninterrupted stock", torch.stack(list(self.params)), expected)]

    def close(self) -> None:
        self.folder.cleanup()


def _file_sizes(_: object, resumers: list[Resumer]) -> list[Figure]:
    own, theirs = (resumer.file.stat().st_size for resumer in resumers)
    return [Figure("file size", own, "B"), Figure("file size against stock", own / theirs)]


_CHECKPOINT = Workload(
    name="checkpoint",
    about="{tensors:,} tensors of {size:,} values",
    timed="save to a file, load from it",
    defaults=Settings(tensors=20_000, size=64, steps=2, warmup=1),
    entries=lambda settings: [
        ours("manager", Resumer, settings, partial(managed, settings)),
        Entry("stock", Resumer, settings, partial(stock, settings)),
    ],
    footprint=lambda s: (20 * s.tensors, 24 * s.tensors * s.size),
    figures=_file_sizes,
)
_SCALING = attrs.evolve(  # Stock loading is quadratic, and would take minutes at the larger size.
    _CHECKPOINT,
    name="checkpoint-scaling",
    about="checkpoint at {tensors:,} tensors against a tenth as many",
    defaults=attrs.evolve(_CHECKPOINT.defaults, tensors=100_000),
    entries=lambda s: workload.small_and_large(Resumer, s, max(s.tensors // 10, 1)),
    figures=growth,
)
WORKLOADS = _CHECKPOINT, _SCALING
