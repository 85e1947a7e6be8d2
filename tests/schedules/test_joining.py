"""A new group runs as it would in a stock twin that had it from the start."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from tests.schedules.cases import (
    CASES,
    STEPS,
    Run,
    close,
    cosine,
    every_case,
    exponential,
    linear,
    marks,
)


def pair(build, bases, added, at, **options):
    run, twin = Run(build, bases, **options), Run(build, [*bases, added], **options)
    run.step(at)
    twin.step(at)
    return run, twin


@every_case
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_joins_as_if_there_from_the_start(build, kind):
    for at in range(STEPS):
        run, twin = pair(build, [0.1, 0.2], 0.03, at, kind=kind)
        group = run.add(0.03)
        assert marks(group) == close(marks(twin.groups[2]))
        assert run.trace(STEPS - at) == close(twin.trace(STEPS - at)), at


@every_case
def test_other_groups_are_not_disturbed_by_a_bit(build):
    run, twin = Run(build, [0.1, 0.2, 0.3]), Run(build, [0.1, 0.2, 0.3])
    run.step(5)
    twin.step(5)
    run.add(0.03)
    run.remove(0)
    assert run.trace(8, [0, 1]) == twin.trace(8, [1, 2])


@every_case
def test_tensor_rates_stay_tensors_of_their_own(build):
    run, twin = pair(build, [0.1], 0.03, 5, rate=torch.tensor)
    run.add(0.03)
    run.add(0.5, like=1, keep_rate=True)
    tensors = [v for group in run.groups for v in group.values() if isinstance(v, torch.Tensor)]
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
    assert all(isinstance(group["lr"], torch.Tensor) for group in run.groups)
    assert run.trace(8, [0, 1, 2]) == close(twin.trace(8, [0, 1, 1]), rel=1e-4)


@every_case
def test_a_first_group_with_rate_zero_is_not_the_template(build):
    run, twin = pair(build, [0.0, 0.2], 0.03, 6)
    run.add(0.03, like=0)
    assert run.trace(6) == close(twin.trace(6))


@pytest.mark.parametrize("name", ["lambda", "multiplicative", "chain_floor", "three_phase"])
def test_joins_beside_nothing_but_rate_zero(name):
    run, twin = pair(CASES[name], [0.0], 0.03, 6)
    run.add(0.03)
    assert run.trace(6) == close(twin.trace(6))


@every_case
@pytest.mark.parametrize("idle", [0, 4])
def test_joins_after_the_last_group_left(build, idle):
    run, twin = pair(build, [0.1], 0.03, 3)
    run.remove(0)
    run.step(idle)
    twin.step(idle)
    run.add(0.03)
    assert run.trace(6) == close(twin.trace(6, [1]))


@every_case
def test_keep_rate_continues_a_group_bit_for_bit(build):
    run, twin = pair(build, [0.1, 0.2], 0.3, 5)
    run.add(7.0, like=1, keep_rate=True)
    assert run.trace(8, [2]) == twin.trace(8, [1])


@every_case
def test_a_share_changes_nothing_until_it_is_admitted(build):
    run, twin = Run(build, [0.1]), Run(build, [0.1, 0.03, 0.4])
    run.step(6)
    twin.step(6)
    before = copy.deepcopy([each.state_dict() for each in (run.optimizer, *run.schedulers)])
    groups = [run.new_group(0.03), run.new_group(0.4)]
    shares = [run.schedules.share_for(group) for group in groups]
    after = [each.state_dict() for each in (run.optimizer, *run.schedulers)]
    for state in before + after:
        state.pop("after", None)
    assert after == before
    for group, share in zip(groups, shares, strict=True):
        run.groups.append(group)
        run.schedules.admit([share])
    assert run.trace(6) == close(twin.trace(6))


def test_like_chooses_whose_function_is_taken():
    run = Run(lambda o, b: lrs.LambdaLR(o, [lambda t: 1.0, lambda t: 0.5**t]), [0.1, 0.2])
    run.step(2)
    assert run.add(0.4)["lr"] == 0.4
    assert run.add(0.4, like=1)["lr"] == 0.1
    assert run.schedules.lineage() == [0, 1, 0, 1]


@pytest.mark.parametrize("reverse", [False, True])
def test_schedulers_stepped_one_after_the_other(reverse):
    def build(optimizer, bases):
        built = [cosine(optimizer), SWALR(optimizer, [base / 4 for base in bases])]
        return built[::-1] if reverse else built

    run, twin = Run(build, [0.1]), Run(build, [0.1, 0.03])
    for each in (run, twin):
        first, second = each.schedulers[::-1] if reverse else each.schedulers
        for scheduler in [first] * 6 + [second] * 3:
            scheduler.step()
    assert run.add(0.03)["lr"] == close(twin.groups[1]["lr"])


def test_bounds_given_by_the_user_are_kept():
    run = Run(lambda o, b: SWALR(o, 0.05), [0.1])
    twin = Run(lambda o, b: SWALR(o, [0.05, 0.2]), [0.1, 0.03])
    run.step(4)
    twin.step(4)
    run.add(0.03, swa_lr=0.2)
    assert run.trace(8) == close(twin.trace(8))


@pytest.mark.parametrize(
    "build",
    [
        lambda o, b, top: lrs.OneCycleLR(o, b, 20, max_momentum=top),
        lambda o, b, top: lrs.CyclicLR(o, 0.0, b, 3, max_momentum=top),
    ],
)
def test_momentum_bounds_given_by_the_user_are_kept(build):
    run = Run(lambda o, b: build(o, b, 0.9), [0.1])
    twin = Run(lambda o, b: build(o, b, [0.9, 0.99]), [0.1, 0.03])
    run.step(4)
    twin.step(4)
    run.add(0.03, max_momentum=0.99)
    assert run.trace(8) == close(twin.trace(8))


def test_cycling_beta1_leaves_the_groups_own_beta2():
    run = Run(CASES["one_cycle"], [0.1], kind=torch.optim.Adam)
    run.step(3)
    assert run.add(0.03, betas=(0.1, 0.5))["betas"] == (run.groups[0]["betas"][0], 0.5)


@pytest.mark.parametrize(("min_lr", "floor"), [(0.002, 0.002), ([0.002], 0.01)])
def test_under_plateau_a_group_starts_at_its_own_rate(min_lr, floor):
    run = Run(lambda o, b: lrs.ReduceLROnPlateau(o, patience=0, min_lr=min_lr), [0.1])
    run.step(2)
    assert run.schedules.base_rate(0) is None
    assert run.add(0.5)["lr"] == 0.5
    assert run.schedulers[0].get_last_lr() == close([0.01, 0.5])
    run.step(5)
    assert [group["lr"] for group in run.groups] == close([0.002, floor])


def test_plateau_beside_a_warm_up():
    def build(optimizer, bases):
        return [linear(optimizer), lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)]

    run, twin = pair(build, [0.1], 0.03, 3)
    run.add(0.03)
    assert run.trace(8) == close(twin.trace(8))


@pytest.mark.parametrize("build", [lambda o, b: exponential(o), lambda o, b: cosine(o)])
def test_a_cut_by_hand_applies_to_the_newcomer_too(build):
    run, twin = pair(build, [0.1], 0.03, 4)
    for group in run.groups + twin.groups:
        group["lr"] /= 2
    assert run.add(0.03)["lr"] == close(twin.groups[1]["lr"])


@pytest.mark.parametrize("name", ["cosine_floor", "warm_up_then_cosine", "chain", "swa", "several"])
def test_joining_replays_no_steps(name, monkeypatch):
    run = Run(CASES[name], [0.1])
    run.step(9)
    steps = []
    monkeypatch.setattr(lrs.LRScheduler, "step", lambda self: steps.append(self))
    run.add(0.03)
    assert not steps


def test_a_function_that_counts_its_calls_does_not_notice():
    class Counting:
        calls = 0

        def __call__(self, step):
            self.calls += 1
            return 1 / self.calls

    function = Counting()
    run = Run(lambda o, b: lrs.LambdaLR(o, function), [0.1])
    run.step(3)
    assert run.add(0.4)["lr"] == close(0.1)
    assert function.calls == 4
