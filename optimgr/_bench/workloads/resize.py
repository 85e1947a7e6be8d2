"""Gaussian splatting's surgery: duplicate some rows of six tensors, then prune as many."""

import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter

from optimgr import OptimizerManager
from optimgr._bench.agreement import Comparison
from optimgr._bench.data import Stream, set_gradients
from optimgr._bench.optimizers import managed, stock
from optimgr._bench.optional import why_missing
from optimgr._bench.reference import train_together
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Entry, Footprint, Memory, Role, Workload

_GSPLAT = "gsplat.strategy.ops"
_SHARE = 0.05
_ROW_SHAPES = {
    "means": (3,),
    "scales": (3,),
    "quats": (4,),
    "opacities": (),
    "sh0": (1, 3),
    "shN": (15, 3),
}
_ROW_VALUES = sum(map(math.prod, _ROW_SHAPES.values()))


def _splats(settings: Settings, stream_name: str) -> dict[str, Tensor]:
    stream = Stream(settings, stream_name)
    return {name: stream.values(settings.rows, *shape) for name, shape in _ROW_SHAPES.items()}


class Scene(Contender):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stream = Stream(settings, "resize")
        self.params = {name: Parameter(v) for name, v in _splats(settings, "start").items()}
        self.originals = settings.rows
        """How many rows from the start survive. They lead, since pruning keeps the order."""
        self.optimizers = self.build_optimizers()
        self.step("first gradients")

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        return [stock(self.settings, [param]) for param in self.params.values()]

    def step(self, stream_name: str) -> None:
        set_gradients(self.params.values(), _splats(self.settings, stream_name).values())
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def prepare(self) -> None:
        rows, count = self.settings.rows, math.ceil(_SHARE * self.settings.rows)
        self.duplicated = self.stream.mask(count, length=rows)
        self.pruned = self.stream.mask(count, length=rows + count)
        self.originals -= int(self.pruned[: self.originals].sum())

    def memory(self) -> Memory:
        moments = 2 * sum(param.nbytes for param in self.params.values())
        return Memory(moments, moments)


class ManagedScene(Scene):
    optimizer: OptimizerManager

    def build_optimizers(self) -> list[torch.optim.Optimizer]:
        self.optimizer = managed(self.settings, self.params.values())
        return [self.optimizer]

    def run(self) -> None:
        sources = self.duplicated.nonzero().flatten()
        for param in self.params.values():
            self.optimizer.grow(param, param.detach().index_select(0, sources))
        self.optimizer.prune(list(self.params.values()), ~self.pruned)

    memory = Contender.memory


class HandEditedScene(Scene):
    @torch.no_grad()
    def run(self) -> None:
        sources = self.duplicated.nonzero().flatten()
        self._edit(
            value=lambda old: torch.cat([old, old.index_select(0, sources)]),
            moment=lambda old: torch.cat([old, old.new_zeros(len(sources), *old.shape[1:])]),
        )
        select = partial(torch.index_select, dim=0, index=(~self.pruned).nonzero().flatten())
        self._edit(value=select, moment=select)

    def _edit(self, value: Callable[[Tensor], Tensor], moment: Callable[[Tensor], Tensor]) -> None:
        for name, optimizer in zip(_ROW_SHAPES, self.optimizers, strict=True):
            state = optimizer.state.pop(self.params[name])
            param = self.params[name] = Parameter(value(self.params[name]))
            for key in ("exp_avg", "exp_avg_sq"):
                state[key] = moment(state[key])
            optimizer.param_groups[0]["params"] = [param]
            optimizer.state[param] = state


class GsplatScene(Scene):
    def run(self) -> None:
        ops = importlib.import_module(_GSPLAT)
        optimizers = dict(zip(_ROW_SHAPES, self.optimizers, strict=True))
        ops.duplicate(self.params, optimizers, {}, self.duplicated)
        ops.remove(self.params, optimizers, {}, self.pruned)


@attrs.frozen(kw_only=True)
class Resize(Workload[Scene]):
    def entries(self, settings: Settings) -> list[Entry[Scene]]:
        entries: list[Entry[Scene]] = [
            Entry("manager", Role.MANAGER, partial(ManagedScene, settings)),
            Entry("by hand", Role.PEER, partial(HandEditedScene, settings)),
        ]
        if not self.absent(settings):
            entries.append(Entry("gsplat", Role.PEER, partial(GsplatScene, settings)))
        return entries

    def absent(self, settings: Settings) -> list[str]:
        return [f"gsplat ({reason})"] if (reason := why_missing(_GSPLAT)) else []

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(0, 15 * settings.rows * _ROW_VALUES)

    def compare(self, settings: Settings, contenders: Mapping[str, Scene]) -> Iterator[Comparison]:
        """After one more step, which shows the state.

        The peers give new rows the old step count, so they vouch only for the original rows. New
        ones must move as under a newly built optimizer.
        """
        (_, manager), *peers = contenders.items()
        old, new = slice(manager.originals), slice(manager.originals, None)
        gradients = _splats(settings, "last gradients")
        fresh = {
            key: train_together(settings, param[new], [gradients[key][new]])
            for key, param in contenders["by hand"].params.items()
        }
        for scene in contenders.values():
            scene.step("last gradients")
        for key, param in manager.params.items():
            for name, peer in peers:
                yield Comparison(name, param[old], peer.params[key][old])
            yield Comparison("fresh stock", param[new], fresh[key])


WORKLOADS = (
    Resize(
        name="resize",
        about=f"{{rows:,}} rows of {_ROW_VALUES} values in six tensors; 5% added, then pruned",
        timed="grow, prune",
        defaults=Settings(rows=1_000_000, steps=5, warmup=1, optimizer="adam"),
        flags=("rows", "steps"),
        watch_memory=True,
    ),
)
