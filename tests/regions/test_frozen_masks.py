"""A frozen mask that stays needs no clock for each element, and nothing else shows that."""

import pytest
import torch
from torch import optim

from optimgr import OptimgrError, OptimizerManager
from tests.regions.by_age import RULES, Trial
from tests.regions.events import ROUND_TRIPS, UNLIKE, clock_bytes, train

S = slice


def masked(name, steps_before, shape=(23, 5)):
    """Three steps into a mask, which is by row where it has to be."""
    trial = Trial(name, shape)
    train(trial, steps_before)
    trial.freeze(trial.some(1 if name == "SparseAdam" else 2, 0.4))
    train(trial, 3)
    return trial


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", RULES)
def test_a_mask_that_stays_takes_no_clocks_and_what_thaws_goes_on(name, steps_before):
    trial = masked(name, steps_before)
    assert not clock_bytes(trial)
    trial.thaw(...)
    train(trial)
    assert clock_bytes(trial)


@pytest.mark.parametrize("name", UNLIKE)
def test_a_mask_that_grows_needs_clocks_only_inside_and_may_shrink_again(name):
    trial = masked(name, 1)
    for index in [3, 4], (S(None), 1), trial.some(2, 0.2):
        trial.freeze(index)
        train(trial)
    for index in [3], (S(None), 1), trial.some(2, 0.5), ...:
        trial.thaw(index)
        train(trial)


@pytest.mark.parametrize("name", UNLIKE)
def test_a_mask_over_all_that_differs_in_age_keeps_those_ages(name):
    trial = Trial(name, (23, 5))
    trial.parts([0, 1]).step()
    trial.parts((1, S(2, 4))).step()
    trial.freeze([0, 1, 2])
    train(trial)
    trial.thaw(...)
    train(trial)


@pytest.mark.parametrize("name", ["SGD", "ASGD"])
def test_a_mask_that_covers_every_element_steps_none(name):
    trial = masked(name, 1)
    trial.freeze(~trial.frozen)
    train(trial)
    trial.thaw([2, 3])
    train(trial)


def counted_by_hand(trial):
    trial.thaw(...)
    train(trial, 1)  # So that every element has state to which the count applies.
    trial.freeze((S(None), 2))
    for _ in range(2):
        for key, value in {"step": 9.0, "mu_product": 0.25, "eta": 0.125, "mu": 0.5}.items():
            if key in trial.oracle.state:
                trial.manager.state[trial.p][key].fill_(value)
                trial.oracle.state[key].fill_(value)
        train(trial)


EVENTS = {  # With whether the mask then still does without clocks.
    **ROUND_TRIPS,
    "compact": (lambda trial: trial.manager.compact(), True),
    "prune rows": (lambda trial: trial.prune(torch.tensor([20, 3, 7, 8, 1])), True),
    "prune columns": (lambda trial: trial.prune(torch.tensor([4, 0, 2]), 1), True),
    "reset inside": (lambda trial: trial.reset(trial.frozen.clone()), True),
    "reset outside": (lambda trial: trial.reset(~trial.frozen), True),
    "reset across": (lambda trial: trial.reset([1, 5]), False),
    "grow rows": (lambda trial: trial.grow(3), False),
    "grow columns": (lambda trial: trial.grow(2, 1), False),
    "part": (lambda trial: trial.parts([2, 9]).step(), False),
    "restrict": (lambda trial: trial.dense().restrict(trial.some(1, 0.5)).step(), False),
    "assignment": (counted_by_hand, False),
}


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", UNLIKE)
def test_the_ages_on_both_sides_of_a_mask_survive(name, steps_before, event):
    trial, (happen, is_even) = masked(name, steps_before), EVENTS[event]
    happen(trial)
    train(trial)
    assert not (is_even and clock_bytes(trial))
    trial.thaw(...)
    train(trial)


def test_scalars_that_are_assigned_reach_what_has_been_frozen_from_the_start():
    trial = masked("NAdam", 0)
    for key, value in {"step": 9.0, "mu_product": 0.25}.items():
        trial.manager.state[trial.p][key].fill_(value)
        trial.oracle.state[key].fill_(value)
    trial.oracle.ages.fill_(9)
    train(trial)
    trial.thaw(...)
    train(trial)


def test_a_plain_optimizer_is_refused_the_ages_that_a_mask_left():
    trial = masked("Adam", 2)
    trial.thaw(...)
    with pytest.raises(OptimgrError, match="differing step counts"):
        trial.manager.unwrap()
    assert type(trial.manager.unwrap(force=True)) is optim.Adam


def test_the_optimizers_own_code_leaves_alone_a_tensor_with_no_element_to_step():
    still, moving = (torch.nn.Parameter(torch.ones(4)) for _ in range(2))
    manager = OptimizerManager(optim.SGD([still, moving], lr=0.5), backend="torch")
    manager.freeze(still, index=[0, 1])
    (still + moving).sum().backward()
    manager.restrict(still, [1])
    manager.step()
    assert (still.tolist(), moving.tolist()) == ([1] * 4, [0.5] * 4)


@pytest.mark.parametrize("verb", ["freeze", "reset_state"])
def test_a_count_that_the_optimizer_does_not_keep_is_left_alone(verb):
    p = torch.nn.Parameter(torch.ones(6, 4))
    p.grad = torch.ones_like(p)
    manager = OptimizerManager(optim.SGD([p], lr=0.1, momentum=0.9))
    manager.step()
    manager.state[p]["step"] = torch.tensor(1.0)
    getattr(manager, verb)(p, index=[0])
    for _ in range(3):
        manager.step()
    assert manager.state[p]["step"] == 1
