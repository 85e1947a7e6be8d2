"""Schedulers that are not torch's, and one that takes over part-way."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from optimgr import OptimgrError, OptimizerManager
from tests.schedules.cases import cosine
from tests.schedules.twins import Pair, come_and_go

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Told:
    """It is told the position, saves nothing, and has a list of another meaning."""

    def __init__(self, optimizer, ramp=4, first=0.003, floor=0.007, length=12):
        self.optimizer, self.ramp, self.first = optimizer, ramp, first
        self.floor, self.length, self.halvings = floor, length, [length - 3]
        self.peaks = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]
        self.slopes = [(peak - first) / ramp for peak in self.peaks]
        self.step(0)

    def step(self, epoch):
        left = max(0, 1 - epoch / self.length) / 2 ** sum(epoch >= at for at in self.halvings)
        rates = [self.floor + (peak - self.floor) * left for peak in self.peaks]
        if epoch < self.ramp:
            rates = [self.first + epoch * slope for slope in self.slopes]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate * group.get("lr_scale", 1)


class Counting:
    """It counts its steps, marks no group, and keeps a log."""

    def __init__(self, optimizer):
        self.optimizer, self.count, self.log = optimizer, 0, SimpleNamespace(counts=[])
        self.starts = [group["lr"] for group in optimizer.param_groups]

    def step(self):
        self.count += 1
        self.log.counts.append((self.count, random.random()))
        for group, start in zip(self.optimizer.param_groups, self.starts, strict=True):
            group["lr"] = 0.005 + start / (1 + self.count)

    def state_dict(self):
        return {"count": self.count, "starts": self.starts}

    def load_state_dict(self, state):
        vars(self).update(state)


class Blind(Counting):
    """It gives all groups one rate, and has kept a reference to their list."""

    def __init__(self, optimizer):
        self.optimizer, self.groups, self.count, self.starts = (
            optimizer,
            optimizer.param_groups,
            -1,
            [],
        )
        self.step()

    def step(self):
        self.count += 1
        for group in self.groups:
            group["lr"] = 0.01 * math.sqrt(self.count)


class OtherNames(lrs.LRScheduler):
    def __init__(self, optimizer, powers, floor=0.004):
        self.powers, self.floor, self.milestones = powers, floor, [3]
        self.spans = [group["lr"] - floor for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self):
        t = 1 + self.last_epoch + sum(self.last_epoch >= at for at in self.milestones)
        return [self.floor + s / t**p for s, p in zip(self.spans, self.powers, strict=False)]


def told(scheduler, t):
    scheduler.step(t)


def counted(scheduler, _):
    scheduler.step()


KINDS = {
    "told": (Told, told),
    "told_updates": (lambda o: Told(o, 4000, length=12000), lambda s, t: s.step(997 * t)),
    "lr_scale": (
        Told,
        told,
        {"0": {"lr_scale": 0.5}, "1": {"lr_scale": 0.1}, "2": {"lr_scale": 1}},
    ),
    "counting": (Counting, counted),
    "blind": (Blind, counted),
    "other_names": (lambda o: OtherNames(o, [0.5] * len(o.param_groups)), counted),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("at", "interlude"), [(0, Pair.resume), (2, Pair.repickle), (7, None)])
def test_groups_come_and_go_as_if_always_there(kind, at, interlude):
    come_and_go(Pair(*KINDS[kind]), at, interlude)


def test_a_list_that_fits_by_chance_is_left_alone():
    pairs = Pair(*KINDS["told"]), Pair(*KINDS["other_names"])
    for pair in pairs:
        pair.add("1")
    assert (pairs[0].scheduler.halvings, pairs[1].scheduler.milestones) == ([9], [3])


def test_rehearsing_leaves_no_trace():
    pair = Pair(*KINDS["counting"])
    pair.step(2)
    before = random.getstate()
    pair.add("1")
    assert [count for count, _ in pair.scheduler.log.counts] == [1, 2]
    assert random.getstate() == before


@pytest.mark.parametrize("kind", ["counting", "blind"])
def test_a_group_joins_after_steps_with_no_group(kind):
    pair = Pair(*KINDS[kind])
    pair.step(2)
    pair.manager.remove_group(0)
    pair.step(2)
    pair.add("1")
    pair.step()


def test_what_cannot_be_followed_is_refused():
    class Loop:
        def __init__(self, optimizer, model):
            self.optimizer, self.model = optimizer, model

        def step(self):
            raise AssertionError

    model = nn.Linear(1, 1)
    manager = OptimizerManager(torch.optim.SGD([model.weight]), model)
    for thing in (Told, "cosine", print, manager, Loop(manager, model)):
        with pytest.raises(OptimgrError, match="not a scheduler"):
            manager.attach(thing)
    with pytest.raises(OptimgrError, match="another optimizer"):
        manager.attach(Told(torch.optim.SGD([model.bias])))
    late, decay = Told(manager), Told(manager)
    decay.param_group_field = "weight_decay"
    with pytest.raises(OptimgrError, match="schedules 'weight_decay'"):
        manager.attach(decay)
    with pytest.warns(UserWarning, match="attach"):
        manager.add("bias", group="late")
    with pytest.raises(OptimgrError, match="1 entries for 2 groups"):
        manager.attach(late)


def swa_as_lightning_builds_it(optimizer):
    for group in optimizer.param_groups:
        group["initial_lr"] = 0.005
    return SWALR(optimizer, 0.005, anneal_epochs=4, last_epoch=20)


EARLIER = {
    "floor": (cosine, counted),
    "recursion": (lambda o: lrs.ChainedScheduler([cosine(o), lrs.StepLR(o, 2)]), counted),
    "one_cycle": (lambda o: lrs.OneCycleLR(o, [g["lr"] for g in o.param_groups], 9), counted),
    "told": (Told, told),
    "none": (lambda o: (), lambda s, t: None),
}


@pytest.mark.parametrize("earlier", EARLIER)
@pytest.mark.parametrize("at", [0, 2, 6])
@pytest.mark.parametrize("build", [swa_as_lightning_builds_it, lambda o: SWALR(o, 0.005, 4)])
def test_groups_join_weight_averaging_that_took_over(earlier, at, build):
    pair = Pair(*EARLIER[earlier])
    pair.step(3)
    if build is not swa_as_lightning_builds_it:  # Only two bases show that `swa_lr` is common.
        pair.add("1")
    pair.scheduler, pair.reference, pair.tick = build(pair.manager), build(pair.stock), counted
    pair.manager.attach(pair.scheduler)
    pair.manager.step()
    pair.stock.step()
    pair.step(at)
    pair.add("2")
    pair.step(5)
