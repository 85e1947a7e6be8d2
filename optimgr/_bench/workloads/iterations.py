"""Whole iterations of `tree` and `churn`, with a tensor for each node and with one table for all.

Nodes of one size fit in a table, which spares autograd a leaf for each. SparseAdam keeps one step
count, so it is timed, and the values are checked against one stock optimizer for each sampled node.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import embedding

import optimgr
from optimgr import OptimizerManager
from optimgr._bench.agreement import Comparison, Restart, Touch, sample_rows, train_apart, within
from optimgr._bench.optimizers import exchange, managed, stock
from optimgr._bench.settings import Settings, Stream, parameters
from optimgr._bench.workload import Contender, Entry, Figure, Lap, Workload, ours
from optimgr._bench.workloads.tree import start


def _rounds(settings: Settings) -> Iterator[tuple[Touch, Touch]]:
    """The nodes that train, with their gradients, and those that are replaced, with new values."""
    stream = Stream(settings, "traversals")

    def some(count: int) -> Touch:
        return stream.distinct(count, below=settings.tensors), stream.values(count, settings.size)

    return ((some(settings.active), some(settings.churn)) for _ in range(settings.rounds))


class Tree(Contender):
    def __init__(self, settings: Settings) -> None:
        values, self.gradients = start(settings)
        self.settings, self.rounds = settings, _rounds(settings)
        self.plant(values)
        self.visited, self.replaced = self.index(list(range(len(values)))), self.index([])
        self.run()

    def plant(self, values: Tensor) -> None:
        raise NotImplementedError

    def index(self, nodes: list[int]) -> Any:
        return torch.tensor(nodes, dtype=torch.int64, device=self.settings.device)

    def look(self, nodes: Any) -> Tensor:
        raise NotImplementedError

    def replace(self) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        (visited, self.gradients), (replaced, self.new) = next(self.rounds)
        self.visited, self.replaced = self.index(visited), self.index(replaced)

    def run(self) -> None:
        self.look(self.visited).backward(self.gradients)
        super().run()
        if len(self.replaced):
            self.replace()

    def checks(self, field: object) -> list[Comparison]:
        if not isinstance(self.optimizer, OptimizerManager):
            return []
        (values, gradients), rounds = start(self.settings), list(_rounds(self.settings))
        trained, replaced = zip(*rounds, strict=True)
        # Only a node that trains after it was replaced shows whether it started afresh.
        revisited = {n for nodes, _ in trained for n in nodes} & {
            n for nodes, _ in replaced for n in nodes
        }
        sample = sorted({*sample_rows(trained, len(values)), *sorted(revisited)[:256]})
        events: list[Touch | Restart] = [(list(range(len(sample))), gradients[sample])]
        for touch, new in zip(within(sample, trained), within(sample, replaced), strict=True):
            events += [touch, Restart(*new)]
        expected = train_apart(self.settings, values[sample], events)
        return [Comparison("stock per sampled node", self.look(self.index(sample)), expected)]


class Tensors(Tree):
    def plant(self, values: Tensor) -> None:
        self.nodes = parameters(values)
        self.optimizer = managed(self.settings, self.nodes, track_grads=True)

    def index(self, nodes: list[int]) -> list[int]:
        return nodes

    def look(self, nodes: list[int]) -> Tensor:
        return torch.stack([self.nodes[i] for i in nodes])

    def replace(self) -> None:
        new = parameters(self.new)
        exchange(self.optimizer, [self.nodes[i] for i in self.replaced], new)
        for i, node in zip(self.replaced, new, strict=True):
            self.nodes[i] = node


class PartTable(Tree):
    optimizer: OptimizerManager

    def plant(self, values: Tensor) -> None:
        self.table = Parameter(values)
        self.optimizer = managed(self.settings, [self.table])

    def look(self, nodes: Tensor) -> Tensor:
        return optimgr.part(self.table)[nodes]

    def replace(self) -> None:
        self.table.detach()[self.replaced] = self.new
        self.optimizer.reset_state(self.table, index=self.replaced)


class SparseTable(Tree):
    def plant(self, values: Tensor) -> None:
        self.table = Parameter(values)
        self.optimizer = stock(attrs.evolve(self.settings, optimizer="sparseadam"), [self.table])

    def look(self, nodes: Tensor) -> Tensor:
        return embedding(nodes, self.table, sparse=True)

    def replace(self) -> None:
        self.table.detach()[self.replaced] = self.new
        for key in ("exp_avg", "exp_avg_sq"):
            self.optimizer.state[self.table][key].index_fill_(0, self.replaced, 0)


def _as_a_table(laps: list[Lap], _: object) -> list[Figure]:
    _, own, theirs = laps
    return [Figure("speed-up with one table on both sides", theirs.median / own.median)]


_TREE = Workload(
    name="tree-iteration",
    about="{tensors:,} nodes of {size:,} values; {active:,} get a gradient",
    timed="look-up, backward, step, zero_grad",
    defaults=Settings(tensors=100_000, size=64, active=256, steps=100),
    entries=lambda s: [
        ours("manager, tensors", Tensors, s),
        ours("manager, table", PartTable, s),
        Entry("SparseAdam, table", SparseTable, s),
    ],
    footprint=lambda s: (6 * s.tensors, (18 * s.tensors + s.rounds * s.active) * s.size),
    fixed=("optimizer",),
    figures=_as_a_table,
)
_CHURN = attrs.evolve(
    _TREE,
    name="churn-iteration",
    about="{tensors:,} nodes of {size:,} values; {active:,} train, {churn:,} are replaced",
    timed="look-up, backward, step, zero_grad, replace",
    defaults=attrs.evolve(_TREE.defaults, churn=64),
)
WORKLOADS = _TREE, _CHURN
