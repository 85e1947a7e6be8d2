"""Ordinary training: every tensor has a gradient at every step."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, cycle, islice
from operator import mul
from typing import Any

import attrs
from torch import Tensor
from torch.nn import Parameter

from optimgr import OptimizerManager
from optimgr._bench.agreement import Comparison, as_stored, train_together
from optimgr._bench.optimizers import Build, most_specialised
from optimgr._bench.settings import Settings, Stream, flatten, set_gradients
from optimgr._bench.workload import Contender, Entry, Role, Workload, manager_and_peers

Shape = tuple[int, ...]
# Under a constant gradient Adam's betas cancel, and the check would not see them.
_FACTORS = 0.5, -4.0, 0.5


def distilgpt2() -> Iterator[Shape]:
    width = 768
    norm = [(width,), (width,)]
    yield from [(50_257, width), (1_024, width)]
    for _ in range(6):
        yield from [*norm, (width, 3 * width), (3 * width,), (width, width), (width,)]
        yield from [*norm, (width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    yield from norm


def resnet18() -> Iterator[Shape]:
    def convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]  # With its batch norm.

    yield from convolution(3, 64, 7)
    inputs = 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        yield from convolution(inputs, outputs, 3)
        yield from convolution(outputs, outputs, 3)
        if inputs != outputs:
            yield from convolution(inputs, outputs, 1)
        inputs = outputs
    yield from [(1_000, 512), (1_000,)]


class Stepper(Contender):
    """Gradients stay in place, and are scaled before each round."""

    def __init__(self, settings: Settings, build: Build, shapes: list[Shape]) -> None:
        self.settings, self.stream = settings, Stream(settings, "dense")
        self.params = [Parameter(self.stream.values(*shape)) for shape in shapes]
        self.gradients = [self.stream.values(*shape) for shape in shapes]
        set_gradients(self.params, self.gradients)
        self.optimizer, self.factors = build(self.params), cycle(_FACTORS)

    def prepare(self) -> None:
        factor = next(self.factors)
        for gradient in self.gradients:
            gradient.mul_(factor)

    def run(self) -> None:
        self.optimizer.step()

    def history(self, first: Tensor) -> Iterator[Tensor]:
        """The gradient in each round, of elements that were built with the gradient `first`."""
        scales = islice(accumulate(cycle(_FACTORS), mul), self.settings.rounds)
        return (first * scale for scale in scales)


class ComparedStepper(Stepper):
    def values(self) -> Tensor:
        return flatten(self.params)


class RoundedStepper(Stepper):
    """In bfloat16 only some of the peers compute in float32, so they cannot vouch for values."""

    def __init__(self, settings: Settings, build: Build, shapes: list[Shape]) -> None:
        super().__init__(settings, build, shapes)
        self.start, self.first = flatten(self.params), flatten(self.gradients)

    def checks(self, field: object) -> list[Comparison]:
        if not isinstance(self.optimizer, OptimizerManager):
            return []
        expected = train_together(self.settings, self.start, self.history(self.first))
        return as_stored("stock", self.start, flatten(self.params), expected)


def _alike(settings: Settings) -> list[Shape]:
    return [(settings.size,)] * settings.tensors


def _dense(name: str, shapes: Callable[..., list[Shape]] = _alike, **defaults: Any) -> Workload:
    return Workload(
        name=name,
        about="{tensors:,} tensors of {size:,} values, all with gradients",
        timed="step",
        defaults=Settings(**{"warmup": 2, **defaults}),
        entries=lambda s: manager_and_peers(partial(ComparedStepper, shapes=shapes(s)), s),
        footprint=lambda s: (20 * s.tensors, 20 * s.tensors * s.size),
        fixed=("optimizer",) if defaults.keys() & {"optimizer", "dtype"} else (),
    )


def _many_small(name: str, **defaults: Any) -> Workload:
    def entries(s: Settings) -> list[Entry]:
        kind = ComparedStepper if s.dtype == "float32" else RoundedStepper
        build, shapes = most_specialised(s)[1], [(s.tensors * s.size,)]
        flat = Entry("one flat tensor", Stepper, s, build, shapes, role=Role.YARDSTICK)
        return [*manager_and_peers(partial(kind, shapes=_alike(s)), s), flat]

    return attrs.evolve(_dense(name, tensors=10_000, size=64, **defaults), entries=entries)


def _model(name: str, model: list[Shape], steps: int) -> Workload:
    """The first `tensors` shapes of a model. One of more than `size` values is cut to that."""

    def shapes(s: Settings) -> list[Shape]:
        return [shape if math.prod(shape) <= s.size else (s.size,) for shape in model[: s.tensors]]

    def values(settings: Settings) -> int:
        return sum(map(math.prod, shapes(settings)))

    def about(s: Settings) -> str:
        source = f"{'' if shapes(s) == model else 'cut down from '}the model's own shapes"
        return f"{len(shapes(s))} tensors with {values(s):,} values, {source}"

    dense = _dense(name, shapes, tensors=len(model), size=max(map(math.prod, model)), steps=steps)
    return attrs.evolve(dense, about=about, footprint=lambda s: (20 * len(model), 20 * values(s)))


WORKLOADS = (
    _many_small("many-small", steps=10),
    _many_small("many-small-bfloat16", steps=7, warmup=1, dtype="bfloat16"),
    _many_small("many-small-nadam", steps=9, warmup=1, optimizer="nadam"),
    # RAdam's first five steps take a shorter branch.
    _many_small("many-small-radam", steps=5, warmup=5, optimizer="radam"),
    *(
        _many_small(f"many-small-{name}", steps=7, warmup=1, optimizer=name)
        for name in ("adadelta", "adamax", "asgd", "rprop")
    ),
    _dense("few-large", tensors=400, size=65_536, steps=20),
    _dense("few-medium", tensors=8, size=200_000, steps=200),
    _model("distilgpt2", list(distilgpt2()), steps=7),
    _model("resnet18", list(resnet18()), steps=20),
)
