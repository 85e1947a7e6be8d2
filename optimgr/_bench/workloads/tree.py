"""A great many small tensors, of which a few train at each step and a few may be replaced."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from optimgr import OptimizerManager
from optimgr._bench import workload
from optimgr._bench.agreement import Comparison, Touch, sample_rows, train_apart, within
from optimgr._bench.optimizers import Build, exchange
from optimgr._bench.settings import Settings, Stream, flatten, parameters
from optimgr._bench.workload import Contender, Figure, Lap, Workload, manager_and_peers


def start(settings: Settings) -> tuple[Tensor, Tensor]:
    """The values of all nodes, and the gradients of a first step that gives each its state."""
    stream, shape = Stream(settings, "start"), (settings.tensors, settings.size)
    return stream.values(*shape), stream.values(*shape)


def _traversals(settings: Settings) -> Iterator[Touch]:
    stream = Stream(settings, "traversals")
    while True:
        nodes = stream.distinct(settings.active, below=settings.tensors)
        yield nodes, stream.values(settings.active, settings.size)


@torch.no_grad()
def _step_stacked(optimizer: Optimizer, build: Build, nodes: list[Parameter], grad: Tensor) -> None:
    """A stock optimizer's first step, taken on all nodes stacked: the same, and much sooner."""
    helper = build([stacked := Parameter(torch.stack(list(nodes)))])
    stacked.grad = grad
    helper.step()
    state = helper.state[stacked]
    for i, node in enumerate(nodes):
        node.copy_(stacked[i])
        optimizer.state[node] = {k: (v[i] if v.dim() else v).clone() for k, v in state.items()}


class Walker(Contender):
    def __init__(self, settings: Settings, build: Build) -> None:
        values, gradients = start(settings)
        self.settings, self.nodes = settings, parameters(values)
        self.optimizer = build(self.nodes)
        self.traversals, self.stream = _traversals(settings), Stream(settings, "churn")
        if isinstance(self.optimizer, OptimizerManager):
            torch.stack(list(self.nodes)).backward(gradients)
            Contender.run(self)
        else:
            _step_stacked(self.optimizer, build, self.nodes, gradients)

    def prepare(self) -> None:
        visited, gradients = next(self.traversals)
        torch.stack([self.nodes[i] for i in visited]).backward(gradients)

    def values(self) -> Tensor:
        return flatten(self.nodes)


class LoneWalker(Walker):
    """One that has no peer to be compared with."""

    def checks(self, field: object) -> list[Comparison]:
        values, gradients = start(settings := self.settings)
        traversals = list(islice(_traversals(settings), settings.rounds))
        sample = sample_rows(traversals, len(values))
        touches = within(sample, chain([(sample, gradients[sample])], traversals))
        due = train_apart(settings, values[sample], touches)
        return [Comparison("stock on a sample", torch.stack([self.nodes[i] for i in sample]), due)]


class Churner(Walker):
    def prepare(self) -> None:
        super().prepare()
        places = self.stream.distinct(self.settings.churn, below=len(self.nodes))
        self.old = [self.nodes[i] for i in places]
        self.new = parameters(self.stream.values(len(places), self.settings.size))
        for i, node in zip(places, self.new, strict=True):
            self.nodes[i] = node

    def run(self) -> None:
        super().run()
        exchange(self.optimizer, self.old, self.new)


def _by_total_time(laps: list[Lap], _: object) -> list[Figure]:
    """A median would hide a compaction that is slow but rare."""
    manager, *peers = (lap.mean for lap in laps)
    return [Figure("speed-up over the fastest peer by total time", min(peers) / manager)]


_both_sizes = partial(workload.small_and_large, LoneWalker, track_grads=True)
_TREE = Workload(
    name="tree",
    about="{tensors:,} tensors of {size:,} values; {active:,} get a gradient",
    timed="step, zero_grad",
    defaults=Settings(tensors=100_000, size=64, active=256, steps=50),
    entries=partial(manager_and_peers, Walker, track_grads=True),
    footprint=lambda s: (16 * s.tensors, 18 * s.tensors * s.size),
)
_SCALING = attrs.evolve(
    _TREE,
    name="tree-scaling",
    about="tree at {tensors:,} tensors against a hundredth as many",
    defaults=Settings(tensors=1_000_000, size=64, active=256, steps=200),
    entries=lambda s: _both_sizes(s, max(s.tensors // 100, s.active)),
    footprint=lambda s: (6 * s.tensors, 6 * s.tensors * s.size),
    figures=workload.growth,
)
_CHURN = attrs.evolve(
    _TREE,
    name="churn",
    about="{tensors:,} tensors of {size:,} values; {active:,} train, {churn:,} are replaced",
    timed="step, zero_grad, remove, add",
    defaults=Settings(tensors=100_000, size=64, active=256, churn=64, steps=40),
    entries=partial(manager_and_peers, Churner, track_grads=True),
    watch_memory=True,
    figures=_by_total_time,
)
WORKLOADS = _TREE, _SCALING, _CHURN
