"""The holes that removal leaves in state: closing them, and how they pile up under churn."""

import gc
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from optimgr import OptimizerManager
from optimgr._bench import workload
from optimgr._bench.agreement import Comparison, train_together
from optimgr._bench.optimizers import Build, exchange, managed, state_copies
from optimgr._bench.settings import Settings, Stream, flatten, parameters, set_gradients
from optimgr._bench.workload import Contender, Entry, Figure, Lap, Memory, Role, Workload, ours

_SPREAD = 4_096  # Sizes are spread evenly on a log scale, from the largest down by this factor.


class Compactor(Contender):
    """A round can compact only once, so each has a new manager."""

    optimizer: OptimizerManager

    def __init__(self, settings: Settings) -> None:
        self.settings, self.stream = settings, Stream(settings, "compact")
        self.gradients = self.stream.values(settings.tensors, settings.size)
        self.params = parameters(self.stream.values(settings.tensors, settings.size))

    def prepare(self) -> None:
        self.start = torch.stack(list(self.params)).detach()
        self.optimizer = managed(self.settings, self.params, auto_compact=False)
        set_gradients(self.params, self.gradients)
        self.optimizer.step()
        order = self.stream.distinct(count := len(self.params), below=count)
        self.kept = order[count // 2 :]
        self.optimizer.remove([self.params[i] for i in order[: count // 2]])
        gc.collect()

    def run(self) -> None:
        self.optimizer.compact()

    def checks(self, field: Any) -> list[Comparison]:
        """Only a further step shows whether the state that moved is still the right state."""
        kept, before = [self.params[i] for i in self.kept], self.gradients[self.kept]
        set_gradients(kept, after := self.stream.values(*before.shape))
        self.optimizer.step()
        expected = train_together(self.settings, self.start[self.kept], [before, after])
        return [Comparison("stock", torch.stack(list(kept)), expected)]


class Cloner(Contender):
    def __init__(self, settings: Settings) -> None:
        kept = settings.tensors - settings.tensors // 2
        self.live = Stream(settings, "clone").values(state_copies(settings), kept, settings.size)

    def prepare(self) -> None:
        self.copy: Tensor | None = None

    def run(self) -> None:
        self.copy = self.live.clone()

    def memory(self) -> Memory:
        return Memory(self.live.nbytes, self.live.nbytes)


class Mixer(Contender):
    """Sizes are mixed, so a freed slot seldom fits the next tensor."""

    def __init__(self, settings: Settings, build: Build) -> None:
        self.settings, self.stream = settings, Stream(settings, "fragmentation")
        self.params = self._create(settings.tensors)
        self.optimizer = build(self.params)
        self._give_gradients(self.params)
        super().run()

    def prepare(self) -> None:
        places = self.stream.distinct(self.settings.churn, below=len(self.params))
        self.old, self.new = [self.params[i] for i in places], self._create(len(places))
        self._give_gradients(self.new)
        for i, param in zip(places, self.new, strict=True):
            self.params[i] = param

    def run(self) -> None:
        exchange(self.optimizer, self.old, self.new)
        super().run()

    def values(self) -> Tensor:
        self._give_gradients(self.params)
        super().run()  # Only a further step shows whether moved state is still right.
        return flatten(self.params)

    def _create(self, count: int) -> list[Parameter]:
        sizes = self.settings.size / _SPREAD ** self.stream.rng.random(count)
        return [Parameter(self.stream.values(math.ceil(size))) for size in sizes]

    def _give_gradients(self, params: list[Parameter]) -> None:
        set_gradients(params, [self.stream.values(len(param)) for param in params])


def _waste(laps: list[Lap], _: object) -> list[Figure]:
    ratios = [memory.reserved_bytes / max(memory.live_bytes, 1) for memory in laps[0].memory]
    return [
        Figure("reserved against live bytes, at worst", max(ratios)),
        Figure("reserved against live bytes, at the end", ratios[-1]),
        Figure("live at the end", laps[0].memory[-1].live_bytes, "B"),
    ]


COMPACT = Workload(
    name="compact",
    about="{tensors:,} tensors of {size:,} values, a random half removed",
    timed="compact",
    defaults=Settings(tensors=200_000, size=64, steps=5, warmup=1),
    entries=lambda s: [
        ours("manager", Compactor, s),
        Entry("clone", Cloner, s, role=Role.YARDSTICK),
    ],
    footprint=lambda s: (6 * s.tensors, 12 * s.tensors * s.size),
    watch_memory=True,
    figures=lambda laps, _: [Figure("time against a clone", laps[0].median / laps[1].median)],
)
FRAGMENTATION = Workload(
    name="fragmentation",
    about="{tensors:,} tensors of up to {size:,} values; {churn:,} are replaced",
    timed="remove, add, step, zero_grad",
    defaults=Settings(tensors=4_000, size=65_536, churn=100, steps=250),
    entries=partial(workload.manager_and_peers, Mixer),
    footprint=lambda s: (16 * s.tensors, 18 * s.tensors * math.ceil(s.size / math.log(_SPREAD))),
    watch_memory=True,
    figures=_waste,
)
