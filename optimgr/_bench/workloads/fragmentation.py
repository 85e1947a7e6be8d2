"""Long churn of tensors of mixed sizes, where a freed slot seldom fits the next tensor."""

import math
from collections.abc import Iterator, Mapping

import attrs
from torch.nn import Parameter

from optimgr._bench.agreement import Comparison
from optimgr._bench.data import Stream, flatten, set_gradients
from optimgr._bench.optimizers import Build, exchange
from optimgr._bench.settings import Settings
from optimgr._bench.workload import (
    Contender,
    Entry,
    Figure,
    Footprint,
    Lap,
    Workload,
    manager_and_peers,
)

# Sizes are spread evenly on a log scale, from the largest down by this factor.
_SPREAD = 4_096


class Mixer(Contender):
    def __init__(self, settings: Settings, build: Build) -> None:
        self.settings = settings
        self.stream = Stream(settings, "fragmentation")
        self.params = self._create(settings.tensors)
        self.optimizer = build(self.params)
        self.step_all()

    def _create(self, count: int) -> list[Parameter]:
        sizes = self.settings.size / _SPREAD ** self.stream.rng.random(count)
        return [Parameter(self.stream.values(math.ceil(size))) for size in sizes]

    def _give_gradients(self, params: list[Parameter]) -> None:
        set_gradients(params, [self.stream.values(len(param)) for param in params])

    def step_all(self) -> None:
        self._give_gradients(self.params)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def prepare(self) -> None:
        places = self.stream.distinct(self.settings.churn, below=len(self.params))
        self.old = [self.params[i] for i in places]
        self.new = self._create(len(places))
        self._give_gradients(self.new)
        for i, param in zip(places, self.new, strict=True):
            self.params[i] = param

    def run(self) -> None:
        exchange(self.optimizer, self.old, self.new)
        self.optimizer.step()
        self.optimizer.zero_grad()


@attrs.frozen(kw_only=True)
class Fragmentation(Workload[Mixer]):
    def entries(self, settings: Settings) -> list[Entry[Mixer]]:
        return manager_and_peers(Mixer, settings)

    def footprint(self, settings: Settings) -> Footprint:
        mean_size = math.ceil(settings.size / math.log(_SPREAD))
        return Footprint(16 * settings.tensors, 18 * settings.tensors * mean_size)

    def compare(self, settings: Settings, contenders: Mapping[str, Mixer]) -> Iterator[Comparison]:
        for mixer in contenders.values():
            mixer.step_all()  # Only a further step shows whether moved state is still right.
        (_, manager), *peers = contenders.items()
        values = flatten(manager.params)
        for name, peer in peers:
            yield Comparison(name, values, flatten(peer.params))

    def figures(
        self, settings: Settings, contenders: Mapping[str, Mixer], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        readings = laps["manager"].memory
        ratios = [memory.reserved_bytes / max(memory.live_bytes, 1) for memory in readings]
        return [
            Figure("reserved against live bytes, at worst", max(ratios)),
            Figure("reserved against live bytes, at the end", ratios[-1]),
            Figure("live at the end", readings[-1].live_bytes, "B"),
        ]


WORKLOADS = (
    Fragmentation(
        name="fragmentation",
        about="{tensors:,} tensors of up to {size:,} values; {churn:,} are replaced",
        timed="remove, add, step, zero_grad",
        defaults=Settings(tensors=4_000, size=65_536, churn=100, steps=250),
        flags=("tensors", "size", "churn", "steps", "optimizer"),
        watch_memory=True,
    ),
)
