"""Each allocation of each verb fails in turn. No state is lost, and the call can be made again."""

import copy
import itertools

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

from optimgr import OptimizerManager, part
from tests.oracle import assert_same, give_gradients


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


class Run:
    """Packed state, a large tensor, clocks by row, a frozen region and holes."""

    def __init__(self, cls):
        torch.manual_seed(0)
        shapes = {"a": (4, 3), "b": (4, 3), "rows": (4, 3), "large": (140_000,), "gone": (99,)}
        self.model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
        self.manager = OptimizerManager(
            cls(self.model.parameters()), self.model, auto_compact=False
        )
        self.step()
        self.manager.remove("gone")
        part(self.model.rows)[[0, 2]].sum().backward()
        self.manager.step()
        self.manager.freeze("rows", index=[3])
        self.snapshot, self.saved = self.manager.snapshot(), self.manager.state_dict()
        self.step()
        self.new, self.values = nn.Parameter(torch.ones(4, 3)), torch.ones(2, 3)

    def step(self):
        give_gradients([p for group in self.manager.groups for p in group.params], seed=0)
        self.manager.step()
        self.manager.zero_grad()

    def swap_and_sync(self):
        self.model["a"] = self.new
        self.manager.sync(keep_state=True)

    def observe(self):
        params = [*self.model.values(), self.new]
        return copy.deepcopy([(p.detach(), self.manager.state.get(p, {})) for p in params])


VERBS = {
    "add": lambda run: run.manager.add(run.new, lr=0.1),
    "remove": lambda run: run.manager.remove("a"),
    "replace": lambda run: run.manager.replace(run.model.a, run.new, keep_state=True),
    "survivors": lambda run: run.manager.replace(run.model.rows, run.new, survivors=[2, 1]),
    "move": lambda run: run.manager.move(["a", "large"], group="other", eps=0.1),
    "sync": Run.swap_and_sync,
    "freeze": lambda run: run.manager.freeze(["a", "rows"], index=(0, [1]), state="drop"),
    "freeze_except": lambda run: run.manager.freeze_except("a", index=[0]),
    "thaw": lambda run: run.manager.thaw("rows", index=(3, 0)),
    "reset": lambda run: run.manager.reset_state(["a", "large"]),
    "reset region": lambda run: run.manager.reset_state(["a", "rows"], index=(0, [1])),
    "grow": lambda run: run.manager.grow("rows", run.values),
    "prune": lambda run: run.manager.prune(["a", "rows"], [3, 0]),
    "snapshot": lambda run: run.manager.snapshot(),
    "restore": lambda run: run.manager.restore(run.snapshot),
    "save": lambda run: run.manager.state_dict(),
    "load": lambda run: run.manager.load_state_dict(run.saved),
    "compact": lambda run: run.manager.compact(),
    "unwrap": lambda run: run.manager.unwrap(force=True),
}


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
