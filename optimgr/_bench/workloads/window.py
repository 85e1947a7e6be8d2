"""A window at random places in a large object, under a sum-of-squares loss.

A stock optimizer steps the whole object, which also moves what lies outside the window, or is
pointed at the window by hand, with one step count for all pixels. So the peers are timed, and the
values are checked against one stock optimizer for each sampled element.
"""

from functools import partial

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter

import optimgr
from optimgr._bench.agreement import Comparison, Touch, train_apart
from optimgr._bench.optimizers import Build, managed, peers, stock
from optimgr._bench.settings import Settings, Stream
from optimgr._bench.workload import Contender, Entry, Figure, Memory, Role, Workload, growth, ours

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
        super().run()


class StandAlone(Slicer):
    def look(self) -> Tensor:
        return self.object


class HandSlicer(Slicer):
    """Gives a stock optimizer views of the object and its state. Fused kernels ignore strides."""

    def __init__(self, settings: Settings, scale: int) -> None:
        super().__init__(settings, partial(stock, settings), scale)
        self.object.grad = torch.zeros_like(self.object)
        Contender.run(self)
        self.state = self.optimizer.state.pop(self.object)

    def look(self) -> Tensor:
        window = self.object.detach()[self.place].requires_grad_()
        self.optimizer.param_groups[0]["params"] = [window]
        self.optimizer.state.clear()
        views = {key: held[self.place] if held.dim() else held for key, held in self.state.items()}
        self.optimizer.state[window] = views
        return window

    def memory(self) -> Memory:
        return Memory(total := sum(held.nbytes for held in self.state.values()), total)


class PartTaker(Slicer):
    """Also notes which gradients a sample of pixels should get, for the check to replay."""

    def __init__(self, settings: Settings, scale: int) -> None:
        super().__init__(settings, partial(managed, settings), scale)
        stream = Stream(settings, "sample")
        self.ys, self.xs = (stream.indices(_SAMPLED_PIXELS, below=self.side) for _ in range(2))
        self.settings, self.start, self.touches = settings, self.sample(), list[Touch]()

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

    def checks(self, field: object) -> list[Comparison]:
        expected = train_apart(self.settings, self.start, self.touches)
        return [Comparison("stock per sampled pixel", self.sample(), expected)]


def _entries(settings: Settings) -> list[Entry]:
    *_, fastest = (builds := peers(settings)).values()
    alone = Entry("stand-alone", StandAlone, settings, fastest, 1, role=Role.YARDSTICK)
    others = (Entry(name, Slicer, settings, build, 4) for name, build in builds.items())
    by_hand = Entry("views by hand", HandSlicer, settings, 4)
    return [ours("manager", PartTaker, settings, 4), *others, by_hand, alone]


_AGAINST_ALONE = "time against a stand-alone tensor of the window's size"
_WINDOW = Workload(
    name="window",
    about="{window:,} x {window:,} x 2 at random places in an object 16 times as large",
    timed="forward, backward, step, zero_grad",
    defaults=Settings(window=1_024, steps=15, warmup=2, optimizer="adam"),
    entries=_entries,
    footprint=lambda settings: (0, 22 * 2 * (4 * settings.window) ** 2),
    figures=lambda laps, _: [Figure(_AGAINST_ALONE, laps[0].median / laps[-1].median)],
)
_SCALING = attrs.evolve(
    _WINDOW,
    name="window-scaling",
    about="{window:,} x {window:,} x 2 in objects 16 and 64 times as large",
    defaults=Settings(window=1_024, steps=100, optimizer="adam"),
    entries=lambda s: [ours(f"side {n * s.window:,}", PartTaker, s, n) for n in (4, 8)],
    footprint=lambda settings: (0, 4 * 2 * (4**2 + 8**2) * settings.window**2),
    figures=growth,
)
WORKLOADS = _WINDOW, _SCALING
