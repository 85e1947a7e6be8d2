"""Saving the optimizer's state to a file, and loading it into a newly built optimizer."""

import gc
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import torch

from optimgr._bench.agreement import Comparison
from optimgr._bench.data import Stream, parameters, set_gradients
from optimgr._bench.optimizers import Build, managed, stock
from optimgr._bench.reference import train_together
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Entry, Figure, Footprint, Lap, Role, Workload, growth


class Resumer(Contender):
    """Each round saves what the last one loaded, so a loss in any of them shows at the end."""

    def __init__(self, settings: Settings, build: Build) -> None:
        stream, shape = Stream(settings, "checkpoint"), (settings.tensors, settings.size)
        self.start, self.before, self.after = (stream.values(*shape) for _ in range(3))
        self.params = parameters(self.start)
        self.build = build
        self.optimizer = build(self.params)
        self.step(self.before)
        self.folder = TemporaryDirectory(prefix="optimgr-bench-")
        self.file = Path(self.folder.name, "optimizer.pt")

    def step(self, gradients: torch.Tensor) -> None:
        set_gradients(self.params, gradients)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def prepare(self) -> None:
        self.saved, self.optimizer = self.optimizer, self.build(self.params)
        gc.collect()

    def run(self) -> None:
        torch.save(self.saved.state_dict(), self.file)
        self.optimizer.load_state_dict(torch.load(self.file, weights_only=True))

    def close(self) -> None:
        self.folder.cleanup()


@attrs.frozen(kw_only=True)
class Checkpoint(Workload[Resumer]):
    timed: str = "save to a file, load from it"
    flags: tuple[str, ...] = ("tensors", "size", "steps", "optimizer")

    def entries(self, settings: Settings) -> list[Entry[Resumer]]:
        return [
            Entry("manager", Role.MANAGER, partial(Resumer, settings, partial(managed, settings))),
            Entry("stock", Role.PEER, partial(Resumer, settings, partial(stock, settings))),
        ]

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(20 * settings.tensors, 24 * settings.tensors * settings.size)

    def compare(
        self, settings: Settings, contenders: Mapping[str, Resumer]
    ) -> Iterator[Comparison]:
        for resumer in contenders.values():
            resumer.step(resumer.after)
            expected = train_together(settings, resumer.start, [resumer.before, resumer.after])
            yield Comparison("uninterrupted stock", torch.stack(list(resumer.params)), expected)

    def figures(
        self, settings: Settings, contenders: Mapping[str, Resumer], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        ours, theirs = (resumer.file.stat().st_size for resumer in contenders.values())
        return [Figure("file size", ours, "B"), Figure("file size against stock", ours / theirs)]


@attrs.frozen(kw_only=True)
class CheckpointScaling(Checkpoint):
    """The manager alone: stock loading is quadratic, and takes minutes at the larger size."""

    def entries(self, settings: Settings) -> list[Entry[Resumer]]:
        small = attrs.evolve(settings, tensors=max(settings.tensors // 10, 1))
        build = partial(managed, settings)
        return [
            Entry(f"{label} ({sized.tensors:,})", Role.MANAGER, partial(Resumer, sized, build))
            for label, sized in (("small", small), ("large", settings))
        ]

    def figures(
        self, settings: Settings, contenders: Mapping[str, Resumer], laps: Mapping[str, Lap]
    ) -> list[Figure]:
        return growth(laps)


WORKLOADS = (
    Checkpoint(
        name="checkpoint",
        about="{tensors:,} tensors of {size:,} values",
        defaults=Settings(tensors=20_000, size=64, steps=2, warmup=1),
    ),
    CheckpointScaling(
        name="checkpoint-scaling",
        about="checkpoint at {tensors:,} tensors against a tenth as many",
        defaults=Settings(tensors=100_000, size=64, steps=2, warmup=1),
    ),
)
