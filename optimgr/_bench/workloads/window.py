"""A window at random places in a large object, under a sum-of-squares loss.

Stock torch can only step the whole object, which also moves what lies outside the window. So the
peers are timed, and the values are checked against one stock optimizer for each sampled element.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import attrs
from torch import Tensor
from torch.nn import Parameter

import optimgr
from optimgr._bench.agreement import Comparison
from optimgr._bench.data import Stream
from optimgr._bench.optimizers import Build, managed, peers
from optimgr._bench.reference import Touch, train_apart
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Entry, Figure, Footprint, Lap, Role, Workload, growth

_SAMPLED_PIXELS = 512


class Slicer(Contender):
    """Trains an object whose side is `scale` windows long."""

    def __init__(self, settings: Settings, build: Build, scale: int) -> None:
        self.window, self.side = settings.window, scale * settings.window
        self.stream = Stream(settings, "window")
        self.object = Parameter(self.stream.values(self.side, self.side, 2))
        self.optimizer = build([self.object])

    def prepare(self) -> None:
        top, left = self.stream.rng.integers(self.side - self.window + 1, size=2).tolist()
        self.place = slice(top, top + self.window), slice(left, left + self.window)

    def look(self) -> Tensor:
        return self.object[self.place]

    def run(self) -> None:
        self.look().square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class StandAlone(Slicer):
    def look(self) -> Tensor:
        return self.object


class PartTaker(Slicer):
    """Also notes which gradients a sample of pixels should get, for the check to replay."""

    def __init__(self, settings: Settings, scale: int) -> None:
        super().__init__(settings, partial(managed, settings), scale)
        stream = Stream(settings, "sample")
        self.ys, self.xs = (stream.indices(_SAMPLED_PIXELS, below=self.side) for _ in range(2))
        self.start = self.sample()
        self.touches: list[Touch] = []

    def sample(self) -> Tensor:
        return self.object.detach()[self.ys, self.xs]

    def prepare(self) -> None:
        super().prepare()
        down, across = self.place
        inside = (down.start <= self.ys) & (self.ys < down.stop)
        inside &= (across.start <= self.xs) & (self.xs < across.stop)
        self.touches.append((inside.nonzero().flatten().tolist(), 2 * self.sample()[inside]))

    def look(self) -> Tensor:
        return optimgr.part(self.object)[self.place]


@attrs.frozen(kw_only=True)
class Window(Workload[Slicer]):
    timed: str = "forward, backward, step, zero_grad"
    flags: tuple[str, ...] = ("window", "steps", "optimizer")

    def entries(self, settings: Settings) -> list[Entry[Slicer]]:
        builds = peers(settings)
        *_, fastest = builds.values()
        return [
            Entry("manager", Role.MANAGER, partial(PartTaker, settings, 4)),
            *(Entry(n, Role.PEER, partial(Slicer, settings, b, 4)) for n, b in builds.items()),
            Entry("stand-alone", Role.YARDSTICK, partial(StandAlone, settings, fastest, 1)),
        ]

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(0, 18 * 2 * (4 * settings.window) ** 2)

    def compare(self, settings: Settings, contenders: Mapping[str, Slicer]) -> Iterator[Comparison]:
        for contender in contenders.values():
            if isinstance(contender, PartTaker):
                expected = train_apart(settings, contender.start, contender.touches)
                yield Comparison("stock per sampled pixel", contender.sample(), expected)

    def figures(
        self, settings: Settings, contenders: Mapping[str, Slicer], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        ratio = laps["manager"].median / laps["stand-alone"].median
        return [Figure("time against a stand-alone tensor of the window's size", ratio)]


@attrs.frozen(kw_only=True)
class WindowScaling(Window):
    def entries(self, settings: Settings) -> list[Entry[Slicer]]:
        return [
            Entry(f"side {n * settings.window:,}", Role.MANAGER, partial(PartTaker, settings, n))
            for n in (4, 8)
        ]

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(0, 4 * 2 * (4**2 + 8**2) * settings.window**2)

    def figures(
        self, settings: Settings, contenders: Mapping[str, Slicer], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        return growth(laps)


WORKLOADS = (
    Window(
        name="window",
        about="{window:,} x {window:,} x 2 at random places in an object 16 times as large",
        defaults=Settings(window=1_024, steps=15, warmup=2, optimizer="adam"),
    ),
    WindowScaling(
        name="window-scaling",
        about="{window:,} x {window:,} x 2 in objects 16 and 64 times as large",
        defaults=Settings(window=1_024, steps=100, optimizer="adam"),
    ),
)
