"""Steps on dense gradients, where some elements are left out or start afresh."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from optimgr import OptimizerManager
from optimgr._bench.agreement import Comparison, Restart, Touch, train_apart, usual_tolerance
from optimgr._bench.optimizers import Build, managed, most_specialised
from optimgr._bench.settings import Settings, Stream
from optimgr._bench.workload import Entry, Workload, ours
from optimgr._bench.workloads.dense import ComparedStepper, Shape, Stepper

_VISIBLE, _SAMPLED_POINTS = 0.3, 256
_LAYERS = 8
_ROWS, _REVIVED, _STEPS_BETWEEN = 512, 16, 5


def _chance(stream: Stream, share: float, *shape: int) -> Tensor:
    return stream.values(*shape) < 2 * share - 1


class Viewer(Stepper):
    """Steps a new share of the points each time. Its peer steps all, so a sample is replayed."""

    optimizer: OptimizerManager

    def __init__(self, settings: Settings, shapes: list[Shape]) -> None:
        super().__init__(settings, partial(managed, settings), shapes)
        self.sample = self.stream.indices(_SAMPLED_POINTS, below=settings.rows).unique()
        self.start, self.first = self.points(self.params), self.points(self.gradients)
        self.seen = list[Tensor]()

    def points(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.detach()[self.sample] for tensor in tensors], 1)

    def prepare(self) -> None:
        super().prepare()
        self.visible = _chance(self.stream, _VISIBLE, self.settings.rows)
        self.seen.append(self.visible[self.sample].nonzero().flatten())

    def run(self) -> None:
        self.optimizer.restrict(self.params, self.visible)
        self.optimizer.step()

    def checks(self, field: object) -> list[Comparison]:
        rounds = zip(self.seen, self.history(self.first), strict=True)
        touches = ((rows.tolist(), gradients[rows]) for rows, gradients in rounds)
        expected = train_apart(self.settings, self.start, touches)
        return [Comparison("stock per sampled point", self.points(self.params), expected)]


class Masker(ComparedStepper):
    """Adam does not move an element whose gradient was always zero, so the peer is exact."""

    def __init__(self, settings: Settings, build: Build, frozen: Callable[..., Tensor]) -> None:
        super().__init__(settings, build, [(settings.size, settings.size)] * _LAYERS)
        self.mask = frozen(self.stream, settings)
        if isinstance(self.optimizer, OptimizerManager):
            for param in self.params:
                self.optimizer.freeze(param, index=self.mask)


class HandMasker(Masker):
    def run(self) -> None:
        for gradient in self.gradients:
            gradient.masked_fill_(self.mask, 0)
        super().run()


class HandReviver(Stepper):
    """Zeroes the moments, and keeps the step count."""

    def __init__(self, settings: Settings, build: Build) -> None:
        super().__init__(settings, build, [(_ROWS, settings.size)])
        self.dead = list[Tensor]()

    def prepare(self) -> None:
        super().prepare()
        self.dead.append(self.stream.indices(_revived(self.settings), below=self.settings.size))

    def run(self) -> None:
        for _ in range(_STEPS_BETWEEN):
            self.optimizer.step()
        self.revive(self.dead[-1])

    def revive(self, columns: Tensor) -> None:
        for key in ("exp_avg", "exp_avg_sq"):
            self.optimizer.state[self.params[0]][key][:, columns] = 0


class Reviver(HandReviver):
    optimizer: OptimizerManager

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, partial(managed, settings))
        self.start, self.first = self.params[0].detach().T.clone(), self.gradients[0].T.clone()

    def revive(self, columns: Tensor) -> None:
        self.optimizer.reset_state(self.params[0], index=(slice(None), columns))

    def events(self, sample: Tensor) -> Iterator[Touch | Restart]:
        for dead, gradients in zip(self.dead, self.history(self.first[sample]), strict=True):
            yield from [(list(range(len(sample))), gradients)] * _STEPS_BETWEEN
            yield Restart(torch.isin(sample, dead).nonzero().flatten().tolist())

    def checks(self, field: object) -> list[Comparison]:
        anywhere = self.stream.indices(4 * _REVIVED, below=self.settings.size)
        sample = torch.cat([self.dead[0], *self.dead[-3:], anywhere]).unique()
        expected = train_apart(self.settings, self.start[sample], self.events(sample))
        allowed = _STEPS_BETWEEN * usual_tolerance(self.settings)
        return [Comparison("stock per sampled column", self.params[0].T[sample], expected, allowed)]


def _revived(settings: Settings) -> int:
    return min(_REVIVED, math.ceil(settings.size / 4))


def _visible(name: str, points: int, *widths: int) -> Workload:
    def entries(s: Settings) -> list[Entry]:
        shapes, (peer, build) = [(s.rows, width) for width in widths], most_specialised(s)
        return [ours("manager", Viewer, s, shapes), Entry(peer, Stepper, s, build, shapes)]

    return Workload(
        name=name,
        about=f"a new {_VISIBLE:.0%} of {{rows:,}} points of {'+'.join(map(str, widths))} values",
        timed="restrict, step",
        defaults=Settings(rows=points, steps=15, warmup=5, optimizer="adam"),
        entries=entries,
        footprint=lambda s: (0, 10 * s.rows * sum(widths)),
        fixed=("optimizer",),
    )


def _frozen(name: str, what: str, frozen: Callable[[Stream, Settings], Tensor]) -> Workload:
    def entries(s: Settings) -> list[Entry]:
        peer, build = most_specialised(s)
        own = ours("manager", Masker, s, partial(managed, s), frozen)
        return [own, Entry(f"masked, {peer}", HandMasker, s, build, frozen)]

    return Workload(
        name=name,
        about=f"{_LAYERS} tensors of {{size:,}} x {{size:,}}, with {what} frozen",
        timed="step",
        defaults=Settings(size=1_024, steps=15, warmup=5, optimizer="adam"),
        entries=entries,
        footprint=lambda s: (0, 14 * _LAYERS * s.size**2),
        fixed=("optimizer",),
    )


def _one_column(_: Stream, settings: Settings) -> Tensor:
    columns = torch.arange(side := settings.size, device=settings.device)
    return (columns == 7 % side).expand(side, side).clone()


def _revivers(s: Settings) -> list[Entry]:
    peer, build = most_specialised(s)
    return [ours("manager", Reviver, s), Entry(peer, HandReviver, s, build)]


WORKLOADS = (
    _visible("visible-points", 500_000, 3, 3, 4, 1, 48),
    _visible("visible-narrow", 2_000_000, 3),
    _frozen("sparse-weights", "90%", lambda stream, s: _chance(stream, 0.9, s.size, s.size)),
    _frozen("frozen-column", "one column", _one_column),
    Workload(
        name="revived-columns",
        about=lambda s: f"{_revived(s)} columns of {_ROWS} x {s.size:,} are reset every fifth step",
        timed="five steps, reset_state",
        defaults=Settings(size=4_096, steps=5, optimizer="nadam"),
        entries=_revivers,
        footprint=lambda s: (0, 18 * _ROWS * s.size),
        fixed=("optimizer",),
    ),
)
