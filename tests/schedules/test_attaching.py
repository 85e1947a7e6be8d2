import copy
import gc
import pickle
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from optimgr import _schedules
from optimgr._errors import OptimgrError
from tests.schedules.cases import CASES, Run, close, marks


def attach(run, scheduler):
    _schedules.attach(scheduler, [run.schedules], None)


def test_refuses_what_is_not_a_scheduler():
    run = Run(CASES["step"], [0.1])
    with pytest.raises(TypeError, match="not a scheduler") as refusal:
        attach(run, run.optimizer)
    assert isinstance(refusal.value, OptimgrError)


def test_refuses_the_scheduler_of_another_optimizer():
    with pytest.raises(OptimgrError, match="another optimizer"):
        attach(Run(CASES["step"], [0.1]), Run(CASES["step"], [0.1]).schedulers[0])


def test_refuses_lists_that_do_not_fit_and_leaves_them_alone():
    run = Run(CASES["warm_up_then_cosine"], [0.1], attach=False)
    run.optimizer.add_param_group({"params": [torch.zeros(1)]})
    with pytest.raises(OptimgrError, match="1 entries for 2 groups"):
        attach(run, run.schedulers[0])
    with pytest.warns(UserWarning, match="attach"):
        run.remove(0)
    assert len(run.schedulers[0].get_last_lr()) == 1


def test_sees_through_wrappers():
    run = Run(CASES["cosine"], [0.1], attach=False)
    (scheduler,) = run.schedulers
    scheduler.optimizer = SimpleNamespace(optimizer=run.optimizer, defaults={})
    attach(run, SimpleNamespace(scheduler=scheduler))
    run.add(0.3)
    assert scheduler.base_lrs == [0.1, 0.3]


def test_attaching_again_or_a_relative_is_harmless():
    run = Run(CASES["chain_floor"], [0.1], attach=False)
    twin = Run(CASES["chain_floor"], [0.1, 0.3])
    (parent,) = run.schedulers
    for scheduler in (parent._schedulers[1], parent, parent, parent._schedulers[0]):
        attach(run, scheduler)
    run.step(5)
    twin.step(5)
    run.add(0.3)
    assert run.trace(4) == close(twin.trace(4))


@pytest.mark.parametrize("name", ["cosine", "cyclic", "one_cycle", "warm_up_then_cosine"])
def test_base_rate_is_the_base_or_the_peak(name):
    run = Run(CASES[name], [0.1, 0.2])
    run.step(5)
    run.add(0.03)
    assert [run.schedules.base_rate(position) for position in range(3)] == [0.1, 0.2, 0.03]


@pytest.mark.parametrize("name", ["exponential", "one_cycle"])
def test_an_unattached_scheduler_gives_marks_and_one_warning(name):
    run, twin = Run(CASES[name], [0.1], attach=False), Run(CASES[name], [0.1, 0.03])
    run.step(3)
    assert run.schedules.base_rate(0) == 0.1
    with pytest.warns(UserWarning, match="attach") as caught:
        group, _ = run.add(0.03), run.remove(0)
    assert len(caught) == 1
    assert group["lr"] == 0.03
    assert marks(group) == close(marks(twin.groups[1]))


def test_warns_of_an_unattached_scheduler_beside_an_attached_one():
    run = Run(CASES["cosine"], [0.1])
    SWALR(run.optimizer, 0.05)
    with pytest.warns(UserWarning, match="swa_lr"):
        run.add(0.2)


def test_without_schedulers_groups_are_left_as_they_are():
    run = Run(lambda o, b: [], [0.1])
    with warnings.catch_warnings(action="error"):
        group = run.add(0.3)
        run.remove(0)
    assert run.schedules.base_rate(0) is None
    assert group == run.new_group(0.3) | {"params": group["params"]}


def test_functions_of_a_scheduler_built_after_adding_are_told_apart():
    run = Run(lambda o, b: [], [0.1])
    run.add(0.2)
    attach(run, lrs.LambdaLR(run.optimizer, [lambda t: 1.0, lambda t: 0.5]))
    assert run.schedules.lineage() == [0, 1]


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_is_independent(duplicate):
    run = Run(CASES["warm_up_then_cosine"], [0.1, 0.2])
    run.step(5)
    run.remove(1)
    other = duplicate(run)
    other.add(0.3)
    assert len(run.schedulers[0].get_last_lr()) == 1
    run.add(0.3)
    assert other.trace(5) == run.trace(5)


def test_a_removed_group_keeps_no_parameter_alive():
    run = Run(CASES["cosine"], [0.1])
    parameter = weakref.ref(run.groups[0]["params"][0])
    run.remove(0)
    gc.collect()
    assert parameter() is None
