"""The contract between a workload and whatever times it."""

import enum
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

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
    PEER = "peer"  # Another way to do the same job.
    YARDSTICK = "yardstick"  # An easier job, which shows how fast the real one could be.


@attrs.frozen
class Memory:
    live_bytes: int
    reserved_bytes: int

    @classmethod
    def held_by(cls, *optimizers: Optimizer) -> "Memory":
        """By one manager, or by any number of stock optimizers."""
        if isinstance(manager := optimizers[0], OptimizerManager):
            stats = manager.stats()
            return cls(stats.live_bytes, stats.reserved_bytes)
        states = (state for optimizer in optimizers for state in optimizer.state.values())
        total = sum(v.nbytes for state in states for v in state.values() if isinstance(v, Tensor))
        return cls(total, total)


class Contender:
    """One way to do a workload, with parameters of its own. A round is `prepare`, then `run`."""

    optimizer: Optimizer

    def prepare(self) -> None:
        """The part of a round that is not timed."""

    def run(self) -> None:
        """The part of a round that is timed."""
        self.optimizer.step()
        self.optimizer.zero_grad()

    def values(self) -> Tensor | None:
        """After the last round: what the manager and its peers must agree on."""

    def checks(self, field: Mapping[str, Any]) -> list[Comparison]:
        """After the last round, where that is not enough. `field` has all the contenders."""
        return []

    def memory(self) -> Memory:
        """The optimizer state held now."""
        return Memory.held_by(self.optimizer)

    def backends(self) -> tuple[str, ...]:
        """Which of the manager's backends step this contender's tensors."""
        if not isinstance(optimizer := getattr(self, "optimizer", None), OptimizerManager):
            return ()
        return tuple(dict.fromkeys(use.backend for use in optimizer.stats().backends))

    def close(self) -> None:
        """Give back what garbage collection would not."""


class Entry:
    """A contender that is not yet set up. It is a peer, unless it is given another role."""

    def __init__(self, name: str, maker: Any, *args: Any, role: Role = Role.PEER) -> None:
        self.name, self.role, self.build = name, role, partial(maker, *args)


@attrs.frozen
class Lap:
    """What was measured of one contender: a time for each step, and memory along the way."""

    name: str
    role: Role
    seconds: tuple[float, ...]
    memory: tuple[Memory, ...]
    backends: tuple[str, ...]

    median = property(lambda self: float(np.median(self.seconds)))
    mean = property(lambda self: float(np.mean(self.seconds)))
    p99 = property(lambda self: float(np.percentile(self.seconds, 99)))


@attrs.frozen
class Figure:
    """A finding that the table of times does not show."""

    label: str
    value: float
    unit: Literal["x", "B"] = "x"


@attrs.frozen(kw_only=True)
class Workload:
    """A job, the ways to do it, and what to make of the results."""

    name: str
    about: str | Callable[[Settings], str]  # A string is a template over the fields of `Settings`.
    timed: str | None  # What a round times, or None where only memory is of interest.
    defaults: Settings
    entries: Callable[[Settings], list[Entry]]
    # Roughly how many tensor objects and float32 values all contenders hold at the peak.
    footprint: Callable[[Settings], tuple[int, int]]
    fixed: tuple[str, ...] = ()  # Settings that it has, and that no flag changes.
    watch_memory: bool = False  # Read the manager's memory after every step, not only the last.
    figures: Callable[[list[Lap], list[Any]], list[Figure]] = lambda laps, contenders: []
    absent: Callable[[Settings], list[str]] = lambda _: []  # Optional peers, each with the reason.

    @property
    def flags(self) -> list[str]:
        """The settings that may be changed, beside backend, device and seed."""
        names = ("rows", "window", "tensors", "size", "active", "churn", "steps", "optimizer")
        return [name for name in names if getattr(self.defaults, name) and name not in self.fixed]

    def compare(self, contenders: Mapping[str, Contender]) -> Iterator[Comparison]:
        found = ((name, contender.values()) for name, contender in contenders.items())
        values = {name: held for name, held in found if held is not None}
        for own in [values.pop(name) for name in list(values) if name.startswith("manager")]:
            yield from (Comparison(peer, own, theirs) for peer, theirs in values.items())
        for contender in contenders.values():
            yield from contender.checks(contenders)

    def configure(self, given: Mapping[str, Any]) -> Settings:
        """The defaults, changed by those of the `given` flags that this workload takes."""
        taken = (*self.flags, "backend", "device", "seed")
        settings = attrs.evolve(self.defaults, **{k: v for k, v in given.items() if k in taken})
        whole = "rows" if settings.rows else "tensors"
        limit: Any = getattr(settings, whole) or sys.maxsize  # Patches may overlap at will.
        for share in (share for share in ("active", "churn") if getattr(settings, share) > limit):
            if share in given:
                cause = f"is more than the {limit:,} {whole} of {self.name}"
                raise UsageError(f"--{share} {given[share]} {cause}")
            settings = attrs.evolve(settings, **{share: limit})
        return settings

    def describe(self, settings: Settings) -> str:
        about = self.about
        return about.format(**attrs.asdict(settings)) if isinstance(about, str) else about(settings)


ours = partial(Entry, role=Role.MANAGER)
_Maker = Callable[[Settings, Build], Contender]


def manager_and_peers(contender: _Maker, settings: Settings, **options: Any) -> list[Entry]:
    """The usual field: one training loop, around the manager and around each stock optimizer."""
    others = (Entry(name, contender, settings, build) for name, build in peers(settings).items())
    return [ours("manager", contender, settings, partial(managed, settings, **options)), *others]


def small_and_large(contender: _Maker, settings: Settings, few: int, **options: Any) -> list[Entry]:
    """The manager against itself, with `few` tensors and with all. Its finding is `growth`."""
    sizes = ("small", attrs.evolve(settings, tensors=few)), ("large", settings)
    build = partial(managed, settings, **options)
    return [ours(f"{name} ({s.tensors:,})", contender, s, build) for name, s in sizes]


def growth(laps: list[Lap], _: object) -> list[Figure]:
    return [Figure("time at the larger size, against the smaller", laps[1].median / laps[0].median)]
