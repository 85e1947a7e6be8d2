"""Ordinary training: every tensor has a gradient at every step."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import cycle

import attrs
from torch.nn import Parameter

from optimgr._bench.agreement import Comparison
from optimgr._bench.data import Stream, flatten, set_gradients
from optimgr._bench.optimizers import Build
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Entry, Footprint, Workload, manager_and_peers
from optimgr._bench.workloads.shapes import Shape, distilgpt2, resnet18


class Stepper(Contender):
    def __init__(self, settings: Settings, build: Build, shapes: list[Shape]) -> None:
        stream = Stream(settings, "dense")
        self.params = [Parameter(stream.values(*shape)) for shape in shapes]
        self.gradients = [stream.values(*shape) for shape in shapes]
        set_gradients(self.params, self.gradients)
        self.optimizer = build(self.params)
        # Under a constant gradient Adam's betas cancel, and the check would not see them.
        self.factors = cycle((0.5, -4.0, 0.5))

    def prepare(self) -> None:
        factor = next(self.factors)
        for gradient in self.gradients:
            gradient.mul_(factor)

    def run(self) -> None:
        self.optimizer.step()


@attrs.frozen(kw_only=True)
class Dense(Workload[Stepper]):
    about: str = "{tensors:,} tensors of {size:,} values, all with gradients"
    timed: str = "step"
    flags: tuple[str, ...] = ("tensors", "size", "steps", "optimizer")

    def shapes(self, settings: Settings) -> list[Shape]:
        return [(settings.size,)] * settings.tensors

    def entries(self, settings: Settings) -> list[Entry[Stepper]]:
        return manager_and_peers(partial(Stepper, shapes=self.shapes(settings)), settings)

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(20 * settings.tensors, 20 * settings.tensors * settings.size)

    def compare(
        self, settings: Settings, contenders: Mapping[str, Stepper]
    ) -> Iterator[Comparison]:
        (_, manager), *peers = contenders.items()
        values = flatten(manager.params)
        for name, peer in peers:
            yield Comparison(name, values, flatten(peer.params))


@attrs.frozen(kw_only=True)
class Model(Dense):
    """The first `tensors` shapes of a model. One of more than `size` values is cut to that."""

    about: str = "the model's own shapes"
    model: tuple[Shape, ...]

    def shapes(self, settings: Settings) -> list[Shape]:
        return [
            shape if math.prod(shape) <= settings.size else (settings.size,)
            for shape in self.model[: settings.tensors]
        ]

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(20 * len(self.model), 20 * sum(map(math.prod, self.shapes(settings))))

    def describe(self, settings: Settings) -> str:
        shapes = self.shapes(settings)
        source = self.about if tuple(shapes) == self.model else f"cut down from {self.about}"
        return f"{len(shapes)} tensors with {sum(map(math.prod, shapes)):,} values, {source}"


def _model(name: str, shapes: Iterator[Shape], steps: int) -> Model:
    model = tuple(shapes)
    largest = max(map(math.prod, model))
    defaults = Settings(tensors=len(model), size=largest, steps=steps, warmup=2)
    return Model(name=name, model=model, defaults=defaults)


WORKLOADS = (
    Dense(name="many-small", defaults=Settings(tensors=10_000, size=64, steps=10, warmup=2)),
    Dense(
        name="many-small-nadam",
        defaults=Settings(tensors=10_000, size=64, steps=9, warmup=1, optimizer="nadam"),
        flags=("tensors", "size", "steps"),
    ),
    Dense(name="few-large", defaults=Settings(tensors=400, size=65_536, steps=20, warmup=2)),
    _model("distilgpt2", distilgpt2(), steps=7),
    _model("resnet18", resnet18(), steps=20),
)
