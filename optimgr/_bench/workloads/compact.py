"""Closing the holes that removal leaves, against one plain copy of what is alive."""

import gc
from collections.abc import Iterator, Mapping
from functools import partial

import attrs
import torch

from optimgr import OptimizerManager
from optimgr._bench.agreement import Comparison
from optimgr._bench.data import Stream, parameters, set_gradients
from optimgr._bench.optimizers import managed, state_copies
from optimgr._bench.reference import train_together
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Entry, Figure, Footprint, Lap, Memory, Role, Workload


class Compactor(Contender):
    """A round can compact only once, so each has a new manager."""

    optimizer: OptimizerManager

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stream = Stream(settings, "compact")
        self.gradients = self.stream.values(settings.tensors, settings.size)
        self.params = parameters(self.stream.values(settings.tensors, settings.size))

    def prepare(self) -> None:
        self.start = torch.stack(list(self.params)).detach()
        self.optimizer = managed(self.settings, self.params, auto_compact=False)
        set_gradients(self.params, self.gradients)
        self.optimizer.step()
        count = len(self.params)
        order = self.stream.distinct(count, below=count)
        removed, self.kept = order[: count // 2], order[count // 2 :]
        self.optimizer.remove([self.params[i] for i in removed])
        gc.collect()

    def run(self) -> None:
        self.optimizer.compact()


class Cloner(Contender):
    def __init__(self, settings: Settings) -> None:
        kept = settings.tensors - settings.tensors // 2
        self.live = Stream(settings, "clone").values(state_copies(settings), kept, settings.size)

    def prepare(self) -> None:
        self.copy: torch.Tensor | None = None

    def run(self) -> None:
        self.copy = self.live.clone()

    def memory(self) -> Memory:
        return Memory(self.live.nbytes, self.live.nbytes)


@attrs.frozen(kw_only=True)
class Compact(Workload[Contender]):
    def entries(self, settings: Settings) -> list[Entry[Contender]]:
        return [
            Entry("manager", Role.MANAGER, partial(Compactor, settings)),
            Entry("clone", Role.YARDSTICK, partial(Cloner, settings)),
        ]

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(6 * settings.tensors, 12 * settings.tensors * settings.size)

    def compare(
        self, settings: Settings, contenders: Mapping[str, Contender]
    ) -> Iterator[Comparison]:
        manager = contenders["manager"]
        assert isinstance(manager, Compactor)
        kept = [manager.params[i] for i in manager.kept]
        before = manager.gradients[manager.kept]
        after = manager.stream.values(*before.shape)
        # Only a further step shows whether the state that moved is still the right state.
        set_gradients(kept, after)
        manager.optimizer.step()
        expected = train_together(settings, manager.start[manager.kept], [before, after])
        yield Comparison("stock", torch.stack(list(kept)), expected)

    def figures(
        self, settings: Settings, contenders: Mapping[str, Contender], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        return [Figure("time against a clone", laps["manager"].median / laps["clone"].median)]


WORKLOADS = (
    Compact(
        name="compact",
        about="{tensors:,} tensors of {size:,} values, a random half removed",
        timed="compact",
        defaults=Settings(tensors=200_000, size=64, steps=5, warmup=1),
        flags=("tensors", "size", "steps", "optimizer"),
        watch_memory=True,
    ),
)
