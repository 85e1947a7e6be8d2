"""A plan that would fail late fails at once."""

import pytest
import torch
import yaml

from optimgr import OptimgrError
from optimgr.lightning import OptimizerManagerCallback
from tests.integrations.lightning.harness import BATCHES, Net, TwoOptimizers, fit, make_trainer
from tests.oracle import assert_same

LATE = {"epoch": 1, "move": "neck", "group": "late", "lr": 0.1}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("freeze backbone", "An entry is a dict"),
        ({"freeze": "neck"}, "needs one of the keys epoch, step"),
        ({"Epochs": 1, "freeze": "neck"}, "Did you mean 'epoch'"),
        ({"epoch": 1, "step": 1, "freeze": "neck"}, "both 'epoch' and 'step'"),
        ({"epoch": 1, "freze": "neck"}, "Did you mean 'freeze'"),
        ({"epoch": 1, "unfreeze": "neck"}, "Did you mean 'thaw'"),
        ({"epoch": 1, "freeze": "neck", "thaw": "head"}, "both 'freeze' and 'thaw'"),
        *(
            ({"epoch": time, "freeze": "neck"}, "whole number")
            for time in (-1, 1.5, True, None, "two", "1,000", float("inf"))
        ),
        ({"epoch": 1, "freeze": None}, "The target of 'freeze'"),
        ({"epoch": 1, "freeze": 0.1}, "quote a name"),
        ({"epoch": 1, "freeze": torch.nn.Linear(1, 1)}, r"callback\.manager"),
        ({"epoch": 1, "freeze": "neck", "lr": 0.1}, "freeze has no keyword 'lr'"),
        ({"epoch": 1, "freeze": "neck", "hold_stat": False}, "Did you mean 'hold_stats'"),
        ({"epoch": 1, "freeze": "neck", "hold_stats": "false"}, "true or false"),
        ({"epoch": 1, "thaw": "neck", "target": "head"}, "no keyword 'target'"),
        ({"epoch": 1, "thaw": "neck", "optimizer": -1}, "whole number"),
        ({"epoch": 1, "thaw": "neck", "optimizer": True}, "whole number"),
        ({"epoch": 1, "thaw": "neck", "group": True}, "a name or a position"),
        *(
            ({"epoch": 1, "thaw": "neck", **yaml.safe_load(typed)}, "must be a finite number")
            for typed in (
                *(
                    f"lr: {value}"
                    for value in (".inf", "-.inf", ".NaN", "inf", "Infinity", "1e999")
                ),
                "betas: [0.9, .nan]",
                "betas: [nan, 0.9]",
                "warmup: .inf",
            )
        ),
        ({"epoch": 1, "thaw": "neck", "lr": torch.tensor(torch.inf)}, "must be a finite number"),
    ],
)
def test_a_malformed_entry_is_refused_by_the_constructor(entry, message):
    with pytest.raises(OptimgrError, match=rf"(?s)plan\[1\] = .*{message}"):
        OptimizerManagerCallback([LATE, entry])


def test_a_lone_entry_is_no_plan():
    with pytest.raises(OptimgrError, match="list of entries"):
        OptimizerManagerCallback(LATE)


def assert_refused_before_the_first_batch(module, plan, message):
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    trainer = make_trainer(OptimizerManagerCallback(plan))
    with pytest.raises(OptimgrError, match=message):
        trainer.fit(module)
    assert_same(dict(module.state_dict()), before, exact=True)
    assert all(tensor.requires_grad for tensor in module.parameters())
    assert all(len(optimizer.param_groups) == 1 for optimizer in trainer.optimizers)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"epoch": 50, "thaw": "backbon"}, "Did you mean 'backbone'"),
        ({"epoch": 50, "thaw": ["head", "neck.*.bias"]}, "matches no parameter"),
        ({"epoch": 50, "thaw": "head", "weight_decy": 0.0}, "Did you mean 'weight_decay'"),
        ({"epoch": 50, "thaw": "head", "lr": -1}, "at least 0"),
        ({"epoch": 50, "thaw": "head", "lr": "1,5e-4"}, "must be a number"),
        ({"epoch": 50, "thaw": "head", "lr": True}, "'lr' must be a number, not True"),
        ({"epoch": 50, "thaw": "head", "betas": [False, 0.9]}, "'betas' must be a number"),
        ({"epoch": 50, "thaw": "head", "betas": [0.9, "high"]}, "'betas' must be a number"),
        ({"epoch": 50, "freeze": "head", "optimizer": "first"}, "no optimizer named 'first'"),
        ({"epoch": 50, "thaw": "head", "betas": [0.9, 1.5]}, "AdamW refuses"),
        ({"epoch": 50, "freeze": "head", "state": "ofload"}, "Did you mean 'offload'"),
        ({"epoch": 50, "freeze": "group:lat"}, "Did you mean 'late'"),
        ({"epoch": 50, "move": "head", "group": "late", "lr": 0.2}, "has lr=0.1"),
        ({"epoch": 50, "add": "head", "group": "new"}, "already managed"),
        ({"epoch": 50, "freeze": "backbone.0"}, "not managed"),
        ({"epoch": 50, "freeze": "head.weight", "index": [7]}, "7"),
        ({"epoch": 50, "freeze": "head", "optimizer": 1}, "no optimizer 1"),
        ({"epoch": 0, "freeze": "group:late"}, "no group named 'late'"),
        ({"step": BATCHES - 1, "freeze": "group:late"}, "no group named 'late'"),
    ],
)
def test_an_entry_that_would_be_refused_later_is_refused_at_once(entry, message):
    plan = [{"epoch": 0, "remove": "backbone.0"}, {"epoch": 0, "freeze": "head"}, LATE, entry]
    assert_refused_before_the_first_batch(Net("step"), plan, rf"plan\[3\] = .*: .*{message}")


def test_several_optimizers_need_telling_apart():
    assert_refused_before_the_first_batch(TwoOptimizers(), [LATE], "Say which")
    assert_refused_before_the_first_batch(TwoOptimizers(), [LATE | {"optimizer": "a"}], "position")
    assert_refused_before_the_first_batch(TwoOptimizers(), [LATE | {"optimizer": 1}], "not managed")


def test_what_the_optimizer_cannot_do_is_refused_at_once():
    class Quasi(Net):
        def make_optimizer(self):
            return torch.optim.LBFGS(self.parameters())

    assert_refused_before_the_first_batch(Quasi(), [{"epoch": 9, "freeze": "neck"}], "LBFGS")


@pytest.mark.parametrize("make", [Net, TwoOptimizers])
@pytest.mark.parametrize(
    "user", [{"epoch": 2, "freeze": "group:late"}, {"step": 9, "freeze": "group:late"}]
)
def test_a_group_may_be_used_by_an_entry_that_is_listed_earlier_and_due_later(make, user):
    module = make()
    fit(module, OptimizerManagerCallback([user | {"optimizer": 0}, LATE | {"optimizer": 0}]))
    assert not module.neck.weight.requires_grad


def test_the_check_runs_none_of_an_optimizers_own_code():
    class Counting(torch.optim.SGD):
        added = 0

        def add_param_group(self, group):
            Counting.added += 1
            super().add_param_group(group)

    class Custom(Net):
        def make_optimizer(self):
            return Counting(self.head.parameters(), lr=0.1)

    fit(Custom(), OptimizerManagerCallback([{"epoch": 50, "add": "neck", "momentum": 0.5}]))
    assert Counting.added == 1
    assert_refused_before_the_first_batch(
        Custom(), [{"epoch": 50, "add": "neck", "betas": (0, 0)}], "Counting has no option 'betas'"
    )
