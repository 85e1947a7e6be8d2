"""`param_groups` is edited from outside."""

import pytest
from torch.optim import lr_scheduler as lrs

from tests.schedules.cases import CASES, Run, close, every_case


def edit(run, origins, **options):
    previous = list(run.groups)
    run.groups[:] = [run.new_group(0.03, **options) if i is None else previous[i] for i in origins]
    return previous


@every_case
@pytest.mark.parametrize("origins", [[0, 1, None], [1], [1, 0], [None, 1], [None]], ids=str)
def test_groups_keep_their_schedules_and_new_ones_join(build, origins):
    run, twin = Run(build, [0.1, 0.2]), Run(build, [0.1, 0.2, 0.03])
    run.step(6)
    twin.step(6)
    run.schedules.realign(edit(run, origins), origins)
    assert run.trace(6) == close(twin.trace(6, [2 if i is None else i for i in origins]))


def test_initial_lr_is_the_base_of_a_group_that_carries_it():
    run, twin = Run(CASES["cosine_floor"], [0.1]), Run(CASES["cosine_floor"], [0.1, 0.5])
    run.step(3)
    twin.step(3)
    run.schedules.realign(edit(run, [0, None], initial_lr=0.5), [0, None])
    assert run.trace(6) == close(twin.trace(6))


def test_lists_mended_by_hand_are_left_alone():
    run = Run(lambda o, b: lrs.LambdaLR(o, lambda t: 1.0), [0.1])
    run.step(2)
    previous = edit(run, [0, None])
    run.schedulers[0].lr_lambdas.append(lambda t: 0.5**t)
    run.schedules.realign(previous, [0, None])
    assert run.schedulers[0].get_last_lr() == [0.1, 0.03 / 4]
    run.step()
    assert run.schedulers[0].get_last_lr() == [0.1, 0.03 / 8]


def test_warns_of_an_unattached_scheduler():
    run = Run(CASES["step"], [0.1, 0.2], attach=False)
    with pytest.warns(UserWarning, match="attach"):
        run.schedules.realign(edit(run, [1]), [1])
