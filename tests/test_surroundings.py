"""Every verb, and training by regions, has the same effect whatever is going on around it."""

import pytest
import torch
from torch import optim

from optimgr import part
from tests.oracle import assert_same
from tests.verbs import VERBS, Run


def train_regions(run):
    rows = torch.tensor([1, 1, 3], device="cpu")
    (part(run.model.a)[rows].square().sum() + part(run.model.b)[:2].square().sum()).backward()
    run.manager.restrict("a", [1])
    run.manager.clip_grad_norm_(0.5)
    run.manager.step()
    run.manager.zero_grad()


def compiled(call, run):
    try:
        torch.compile(call, backend="eager")(run)
    finally:
        torch.compiler.reset()


def with_another_default_device(call, run):
    with torch.device("meta"):
        call(run)


CALLS = {**VERBS, "regions": train_regions, "stats": lambda run: run.manager.stats()}


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("surround", [compiled, with_another_default_device])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_not_affected(name, surround):
    control, run = Run(optim.Adam), Run(optim.Adam)
    CALLS[name](control)
    surround(CALLS[name], run)
    if name != "unwrap":
        control.step()
        run.step()
    assert_same(run.observe(), control.observe(), exact=True)
