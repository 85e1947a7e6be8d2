"""Whole iterations on what is looked up in one tensor, under a sum-of-squares loss.

The peers keep one step count, or step everything. So they are timed, and the values are checked
against one stock optimizer for each sampled cell, which is a row of a table or a pixel of an image.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import embedding

import optimgr
from optimgr._bench.agreement import Comparison, Touch, as_stored, summed, train_apart
from optimgr._bench.optimizers import Build, managed, most_specialised, stock
from optimgr._bench.settings import Settings, Stream
from optimgr._bench.workload import Contender, Entry, Workload, ours

_SAMPLED_CELLS = 256
_PATCH = 64
_ITERATION = "forward, backward, step, zero_grad"
Look = Callable[[Any, Tensor], Tensor]  # From a tensor or its `part`, and a batch.


@attrs.frozen
class Job:
    shape: tuple[int, ...]  # Its last dimension is a cell.
    draw: Callable[[Stream], Tensor]
    look: Look = lambda table, rows: table[rows]

    def batches(self, settings: Settings) -> Iterator[Tensor]:
        stream = Stream(settings, "batches")
        return (self.draw(stream) for _ in range(settings.rounds))

    def cells(self, batch: Tensor) -> Tensor:
        """The number of each cell that a batch looks up."""
        numbers = torch.arange(math.prod(self.shape[:-1]), device=batch.device)
        return self.look(numbers.view(self.shape[:-1]), batch).flatten()


class Fitter(Contender):
    def __init__(self, settings: Settings, build: Build, job: Job, look: Look) -> None:
        self.param = Parameter(Stream(settings, "start").values(*job.shape))
        self.optimizer, self.batches, self.look = build([self.param]), job.batches(settings), look

    def prepare(self) -> None:
        self.batch = next(self.batches)

    def run(self) -> None:
        self.look(self.param, self.batch).square().sum().backward()
        super().run()


class PartFitter(Fitter):
    """Also notes the values of a sample before each round, from which its gradients follow."""

    def __init__(self, settings: Settings, job: Job) -> None:
        build = partial(managed, settings)
        super().__init__(settings, build, job, lambda p, batch: job.look(optimgr.part(p), batch))
        self.settings, self.job, self.seen = settings, job, list[Tensor]()
        self.cells = self.param.detach().flatten(0, -2)
        pick = partial(Stream(settings, "sample").indices, _SAMPLED_CELLS)
        first = job.cells(next(job.batches(settings)))
        busy, anywhere = first[pick(below=len(first))], pick(below=len(self.cells))
        self.sample = torch.cat([busy, anywhere]).unique()

    def prepare(self) -> None:
        self.seen.append(self.cells[self.sample])
        super().prepare()

    def touches(self) -> Iterator[Touch]:
        for batch, values in zip(self.job.batches(self.settings), self.seen, strict=True):
            cells = self.job.cells(batch)
            cells = cells[torch.isin(cells, self.sample)]
            yield summed(self.sample, cells, 2 * values[torch.searchsorted(self.sample, cells)])

    def checks(self, field: object) -> list[Comparison]:
        expected = train_apart(self.settings, start := self.seen[0], self.touches())
        return as_stored("stock per sampled cell", start, self.cells[self.sample], expected)


def _skewed_entries(s: Settings) -> list[Entry]:
    job = Job((s.rows, s.size), lambda stream: stream.skewed(s.active, below=s.rows))
    build = partial(stock, attrs.evolve(s, optimizer="sparseadam"))
    peer = Entry("SparseAdam", Fitter, s, build, job, lambda p, i: embedding(i, p, sparse=True))
    return [ours("manager", PartFitter, s, job), peer]


def _skewed(name: str, optimizer: str, dtype: str = "float32") -> Workload:
    # The long warm-up spreads the ages of the rows.
    sizes = Settings(rows=200_000, size=64, active=4_096, steps=15, warmup=60)
    return Workload(
        name=name,
        about="{active:,} rows of {rows:,} x {size:,}, a few often and most seldom",
        timed=_ITERATION,
        defaults=attrs.evolve(sizes, optimizer=optimizer, dtype=dtype),
        entries=_skewed_entries,
        footprint=lambda s: (0, (7 * s.rows + 6 * s.active + 512 * s.rounds) * s.size),
        fixed=("optimizer",),
    )


def _against_dense(s: Settings, job: Job, look: Look) -> list[Entry]:
    name, build = most_specialised(s)
    return [ours("manager", PartFitter, s, job), Entry(name, Fitter, s, build, job, look)]


def _gather(side: int, image: Any, corners: Tensor) -> Any:
    ys, xs = corners[:, :, None] + torch.arange(side, device=corners.device)
    return image[ys[:, :, None], xs[:, None, :]]


def _cut(side: int, image: Any, corners: Tensor) -> Tensor:
    return torch.stack([image[y : y + side, x : x + side] for y, x in corners.T.tolist()])


def _patch(settings: Settings) -> int:
    return min(_PATCH, math.ceil(settings.size / 2))


def _patches(how: str, take: Callable[[int, Any, Tensor], Tensor]) -> Workload:
    def entries(s: Settings) -> list[Entry]:
        def corners(stream: Stream) -> Tensor:
            return stream.indices(2 * s.active, below=s.size - _patch(s) + 1).view(2, -1)

        job = Job((s.size, s.size, 2), corners, partial(take, _patch(s)))
        return _against_dense(s, job, partial(_gather, _patch(s)))

    def about(s: Settings) -> str:
        return f"{s.active:,} patches of side {_patch(s)}, {how} from {s.size:,} x {s.size:,} x 2"

    return Workload(
        name=f"patches-{how}",
        about=about,
        timed=_ITERATION,
        defaults=Settings(size=2_048, active=256, steps=7, optimizer="adam"),
        entries=entries,
        footprint=lambda s: (0, 20 * s.size**2 + 16 * s.active * _patch(s) ** 2),
        fixed=("optimizer",),
    )


def _hash_grid(s: Settings) -> list[Entry]:
    job = Job((s.rows, 2), lambda stream: stream.indices(s.active, below=s.rows))
    return _against_dense(s, job, lambda table, rows: table.index_select(0, rows))


WORKLOADS = (
    _skewed("skewed-adam", "adam"),
    _skewed("skewed-sparseadam", "sparseadam"),
    _skewed("skewed-radam", "radam"),
    _skewed("skewed-bfloat16", "adam", "bfloat16"),
    _patches("gathered", _gather),
    _patches("sliced", _cut),
    Workload(
        name="hash-grid",
        about="{active:,} random rows of {rows:,} x 2",
        timed=_ITERATION,
        defaults=Settings(rows=2**21, active=2**20, steps=7, optimizer="adam"),
        entries=_hash_grid,
        footprint=lambda s: (0, 20 * s.rows + 16 * s.active),
        fixed=("optimizer",),
    ),
)
