"""Each allocation of each verb fails in turn. No state is lost, and the call can be made again."""

import itertools

import pytest
import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode

from tests.oracle import assert_same
from tests.verbs import VERBS, Run


class Scarcity(TorchDispatchMode):
    """Fails the operation that makes the tensor with this `number`, as a full device would."""

    def __init__(self, number):
        super().__init__()
        self.left, self.struck = number, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        new = not (op.is_view or op._schema.is_mutable) and type(result) is torch.Tensor
        if new and result.numel() > 1:
            self.left -= 1
            if self.left == -1:
                self.struck = True
                raise torch.OutOfMemoryError("out of memory")
        return result


@pytest.mark.parametrize("cls", [optim.Adam, optim.Adagrad, optim.Adamax])
@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_that_runs_out_of_memory_loses_nothing_and_can_be_retried(verb, cls):
    def outcome(run):
        if verb != "unwrap":
            run.step()
        return run.observe()

    control, before = Run(cls), Run(cls).observe()
    VERBS[verb](control)
    expected = outcome(control)
    for number in itertools.count():
        run = Run(cls)
        old = run.model.a
        try:
            with Scarcity(number) as scarcity:
                VERBS[verb](run)
        except torch.OutOfMemoryError:
            run.model["a"] = old
            assert_same(run.observe(), before, exact=True)
            VERBS[verb](run)
        assert_same(outcome(run), expected, exact=True)
        if not scarcity.struck:
            break
