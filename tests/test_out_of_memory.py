"""Each allocation of each verb fails in turn. No state is lost, and the call can be made again."""

import itertools

import pytest
import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode

from tests.operations.support import state_of
from tests.oracle import assert_same
from tests.regions.by_age import Trial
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


@pytest.mark.parametrize(
    ("cls", "backend"),
    [(optim.Adam, "auto"), (optim.Adagrad, "auto"), (optim.NAdam, "auto"), (optim.Adamax, "torch")],
)
@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_that_runs_out_of_memory_loses_nothing_and_can_be_retried(verb, cls, backend):
    def outcome(run):
        if verb != "unwrap":
            run.step()
        return run.observe()

    control, before = Run(cls, backend), Run(cls, backend).observe()
    VERBS[verb](control)
    expected = outcome(control)
    for number in itertools.count():
        run = Run(cls, backend)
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


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_a_step_of_regions_that_runs_out_of_memory_changes_nothing_and_can_be_retried(name):
    for number in itertools.count():
        trial = Trial(name, (9, 4))
        trial.dense().step()
        trial.freeze((0, 1))
        trial.dense().step()
        trial.parts([1, 2], slice(2, 5)).restrict(trial.some(1, 0.8), [2])
        before = state_of(trial.manager, [trial.p])
        with trial.comparing():
            try:
                with Scarcity(number) as scarcity:
                    trial.manager.step()
            except torch.OutOfMemoryError:
                assert_same(state_of(trial.manager, [trial.p]), before, exact=True)
                trial.manager.step()
        trial.manager.zero_grad()
        trial.thaw(...)
        trial.dense().step()
        if not scarcity.struck:
            break
    assert number > 3
