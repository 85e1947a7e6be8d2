"""Saving the optimizer's state to a file, and loading it into a newly built optimizer."""

import gc
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter

import optimgr
from optimgr._bench import workload
from optimgr._bench.agreement import Comparison, train_together
from optimgr._bench.optimizers import Build, managed, stock
from optimgr._bench.settings import Settings, Stream, parameters, set_gradients
from optimgr._bench.workload import Contender, Entry, Figure, Workload, growth, ours

_SAMPLED_ROWS = 4_096


class Resumer(Contender):
    """Each round saves what the last one loaded, so a loss in any of them shows at the end."""

    def __init__(self, settings: Settings, build: Build) -> None:
        self.settings, self.build, self.stream = settings, build, Stream(settings, "checkpoint")
        self.begin()
        self.folder = TemporaryDirectory(prefix="optimgr-bench-")
        self.file = Path(self.folder.name, "optimizer.pt")

    def begin(self) -> None:
        """Make the parameters, and an optimizer that has state for them."""
        shape = self.settings.tensors, self.settings.size
        self.start, self.before, self.after = (self.stream.values(*shape) for _ in range(3))
        self.params = parameters(self.start)
        self.optimizer = self.build(self.params)
        self.step(self.before)

    def step(self, gradients: Iterable[Tensor]) -> None:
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


class TableResumer(Resumer):
    """One tensor. If `uneven`, only every other row has trained, so there are clocks to save."""

    def __init__(self, settings: Settings, build: Build, uneven: bool = False) -> None:
        self.uneven, self.sample = uneven, slice(None, None, settings.rows // _SAMPLED_ROWS | 1)
        super().__init__(settings, build)

    def begin(self) -> None:
        shape = self.settings.rows, self.settings.size
        start, before = self.stream.values(*shape), self.stream.values(*shape)
        self.start, self.before = start[self.sample].clone(), before[self.sample].clone()
        self.params = [table := Parameter(start)]
        self.optimizer = self.build(self.params)
        if self.uneven:
            rows = torch.arange(0, len(table), 2, device=table.device)
            optimgr.part(table)[rows].backward(before[rows])
            Contender.run(self)
        else:
            self.step([before])

    def checks(self, field: Any) -> list[Comparison]:
        self.step([gradient := self.stream.values(*self.params[0].shape)])
        after = gradient[self.sample]
        expected = train_together(self.settings, self.start, [self.before, after])
        if self.uneven:  # The sample's stride is odd, so its rows alternate as the table's do.
            expected[1::2] = train_together(self.settings, self.start[1::2], [after[1::2]])
        return [Comparison("uninterrupted stock", self.params[0][self.sample], expected)]


def _file_sizes(_: object, resumers: list[Resumer]) -> list[Figure]:
    own, *_, theirs = (resumer.file.stat().st_size for resumer in resumers)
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
_TABLE = attrs.evolve(
    _CHECKPOINT,
    name="checkpoint-table",
    about="one table of {rows:,} x {size:,}",
    defaults=Settings(rows=1_000_000, size=64, steps=3, warmup=1, optimizer="adam"),
    entries=lambda s: [
        ours("manager", TableResumer, s, partial(managed, s)),
        ours("manager, row clocks", TableResumer, s, partial(managed, s), True),
        Entry("stock", TableResumer, s, partial(stock, s)),
    ],
    footprint=lambda s: (0, 20 * s.rows * s.size),
    fixed=("optimizer",),
)
WORKLOADS = _CHECKPOINT, _SCALING, _TABLE
