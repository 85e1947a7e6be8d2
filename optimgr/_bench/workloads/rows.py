"""Random rows of a large embedding table.

SparseAdam has one step count for all rows, so its values differ by design, and the manager's are
checked against one stock Adam for each sampled row. Adagrad's must equal those of its peers.
"""

import importlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import embedding

import optimgr
from optimgr._bench.agreement import Comparison
from optimgr._bench.data import Stream
from optimgr._bench.optimizers import LEARNING_RATE, Build, managed, stock
from optimgr._bench.optional import why_missing
from optimgr._bench.reference import sample_rows, train_apart, within
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Entry, Footprint, Memory, Role, Workload

_FBGEMM = "fbgemm_gpu.split_table_batched_embeddings_ops_training"


def _start(settings: Settings) -> Tensor:
    return Stream(settings, "table").values(settings.rows, settings.size)


def _batches(settings: Settings) -> Iterator[tuple[Tensor, Tensor]]:
    stream = Stream(settings, "batches")
    while True:
        rows = stream.indices(settings.active, below=settings.rows)
        yield rows, stream.values(settings.active, settings.size)


class Table(Contender):
    weight: Tensor

    def __init__(self, settings: Settings) -> None:
        self.batches = _batches(settings)

    def prepare(self) -> None:
        self.rows, self.gradient = next(self.batches)


class TorchTable(Table):
    def __init__(self, settings: Settings, build: Build) -> None:
        super().__init__(settings)
        self.weight = Parameter(_start(settings))
        self.optimizer = build([self.weight])

    @abstractmethod
    def look_up(self) -> Tensor: ...

    def run(self) -> None:
        self.look_up().backward(self.gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()


class PartTable(TorchTable):
    def look_up(self) -> Tensor:
        return optimgr.part(self.weight)[self.rows]


class SparseTable(TorchTable):
    def look_up(self) -> Tensor:
        return embedding(self.rows, self.weight, sparse=True)

    def run(self) -> None:
        # Off is the default, but torch warns unless it is asked for.
        with torch.sparse.check_sparse_tensor_invariants(False):
            super().run()


class FbgemmTable(Table):
    """FBGEMM steps inside backward. Bags of one row are faster there than its unpooled look-up."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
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


@attrs.frozen(kw_only=True)
class AdamRows(Workload[Table]):
    about: str = "{active:,} random rows of {rows:,} x {size:,}"
    timed: str = "look-up, backward, step, zero_grad"
    flags: tuple[str, ...] = ("rows", "size", "active", "steps")

    def entries(self, settings: Settings) -> list[Entry[Table]]:
        manager = partial(PartTable, settings, partial(managed, settings))
        return [Entry("manager", Role.MANAGER, manager), *self.peers(settings)]

    def peers(self, settings: Settings) -> list[Entry[Table]]:
        build = partial(torch.optim.SparseAdam, lr=LEARNING_RATE)
        return [Entry("SparseAdam", Role.PEER, partial(SparseTable, settings, build))]

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(0, (9 * settings.rows + settings.rounds * settings.active) * settings.size)

    def compare(self, settings: Settings, contenders: Mapping[str, Table]) -> Iterator[Comparison]:
        batches = islice(_batches(settings), settings.rounds)
        touches = [(rows.tolist(), gradient) for rows, gradient in batches]
        sample = sample_rows(touches, settings.rows)
        expected = train_apart(settings, _start(settings)[sample], within(sample, touches))
        yield Comparison("stock per sampled row", contenders["manager"].weight[sample], expected)


@attrs.frozen(kw_only=True)
class AdagradRows(AdamRows):
    def peers(self, settings: Settings) -> list[Entry[Table]]:
        sparse = partial(SparseTable, settings, partial(stock, settings))
        entries: list[Entry[Table]] = [Entry("sparse Adagrad", Role.PEER, sparse)]
        if not self.absent(settings):
            entries.append(Entry("FBGEMM", Role.PEER, partial(FbgemmTable, settings)))
        return entries

    def absent(self, settings: Settings) -> list[str]:
        if settings.device != "cpu":
            return ["FBGEMM (only its CPU tables are raced)"]
        if settings.size % 4:
            return ["FBGEMM (it needs a --size that is a multiple of 4)"]
        return [f"FBGEMM ({reason})"] if (reason := why_missing(_FBGEMM)) else []

    def compare(self, settings: Settings, contenders: Mapping[str, Table]) -> Iterator[Comparison]:
        (_, manager), *peers = contenders.items()
        for name, peer in peers:
            yield Comparison(name, manager.weight, peer.weight)


_SIZES = Settings(rows=1_000_000, size=64, active=4_096, steps=200)

WORKLOADS = (
    AdamRows(name="rows", defaults=attrs.evolve(_SIZES, optimizer="adam")),
    AdagradRows(name="rows-adagrad", defaults=attrs.evolve(_SIZES, optimizer="adagrad")),
)
