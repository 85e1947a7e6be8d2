"""The contract between a workload and whatever times it."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import attrs
import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from optimgr import OptimizerManager
from optimgr._bench.agreement import Comparison
from optimgr._bench.optimizers import Build, managed, peers
from optimgr._bench.settings import Settings, UsageError


class Role(enum.StrEnum):
    MANAGER = "manager"
    PEER = "peer"
    """Another way to do the same job."""
    YARDSTICK = "yardstick"
    """An easier job, which shows how fast the real one could be."""


@attrs.frozen
class Memory:
    live_bytes: int
    reserved_bytes: int


class Contender(ABC):
    """One way to do a workload, with parameters of its own. A round is `prepare`, then `run`."""

    optimizer: Optimizer

    @abstractmethod
    def prepare(self) -> None:
        """The part of a round that is not timed."""

    @abstractmethod
    def run(self) -> None:
        """The part of a round that is timed."""

    def memory(self) -> Memory:
        """The optimizer state held now."""
        if isinstance(self.optimizer, OptimizerManager):
            stats = self.optimizer.stats()
            return Memory(stats.live_bytes, stats.reserved_bytes)
        held = (value for state in self.optimizer.state.values() for value in state.values())
        total = sum(value.nbytes for value in held if isinstance(value, Tensor))
        return Memory(total, total)

    def backends(self) -> tuple[str, ...]:
        """Which of the manager's backends step this contender's tensors."""
        optimizer = getattr(self, "optimizer", None)
        if not isinstance(optimizer, OptimizerManager):
            return ()
        used = (use.backend for use in optimizer.stats().backends if use.tensors)
        return tuple(dict.fromkeys(used))

    def close(self) -> None:  # noqa: B027
        """Give back what garbage collection would not."""


C = TypeVar("C", bound=Contender)


@attrs.frozen
class Entry(Generic[C]):
    """A contender that is not yet set up."""

    name: str
    role: Role
    build: Callable[[], C]


def manager_and_peers(
    contender: Callable[[Settings, Build], C], settings: Settings, **manager_options: Any
) -> list[Entry[C]]:
    """The usual field: one training loop, around the manager and around each stock optimizer."""
    manager = partial(managed, settings, **manager_options)
    return [Entry("manager", Role.MANAGER, partial(contender, settings, manager))] + [
        Entry(name, Role.PEER, partial(contender, settings, build))
        for name, build in peers(settings).items()
    ]


@attrs.frozen
class Lap:
    """What was measured of one contender: a time for each step, and memory along the way."""

    name: str
    role: Role
    seconds: tuple[float, ...]
    memory: tuple[Memory, ...]
    backends: tuple[str, ...]

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def mean(self) -> float:
        return float(np.mean(self.seconds))

    @property
    def p99(self) -> float:
        return float(np.percentile(self.seconds, 99))


@attrs.frozen
class Figure:
    """A finding that the table of times does not show."""

    label: str
    value: float
    unit: Literal["x", "B"] = "x"


@attrs.frozen
class Footprint:
    """Roughly how many tensor objects and float32 values all contenders hold at the peak."""

    tensors: int
    values: int


@attrs.frozen(kw_only=True)
class Workload(ABC, Generic[C]):
    """A job, the ways to do it, and the check that they all did the same."""

    name: str
    about: str
    """A template over the fields of `Settings`."""
    timed: str | None
    """What a round times, or None where only memory is of interest."""
    defaults: Settings
    flags: tuple[str, ...]
    """The fields of `defaults` that may be changed, beside backend, device and seed."""
    watch_memory: bool = False
    """Read the manager's memory after every step, and not only after the last."""

    @abstractmethod
    def entries(self, settings: Settings) -> list[Entry[C]]: ...

    @abstractmethod
    def footprint(self, settings: Settings) -> Footprint: ...

    @abstractmethod
    def compare(self, settings: Settings, contenders: Mapping[str, C]) -> Iterator[Comparison]:
        """After the last round: the manager's values beside what they must equal."""

    def figures(
        self, settings: Settings, contenders: Mapping[str, C], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        return []

    def absent(self, settings: Settings) -> list[str]:
        """The optional peers that cannot take part, each with the reason."""
        return []

    def obstacle(self) -> str | None:
        """Why this machine cannot run the workload at any size."""
        return None

    def configure(self, given: Mapping[str, Any]) -> Settings:
        """The defaults, changed by those of the `given` flags that this workload takes."""
        taken = (*self.flags, "backend", "device", "seed")
        settings = attrs.evolve(self.defaults, **{k: v for k, v in given.items() if k in taken})
        whole = "rows" if settings.rows else "tensors"
        limit = getattr(settings, whole)
        for share in ("active", "churn"):
            if getattr(settings, share) <= limit:
                continue
            if share in given:
                raise UsageError(
                    f"--{share} {given[share]} is more than the {limit:,} {whole} of {self.name}"
                )
            settings = attrs.evolve(settings, **{share: limit})
        return settings

    def describe(self, settings: Settings) -> str:
        return self.about.format(**attrs.asdict(settings))


def growth(laps: Mapping[str, Lap]) -> list[Figure]:
    """The finding of a workload that races the manager against itself at a larger size."""
    small, large = laps.values()
    return [Figure("time at the larger size, against the smaller", large.median / small.median)]
