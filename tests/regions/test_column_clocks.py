"""Columns that are reset in all rows need the clocks of one row, and nothing else shows that."""

import pytest
import torch

from tests.regions.by_age import RULES, Trial
from tests.regions.events import ROUND_TRIPS, UNLIKE, clock_bytes, train

S = slice
ALL = S(None)
# With several bands of rows, or strips of columns, or both.
SHAPES = [(33, 8199), (40, 301, 3), (50, 37, 19), (4, 9, 3000), (300, 131)]


def revived(name, shape=(5, 523), dtype=torch.float64, threads=1):
    trial = Trial(name, shape, dtype)
    trial.threads = threads
    train(trial)
    for _ in range(3):
        trial.reset((ALL, trial.rows(9, 1)))
        train(trial, 1)
    return trial


def has_one_row(trial):
    """A clock is a count and two scalars at most."""
    return 0 < clock_bytes(trial) <= 12 * trial.p[0].numel()


@pytest.mark.parametrize("name", [name for name in RULES if name != "SparseAdam"])
def test_every_rule_keeps_a_clock_for_each_column(name):
    assert has_one_row(revived(name))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("Adam", torch.float32), ("NAdam", torch.bfloat16), ("Rprop", torch.complex128)],
    ids=str,
)
def test_cells_of_any_width_and_then_deeper_ones(name, dtype, shape, threads):
    trial = revived(name, shape, dtype, threads)
    for index in (..., trial.rows(2, -1)), (ALL, S(1, None, 3)), (ALL, trial.mask([])[0] | True):
        assert has_one_row(trial)
        trial.reset(index)
        train(trial)


@pytest.mark.parametrize("shape", SHAPES[1::3], ids=str)
def test_a_part_that_is_all_of_the_tensor_keeps_them(shape):
    trial = revived("NAdam", shape, threads=2)
    trial.parts(...).step()
    trial.parts(..., S(1, 3)).step()
    assert has_one_row(trial)


EVENTS = {  # With whether one row's clocks then still serve.
    **ROUND_TRIPS,
    "prune rows": (lambda trial: trial.prune(torch.tensor([4, 0, 1, 2])), True),
    "prune columns": (lambda trial: trial.prune(torch.arange(522, 3, -1), 1), True),
    "grow columns": (lambda trial: trial.grow(2, 1), True),
    "grow rows": (lambda trial: trial.grow(3), False),
    "reset rows": (lambda trial: trial.reset([1]), False),
    "window": (lambda trial: trial.parts((S(1, 3), S(7, 300))).step(), False),
    "sparse": (lambda trial: trial.sparse(torch.tensor([2, 2, 0])).step(), False),
    "restrict": (lambda trial: trial.dense().restrict(trial.some(2, 0.5)).step(), False),
    "freeze": (lambda trial: trial.freeze(trial.some(2, 0.5)), False),
}


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("name", UNLIKE)
def test_the_ages_of_columns_survive(name, event):
    trial, (happen, is_by_column) = revived(name), EVENTS[event]
    happen(trial)
    train(trial)
    # SGD's clocks say only whether an element has begun, so a step of some leaves all rows alike.
    is_by_column |= name == "SGD" and event in ("window", "sparse", "restrict")
    assert has_one_row(trial) == is_by_column
    trial.reset((ALL, [0, 17]))
    train(trial)
