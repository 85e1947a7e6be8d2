"""A run resumed or rolled back goes on bit for bit."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as lrs

from optimgr import OptimizerManager
from tests.schedules.cases import CASES, Run

BUILDS = {name: build for name, build in CASES.items() if name != "third_party_nesting"} | {
    "own_functions": lambda o, b: lrs.LambdaLR(o, [lambda t: 0.9**t, lambda t: 1 / (1 + t)]),
    "plateau": lambda o, b: lrs.ReduceLROnPlateau(o, patience=0, factor=0.5, min_lr=[0.01, 0.05]),
}


def grow(run):
    run.add(0.03, like=1)
    run.add(0.07)


def shrink(run):
    run.remove(0)


def swap(run):
    run.add(0.03)
    run.remove(0)


def save(run):
    states = [scheduler.state_dict() for scheduler in run.schedulers]
    return copy.deepcopy((run.groups, run.schedules.lineage(), states))


def load(run, saved, *, schedulers_first=False):
    groups, lineage, states = copy.deepcopy(saved)

    def load_schedulers():
        for scheduler, state in zip(run.schedulers, states, strict=True):
            scheduler.load_state_dict(state)

    if schedulers_first:
        load_schedulers()
    run.optimizer.param_groups = groups
    run.schedules.rebuild(lineage)
    if not schedulers_first:
        load_schedulers()


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("change", [grow, shrink, swap])
def test_resuming_and_rolling_back(name, change):
    run = Run(BUILDS[name], [0.1, 0.2])
    run.step(3)
    change(run)
    run.step(2)
    saved = save(run)

    def go_on(run):
        seen = run.trace(3)
        run.add(0.4)
        run.remove(0)
        return seen + run.trace(4)

    expected = go_on(run)
    load(run, saved)
    assert go_on(run) == expected

    # torch itself cannot load more callable objects than a LambdaLR has.
    for schedulers_first in [False] if (name, change) == ("lambda", grow) else [False, True]:
        resumed = Run(BUILDS[name], [0.1, 0.2])
        load(resumed, saved, schedulers_first=schedulers_first)
        assert go_on(resumed) == expected


def test_lists_fit_even_before_the_schedulers_are_loaded():
    run, resumed = Run(CASES["cyclic"], [0.1, 0.2]), Run(CASES["cyclic"], [0.1, 0.2])
    grow(run)
    resumed.optimizer.param_groups = copy.deepcopy(run.groups)
    resumed.schedules.rebuild(run.schedules.lineage())
    assert resumed.trace(5) == pytest.approx(run.trace(5))


def test_a_state_dict_taken_earlier_does_not_change():
    run = Run(CASES["cosine"], [0.1, 0.2])
    state = run.schedulers[0].state_dict()
    grow(run)
    assert state["base_lrs"] == [0.1, 0.2]


def test_resuming_with_no_group_left():
    run, resumed = Run(CASES["chain_floor"], [0.1]), Run(CASES["chain_floor"], [0.1])
    run.remove(0)
    run.step(4)
    load(resumed, save(run))
    assert resumed.add(0.3)["lr"] == run.add(0.3)["lr"]


def test_a_scheduler_that_is_attached_only_after_the_load_gets_its_functions():
    def start():
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(3)))
        groups = [{"params": layer.parameters()} for layer in model[:2]]
        manager = OptimizerManager(torch.optim.SGD(groups, lr=0.1), model)
        manager.step()
        return manager, lrs.LambdaLR(manager, [lambda k: 1.0, lambda k: 0.5**k])

    manager, scheduler = start()
    manager.attach(scheduler)
    manager.move("1.bias", group="late")
    for k in 1, 2, 3:
        saved = manager.state_dict(), scheduler.state_dict()
        manager, scheduler = start()
        manager.load_state_dict(saved[0])
        scheduler.load_state_dict(saved[1])
        manager.attach(scheduler)
        manager.step()
        scheduler.step()
        assert scheduler.get_last_lr() == [0.1, 0.1 * 0.5**k, 0.1 * 0.5**k]
