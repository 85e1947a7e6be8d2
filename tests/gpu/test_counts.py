"""The device keeps the clocks, and `state` shows the highest of them to whoever looks."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager, part
from tests.gpu.cases import managed, never_waiting, params_on

pytestmark = pytest.mark.cuda
BUILDS = {
    "Adam": optim.Adam,
    "fused": lambda params: optim.Adam(params, fused=True),
    "SparseAdam": optim.SparseAdam,
}


def step_rows(manager, param, *rows):
    for row in rows:
        part(param)[[row]].sum().backward()
        manager.step()
        manager.zero_grad()


def only_entry(state):
    (entry,) = state.values()
    return entry


def after_growing(manager, param):
    manager.grow(param, torch.ones_like(param))
    return manager.state[param]


def after_restoring(manager, param):
    snapshot = manager.snapshot()
    step_rows(manager, param, 1)
    manager.restore(snapshot)
    return manager.state[param]


LOOKS = {
    "state": lambda manager, param: manager.state[param],
    "values": lambda manager, _: only_entry(manager.state),
    "pop": lambda manager, param: manager.state.pop(param),
    "state_dict": lambda manager, _: manager.state_dict()["state"][0],
    "unwrap": lambda manager, param: manager.unwrap(force=True).state[param],
    "deepcopy": lambda manager, _: only_entry(copy.deepcopy(manager).state),
    "pickle": lambda manager, _: only_entry(pickle.loads(pickle.dumps(manager)).state),
    "grow": after_growing,
    "restore": after_restoring,
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("build", BUILDS)
def test_every_look_finds_the_highest_count(build, look):
    (param,) = params = params_on("cuda", (3, 2))
    manager = managed(BUILDS[build](params))
    step_rows(manager, param, 0)
    with never_waiting():
        step_rows(manager, param, 1, 1, 1, 0)
    assert float(LOOKS[look](manager, param)["step"]) == 3


@pytest.mark.parametrize(
    "hold",
    [
        lambda entry: lambda: entry["step"],
        lambda entry: entry["step"].item,
        lambda entry: entry["step"].detach().item,
    ],
    ids=["entry", "count", "alias"],
)
@pytest.mark.parametrize("build", ["Adam", "fused"])
def test_what_someone_holds_stays_current_and_costs_nothing_once_let_go(build, hold):
    (param,) = params = params_on("cuda", (3, 2))
    manager = managed(BUILDS[build](params))
    step_rows(manager, param, 0)
    read = hold(manager.state[param])
    step_rows(manager, param, 1, 1)
    assert float(read()) == 2
    del read
    with never_waiting():
        step_rows(manager, param, 1)


@pytest.mark.parametrize("build", ["Adam", "fused"])
def test_a_count_that_is_assigned_sets_every_row(build):
    (param,) = params = params_on("cuda", (3, 2))
    manager = managed(BUILDS[build](params))
    step_rows(manager, param, 0, 0)
    manager.state[param]["step"].fill_(10)
    step_rows(manager, param, 2)
    assert float(manager.state[param]["step"]) == 11


def test_a_first_step_that_touches_nothing_makes_no_state():
    param = nn.Parameter(torch.ones(3, 2, device="cuda"))
    manager = OptimizerManager(optim.SGD([param], momentum=0.9))
    param.sum().backward()
    manager.restrict(param, torch.zeros(3, dtype=torch.bool, device="cuda"))
    manager.step()
    assert not manager.state.get(param)
