"""Whole tensors whose state is too large to pack, in one launch with some whose state is packed."""

import pytest
import torch
from torch import optim

from optimgr import OptimgrError, OptimizerManager
from optimgr._arena.ledger import LARGEST_BLOCK
from optimgr._state import binding
from tests.oracle import assert_trained_alike, make_params, train, twins_of

pytestmark = pytest.mark.usefixtures("_kernels_only")

FILLS_A_BLOCK = LARGEST_BLOCK // 8  # With two planes of float32.
SHAPES = (
    (FILLS_A_BLOCK + 1,),
    (5,),
    (FILLS_A_BLOCK,),
    (3, FILLS_A_BLOCK),
    (7, 2),
    (2, FILLS_A_BLOCK),
)


class Pair:
    def __init__(self, cls, *options):
        self.params = make_params(*SHAPES)
        self.twins = twins_of(self.params)
        count = len(options)
        ours, self.stock = (
            cls([{"params": each[i::count], **options[i]} for i in range(count)], lr=0.01)
            for each in (self.params, self.twins)
        )
        self.manager = OptimizerManager(ours)
        self.sides = (self.manager, self.params), (self.stock, self.twins)
        train(self.sides, 3)

    def check(self):
        train(self.sides, 3, seed=3)
        assert_trained_alike(self.manager, self.params, self.stock, self.twins)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (optim.Adam, [{}, {"amsgrad": True}]),
        (optim.SGD, [{}, {"momentum": 0.9}]),
        (optim.RMSprop, [{"centered": True}, {"momentum": 0.9}, {}]),
        (optim.NAdam, [{}, {"momentum_decay": 0.1}]),
        (optim.ASGD, [{"t0": 1}]),
    ],
)
def test_groups_with_unlike_planes_train_as_stock(cls, options):
    Pair(cls, *options).check()


def test_a_warm_step_tries_to_pack_nothing(monkeypatch):
    pair = Pair(optim.Adam, {})
    monkeypatch.setattr(binding, "_sort_out", None)
    pair.check()


@pytest.mark.parametrize("seen", range(len(SHAPES)))
def test_only_what_fits_a_block_is_packed_after_a_look(seen):
    pair = Pair(optim.Adam, {})
    assert pair.manager.state[pair.params[seen]]["step"] == 3
    train(pair.sides, 1)
    table = pair.manager._team.tables[0]
    blocks = table.columns.block[table.slots_of(pair.params)]
    assert (blocks != 0).tolist() == [False, True, True, False, True, False]


def _transposed(entry):
    entry["exp_avg"] = entry["exp_avg"].T.contiguous().T


EDITS = {
    "cleared": dict.clear,
    "a new plane": lambda entry: entry.update(exp_avg=torch.ones_like(entry["exp_avg"])),
    "other strides": _transposed,
    "a new count": lambda entry: entry.update(step=torch.tensor(40.0)),
    "a count in float64": lambda entry: entry.update(step=entry["step"].double()),
    "a key of the user's": lambda entry: entry.update(note=1),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_state_that_is_edited_between_steps_is_followed(edit):
    pair = Pair(optim.NAdam, {})
    for optimizer, params in pair.sides:
        edit(optimizer.state[params[3]])
    pair.check()


def test_a_count_in_a_narrow_integer_wraps_around_as_in_stock():
    pair = Pair(optim.Adagrad, {})
    for optimizer, params in pair.sides:
        optimizer.state[params[3]]["step"] = torch.tensor(254, dtype=torch.uint8)
    pair.check()


def test_a_plane_of_another_shape_is_named_even_beside_a_bad_count():
    pair = Pair(optim.Adam, {})
    pair.manager.state[pair.params[3]].update(exp_avg=torch.ones(3), step=None)
    with pytest.raises(OptimgrError, match=r"'exp_avg' of .* is not a tensor of its shape"):
        train(pair.sides[:1], 1)


def test_packed_state_outgrows_its_block_when_an_option_adds_a_plane():
    pair = Pair(optim.Adam, {})
    for optimizer, _ in pair.sides:
        optimizer.param_groups[0]["amsgrad"] = True
    for twin in pair.twins:
        pair.stock.state[twin]["max_exp_avg_sq"] = torch.zeros_like(twin)
    pair.check()
