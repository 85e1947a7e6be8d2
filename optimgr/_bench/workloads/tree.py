"""A great many small tensors, of which a few train at each step and a few may be replaced."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, islice

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from optimgr import OptimizerManager
from optimgr._bench.agreement import Comparison
from optimgr._bench.data import Stream, flatten, parameters
from optimgr._bench.optimizers import Build, exchange, managed
from optimgr._bench.reference import Touch, sample_rows, train_apart, within
from optimgr._bench.settings import Settings
from optimgr._bench.workload import (
    Contender,
    Entry,
    Figure,
    Footprint,
    Lap,
    Role,
    Workload,
    growth,
    manager_and_peers,
)


def _start(settings: Settings) -> tuple[Tensor, Tensor]:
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
    stacked = Parameter(torch.stack(list(nodes)))
    stacked.grad = grad
    helper = build([stacked])
    helper.step()
    state = helper.state[stacked]
    for i, node in enumerate(nodes):
        node.copy_(stacked[i])
        optimizer.state[node] = {k: (v[i] if v.dim() else v).clone() for k, v in state.items()}


class Walker(Contender):
    def __init__(self, settings: Settings, build: Build) -> None:
        values, gradients = _start(settings)
        self.settings = settings
        self.nodes = parameters(values)
        self.optimizer = build(self.nodes)
        self.traversals = _traversals(settings)
        if isinstance(self.optimizer, OptimizerManager):
            torch.stack(list(self.nodes)).backward(gradients)
            self.optimizer.step()
            self.optimizer.zero_grad()
        else:
            _step_stacked(self.optimizer, build, self.nodes, gradients)

    def prepare(self) -> None:
        visited, gradients = next(self.traversals)
        torch.stack([self.nodes[i] for i in visited]).backward(gradients)

    def run(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class Churner(Walker):
    def __init__(self, settings: Settings, build: Build) -> None:
        super().__init__(settings, build)
        self.stream = Stream(settings, "churn")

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


@attrs.frozen(kw_only=True)
class Tree(Workload[Walker]):
    timed: str = "step, zero_grad"
    flags: tuple[str, ...] = ("tensors", "size", "active", "steps", "optimizer")

    def entries(self, settings: Settings) -> list[Entry[Walker]]:
        return manager_and_peers(Churner if settings.churn else Walker, settings, track_grads=True)

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(16 * settings.tensors, 18 * settings.tensors * settings.size)

    def compare(self, settings: Settings, contenders: Mapping[str, Walker]) -> Iterator[Comparison]:
        (_, manager), *peers = contenders.items()
        values = flatten(manager.nodes)
        for name, peer in peers:
            yield Comparison(name, values, flatten(peer.nodes))

    def figures(
        self, settings: Settings, contenders: Mapping[str, Walker], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        if not settings.churn:
            return []
        # A median would hide a compaction that is slow but rare.
        manager, *peers = (lap.mean for lap in laps.values())
        return [Figure("speed-up over the fastest peer by total time", min(peers) / manager)]


@attrs.frozen(kw_only=True)
class TreeScaling(Tree):
    def entries(self, settings: Settings) -> list[Entry[Walker]]:
        small = attrs.evolve(settings, tensors=max(settings.tensors // 100, settings.active))
        build = partial(managed, settings, track_grads=True)
        return [
            Entry(f"{label} ({sized.tensors:,})", Role.MANAGER, partial(Walker, sized, build))
            for label, sized in (("small", small), ("large", settings))
        ]

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(6 * settings.tensors, 6 * settings.tensors * settings.size)

    def compare(self, settings: Settings, contenders: Mapping[str, Walker]) -> Iterator[Comparison]:
        for walker in contenders.values():
            values, gradients = _start(walker.settings)
            traversals = list(islice(_traversals(walker.settings), settings.rounds))
            sample = sample_rows(traversals, len(values))
            touches = within(sample, chain([(sample, gradients[sample])], traversals))
            yield Comparison(
                "stock on a sample",
                torch.stack([walker.nodes[i] for i in sample]),
                train_apart(settings, values[sample], touches),
            )

    def figures(
        self, settings: Settings, contenders: Mapping[str, Walker], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        return growth(laps)


WORKLOADS = (
    Tree(
        name="tree",
        about="{tensors:,} tensors of {size:,} values; {active:,} get a gradient",
        defaults=Settings(tensors=100_000, size=64, active=256, steps=50),
    ),
    TreeScaling(
        name="tree-scaling",
        about="tree at {tensors:,} tensors against a hundredth as many",
        defaults=Settings(tensors=1_000_000, size=64, active=256, steps=200),
    ),
    Tree(
        name="churn",
        about="{tensors:,} tensors of {size:,} values; {active:,} train, {churn:,} are replaced",
        timed="step, zero_grad, remove, add",
        defaults=Settings(tensors=100_000, size=64, active=256, churn=64, steps=40),
        flags=("tensors", "size", "active", "churn", "steps", "optimizer"),
        watch_memory=True,
    ),
)
