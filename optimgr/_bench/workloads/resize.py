"""Gaussian splatting's surgery: duplicate some rows of six tensors, then prune as many."""

import importlib
import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from optimgr import OptimizerManager
from optimgr._bench.agreement import Comparison, train_together
from optimgr._bench.machine import why_missing
from optimgr._bench.optimizers import managed, stock
from optimgr._bench.settings import Settings, Stream, set_gradients
from optimgr._bench.workload import Contender, Entry, Memory, Workload, ours

_GSPLAT = "gsplat.strategy.ops"
_SHARE = 0.05
_ROW_SHAPES = {"means": [3], "scales": [3], "quats": [4], "opacities": []}
_ROW_SHAPES |= {"sh0": [1, 3], "shN": [15, 3]}
_ROW_VALUES = sum(map(math.prod, _ROW_SHAPES.values()))


def _splats(settings: Settings, stream_name: str) -> dict[str, Tensor]:
    stream = Stream(settings, stream_name)
    return {name: stream.values(settings.rows, *shape) for name, shape in _ROW_SHAPES.items()}


class Scene(Contender):
    def __init__(self, settings: Settings) -> None:
        self.settings, self.stream = settings, Stream(settings, "resize")
        self.params = {name: Parameter(v) for name, v in _splats(settings, "start").items()}
        self.originals = settings.rows  # Those that survive. They lead, as pruning keeps the order.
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

    def checks(self, field: Mapping[str, Scene]) -> list[Comparison]:
        """After one more step, which shows the state.

        The peers give new rows the old step count, so they vouch only for the original rows. New
        ones must move as under a newly built optimizer.
        """
        old, new = slice(self.originals), slice(self.originals, None)
        last, starts = _splats(self.settings, "last gradients"), field["by hand"].params
        fresh = {k: train_together(self.settings, starts[k][new], [last[k][new]]) for k in starts}
        for scene in field.values():
            scene.step("last gradients")
        peers = [(name, peer.params) for name, peer in field.items() if peer is not self]
        return [
            *(Comparison(name, self.params[k][old], p[k][old]) for name, p in peers for k in fresh),
            *(Comparison("fresh stock", self.params[key][new], fresh[key]) for key in fresh),
        ]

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


def _absent(_: Settings) -> list[str]:
    return [f"gsplat ({reason})"] if (reason := why_missing(_GSPLAT)) else []


RESIZE = Workload(
    name="resize",
    about=f"{{rows:,}} rows of {_ROW_VALUES} values in six tensors; 5% added, then pruned",
    timed="grow, prune",
    defaults=Settings(rows=1_000_000, steps=5, warmup=1, optimizer="adam"),
    entries=lambda settings: [
        ours("manager", ManagedScene, settings),
        Entry("by hand", HandEditedScene, settings),
        *([] if _absent(settings) else [Entry("gsplat", GsplatScene, settings)]),
    ],
    footprint=lambda settings: (0, 15 * settings.rows * _ROW_VALUES),
    fixed=("optimizer",),
    watch_memory=True,
    absent=_absent,
)
