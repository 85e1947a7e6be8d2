"""Random rows of a large embedding table.

SparseAdam has one step count for all rows, so its values differ by design, and the manager's are
checked against one stock Adam for each sampled row. Adagrad's must equal those of its peers.
"""

import importlib
from collections.abc import Iterator
from functools import partial
from itertools import islice

import attrs
import torch
from torch import Tensor, optim
from torch.nn import Parameter
from torch.nn.functional import embedding

import optimgr
from optimgr._bench.agreement import Comparison, sample_rows, train_apart, within
from optimgr._bench.machine import why_missing
from optimgr._bench.optimizers import LEARNING_RATE, Build, managed
from optimgr._bench.settings import Settings, Stream
from optimgr._bench.workload import Contender, Entry, Memory, Workload, ours

_FBGEMM = "fbgemm_gpu.split_table_batched_embeddings_ops_training"


def _start(settings: Settings) -> Tensor:
    return Stream(settings, "table").values(settings.rows, settings.size)


def _batches(settings: Settings) -> Iterator[tuple[Tensor, Tensor]]:
    stream = Stream(settings, "batches")
    while True:
        rows = stream.indices(settings.active, below=settings.rows)
        yield rows, stream.values(settings.active, settings.size)


class Table(Contender):
    def __init__(self, settings: Settings, build: Build) -> None:
        self.settings, self.batches = settings, _batches(settings)
        self.weight: Tensor = Parameter(_start(settings))
        self.optimizer = build([self.weight])

    def prepare(self) -> None:
        self.rows, self.gradient = next(self.batches)

    def values(self) -> Tensor | None:
        return self.weight if self.settings.optimizer == "adagrad" else None


class PartTable(Table):
    def run(self) -> None:
        optimgr.part(self.weight)[self.rows].backward(self.gradient)
        super().run()

    def checks(self, field: object) -> list[Comparison]:
        settings = self.settings
        touches = [(r.tolist(), grad) for r, grad in islice(_batches(settings), settings.rounds)]
        sample = sample_rows(touches, settings.rows)
        expected = train_apart(settings, _start(settings)[sample], within(sample, touches))
        return [Comparison("stock per sampled row", self.weight[sample], expected)]


class SparseTable(Table):
    def run(self) -> None:
        embedding(self.rows, self.weight, sparse=True).backward(self.gradient)
        super().run()


class FbgemmTable(Table):
    """FBGEMM steps inside backward. Bags of one row are faster there than its unpooled look-up."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.batches = settings, _batches(settings)
        fbgemm = importlib.import_module(_FBGEMM)
        place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        self.module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(settings.rows, settings.size, *place)],
            optimizer=fbgemm.OptimType.EXACT_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=1e-10,  # torch's default
        )
        (self.weight,) = self.module.split_embedding_weights()
        self.weight.copy_(_start(settings))
        self.offsets = torch.arange(settings.active + 1)

    def run(self) -> None:
        self.module(self.rows, self.offsets).backward(self.gradient)

    def memory(self) -> Memory:
        return Memory(self.weight.nbytes, self.weight.nbytes)  # One sum for each weight.


def _entries(settings: Settings) -> list[Entry]:
    adam = settings.optimizer == "adam"
    name, cls = ("SparseAdam", optim.SparseAdam) if adam else ("sparse Adagrad", optim.Adagrad)
    return [
        ours("manager", PartTable, settings, partial(managed, settings)),
        Entry(name, SparseTable, settings, partial(cls, lr=LEARNING_RATE)),
        *([] if adam or _absent(settings) else [Entry("FBGEMM", FbgemmTable, settings)]),
    ]


def _absent(settings: Settings) -> list[str]:
    if settings.device != "cpu":
        return ["FBGEMM (only its CPU tables are raced)"]
    if settings.size % 4:
        return ["FBGEMM (it needs a --size that is a multiple of 4)"]
    return [f"FBGEMM ({reason})"] if (reason := why_missing(_FBGEMM)) else []


_ADAM = Workload(
    name="rows",
    about="{active:,} random rows of {rows:,} x {size:,}",
    timed="look-up, backward, step, zero_grad",
    defaults=Settings(rows=1_000_000, size=64, active=4_096, steps=200, optimizer="adam"),
    entries=_entries,
    footprint=lambda s: (0, (9 * s.rows + s.rounds * s.active) * s.size),
    fixed=("optimizer",),
)
_ADAGRAD = attrs.evolve(_ADAM.defaults, optimizer="adagrad")
WORKLOADS = _ADAM, attrs.evolve(_ADAM, name="rows-adagrad", defaults=_ADAGRAD, absent=_absent)
