"""Many sparse tables under a small network, with the optimizer merely wrapped."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optimgr._bench.agreement import Comparison, Touch, summed, train_apart, train_together
from optimgr._bench.optimizers import managed, most_specialised, stock
from optimgr._bench.settings import Settings, Stream, flatten
from optimgr._bench.workload import Contender, Entry, Memory, Workload, ours
from optimgr._native.tensors import sparse_entries

_TABLES, _HIDDEN = 26, 64
_SAMPLED_ROWS = 16  # In each table.
_Builder = Callable[[Settings, list[Tensor], list[Tensor]], list[Optimizer]]


def _rows(settings: Settings) -> int:
    return math.ceil(settings.rows / _TABLES)


class Recommender(Contender):
    def __init__(self, settings: Settings, build: _Builder) -> None:
        self.settings, self.stream = settings, Stream(settings, "recommender")
        shape, width = (_rows(settings), settings.size), _TABLES * settings.size
        self.tables = [nn.Embedding(*shape, sparse=True) for _ in range(_TABLES)]
        self.top = nn.Sequential(nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1))
        nn.ModuleList([*self.tables, self.top]).to(settings.device)
        self.sparse: list[Tensor] = [table.weight for table in self.tables]
        self.dense: list[Tensor] = list(self.top.parameters())
        for param in self.sparse:  # SGD moves a row by less than the last bit of a usual value.
            param.detach().zero_()
        for param in self.dense:
            param.detach().copy_(self.stream.values(*param.shape) / math.sqrt(param.shape[-1]))
        self.optimizers = build(settings, self.sparse, self.dense)
        self.optimizer, self.gradients = self.optimizers[0], list[Any]()

    def prepare(self) -> None:
        draw = partial(self.stream.skewed, self.settings.active, below=_rows(self.settings))
        self.batch, self.gradients = [draw() for _ in self.tables], []

    def run(self) -> None:
        found = [table(ids) for table, ids in zip(self.tables, self.batch, strict=True)]
        self.top(torch.cat(found, 1)).square().mean().backward()
        # Only the check needs these, but keeping them must cost every contender the same.
        self.gradients = [param.grad for param in (*self.sparse, *self.dense)]
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def memory(self) -> Memory:
        return Memory.held_by(*self.optimizers)


class ManagedRecommender(Recommender):
    """Its gradients are replayed: two networks that train apart drift by more than rounding."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, lambda s, sparse, dense: [managed(s, sparse + dense)])
        draw = partial(Stream(settings, "sample").skewed, _SAMPLED_ROWS, below=_rows(settings))
        self.samples, self.start = [draw().unique() for _ in self.tables], flatten(self.dense)
        self.touches, self.seen = [list[Touch]() for _ in self.tables], list[Tensor]()

    def note(self) -> None:
        if self.gradients:
            for sample, touches, grad in zip(
                self.samples, self.touches, self.gradients, strict=False
            ):
                (rows,), values = sparse_entries(grad)
                touches.append(summed(sample, rows, values))
            self.seen.append(flatten(self.gradients[_TABLES:]))

    def prepare(self) -> None:
        self.note()
        super().prepare()

    def checks(self, field: object) -> list[Comparison]:
        self.note()
        rows = [table[sample] for table, sample in zip(self.sparse, self.samples, strict=True)]
        replay = partial(train_apart, self.settings)
        due = torch.cat(list(map(replay, map(torch.zeros_like, rows), self.touches)))
        # Rows are measured against the largest, with room for the order of a repeated row's sum.
        unit = 16 * due.abs().max().clamp(min=1e-30)
        network = train_together(self.settings, self.start, self.seen)
        return [
            Comparison("stock per sampled row", torch.cat(rows) / unit, due / unit),
            Comparison("stock on the network", flatten(self.dense), network),
        ]


def _stock(settings: Settings, sparse: list[Tensor], dense: list[Tensor]) -> list[Optimizer]:
    if settings.optimizer != "adam":
        return [stock(settings, sparse + dense)]
    for_tables = stock(attrs.evolve(settings, optimizer="sparseadam"), sparse)
    return [for_tables, most_specialised(settings)[1](dense)]


def _about(s: Settings) -> str:
    return f"{s.active:,} skewed rows of each of {_TABLES} tables of {_rows(s):,} x {s.size:,}"


def _recommender(name: str, optimizer: str, peer: str) -> Workload:
    sizes = Settings(rows=_TABLES * 20_000, size=16, active=512, steps=15, warmup=5)
    return Workload(
        name=f"recommender-{name}",
        about=_about,
        timed="forward, backward, step, zero_grad",
        defaults=attrs.evolve(sizes, optimizer=optimizer),
        entries=lambda s: [
            ours("manager", ManagedRecommender, s),
            Entry(peer, Recommender, s, _stock),
        ],
        footprint=lambda s: (0, (7 * s.rows + _TABLES * (8 * s.active + 80 * s.rounds)) * s.size),
        fixed=("optimizer",),
    )


WORKLOADS = (
    _recommender("sgd", "plain sgd", "sparse SGD"),
    _recommender("adagrad", "adagrad", "sparse Adagrad"),
    _recommender("adam", "adam", "SparseAdam, fused"),
)
