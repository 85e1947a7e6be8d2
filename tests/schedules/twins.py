"""A managed optimizer whose groups come late, beside a stock one that had them from the start."""

import copy
import pickle

import torch
from torch import nn

from optimgr import OptimizerManager
from tests.schedules.cases import close

BASES = {"0": 0.1, "1": 0.02, "2": 0.3}


class Pair:
    """`tick(scheduler, t)` takes the step that leads to position `t`. Layer 0 is there at first."""

    def __init__(self, build, tick, options=None):
        self.build, self.tick, self.options, self.t = build, tick, options or {}, 0
        self.model, self.manager, self.scheduler = self.fresh()
        self.stock = torch.optim.SGD([self._group(name, self.model) for name in BASES])
        self.reference = build(self.stock)
        self.stock.step()

    def _group(self, name, model):
        group = {"params": list(model[int(name)].parameters()), "name": name, "lr": BASES[name]}
        return group | self.options.get(name, {})

    def fresh(self):
        model = nn.Sequential(*(nn.Linear(1, 1) for _ in BASES))
        optimizer = torch.optim.SGD([self._group("0", model)])
        scheduler = self.build(optimizer)
        optimizer.step()
        return (
            model,
            OptimizerManager(optimizer, model, schedulers=scheduler, backend="torch"),
            scheduler,
        )

    def add(self, name):
        self.manager.add(name, group=name, lr=BASES[name], **self.options.get(name, {}))
        self.check()

    def step(self, times=1):
        for _ in range(times):
            self.t += 1
            self.tick(self.scheduler, self.t)
            self.tick(self.reference, self.t)
            self.check()

    def check(self):
        ours = {group["name"]: group["lr"] for group in self.manager.param_groups}
        theirs = {g["name"]: g["lr"] for g in self.stock.param_groups if g["name"] in ours}
        assert ours == close(theirs), self.t

    def resume(self):
        saved, old = self.manager.state_dict(), self.scheduler
        self.model, self.manager, self.scheduler = self.fresh()
        self.manager.load_state_dict(saved)
        if hasattr(old, "state_dict"):
            self.scheduler.load_state_dict(copy.deepcopy(old.state_dict()))
        self.check()

    def repickle(self):
        held = self.model, self.manager, self.scheduler
        self.model, self.manager, self.scheduler = pickle.loads(pickle.dumps(held))


def come_and_go(pair, at, interlude=None):
    """The first group leaves, so the lists have their old length with other entries."""
    pair.step(at)
    pair.add("1")
    pair.step()
    pair.manager.remove_group("0")
    if interlude is not None:
        interlude(pair)
    pair.step()
    pair.add("2")
    if interlude is not None:
        interlude(pair)
    pair.step(5)
