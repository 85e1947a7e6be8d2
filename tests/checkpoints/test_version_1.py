"""`version_1.pt` was written by format version 1. Every later version must resume from it.

It is never written again. For each class it holds a `Run.save()` after `history`, and the
`outcome` that the uninterrupted run went on to.
"""

from pathlib import Path

import pytest
import torch
from torch import optim

from tests.checkpoints.runs import Run
from tests.oracle import assert_same

FILE = Path(__file__).with_name("version_1.pt")
CLASSES = (optim.AdamW, optim.NAdam)


def history(run):
    def rows_and_elements(manager):
        manager.restrict("table.weight", [1, 3])
        manager.restrict("body.weight", (slice(1, 3), slice(2)))

    run.upheave().manager.grow("table.weight", torch.ones(2, 4))
    run.manager.freeze("neck.weight", index=(0, slice(2)))
    run.manager.freeze("table.weight", index=5)
    return run.train(before_step=rows_and_elements)


def outcome(run):
    """It uses no random numbers, and no gradient that is only rounding noise."""
    run.model.train().zero_grad()
    run.manager.add("neck.bias", lr=0.03)
    for _ in range(3):
        sum(p.exp().sum() for p in run.model.parameters()).backward()
        run.manager.step()
        run.manager.zero_grad()
        run.scheduler.step()
    facts = run.facts()
    facts["groups"] = [(name, members, options["lr"]) for name, members, options in facts["groups"]]
    return facts


@pytest.mark.parametrize("cls", CLASSES)
def test_a_version_1_file_resumes(cls):
    kept = torch.load(FILE, weights_only=True)[cls.__name__]
    assert kept["saved"]["optimizer"]["optimgr"][0] == 1
    assert_same(outcome(Run(cls).load(kept["saved"])), kept["outcome"])


@pytest.mark.parametrize("cls", CLASSES)
def test_the_same_history_resumes_in_the_present_format(cls):
    run = history(Run(cls))
    assert_same(outcome(Run(cls).load(run.save())), outcome(run), exact=True)
