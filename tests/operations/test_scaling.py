"""Ten times the size takes about ten times the work, counted in calls and not in seconds."""

import re

import pytest
from torch import nn, optim

from optimgr import OptimizerManager
from tests.moments import run_with
from tests.oracle import make_params


def groups(count):
    params = make_params(*[(1,)] * count)
    optimizer = optim.Adam([{"params": [p], "lr": 1 + i / count} for i, p in enumerate(params)])
    return params, optimizer, [optim.lr_scheduler.CosineAnnealingLR(optimizer, 9, eta_min=0.1)]


def wrapping(count):
    _, optimizer, schedulers = groups(count)
    return lambda: OptimizerManager(optimizer, schedulers=schedulers)


def moving(**options):
    def prepare(count):
        params, optimizer, schedulers = groups(count)
        manager = OptimizerManager(optimizer, schedulers=schedulers)
        return lambda: manager.move(params, **options)

    return prepare


def one_by_one(target):
    def prepare(count):
        model = nn.Sequential(*(nn.BatchNorm1d(1) for _ in range(count)))
        manager = OptimizerManager(optim.Adam(model.parameters()), model)
        verbs = manager.freeze, manager.thaw, manager.freeze, manager.remove
        return lambda: [verb(target(i)) for verb in verbs for i in range(count)]

    return prepare


CASES = {
    "wrap": wrapping,
    "move to an option": moving(eps=0.1),
    "move to a rate": moving(lr=0.1),
    "move to a name": moving(group="late", eps=0.1),
    "norms by path": one_by_one(str),
    "norms by glob": one_by_one("{}.*".format),
}


@pytest.mark.parametrize("prepare", CASES.values(), ids=CASES)
def test_work_follows_size(prepare):
    def work(count):
        re.purge()  # Or the patterns of the small size would be the only ones that are cached.
        return run_with(prepare(count))

    _, small, large = map(work, (20, 20, 200))
    assert large <= 12 * small
