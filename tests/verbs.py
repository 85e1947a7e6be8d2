"""A manager with state of every form, and one call of each verb on it."""

import copy

import torch
from torch import nn

from optimgr import OptimizerManager, part
from tests.oracle import give_gradients


class Run:
    """Packed state, a large tensor, clocks by row, a frozen region and holes."""

    def __init__(self, cls, backend="auto"):
        torch.manual_seed(0)
        shapes = {"a": (4, 3), "b": (4, 3), "rows": (4, 3), "large": (140_000,), "gone": (99,)}
        self.model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
        self.manager = OptimizerManager(
            cls(self.model.parameters()), self.model, auto_compact=False, backend=backend
        )
        self.step()
        self.manager.remove("gone")
        part(self.model.rows)[[0, 2]].sum().backward()
        self.manager.step()
        self.manager.freeze("rows", index=[3])
        self.snapshot, self.saved = self.manager.snapshot(), self.manager.state_dict()
        self.step()
        self.new, self.values = nn.Parameter(torch.ones(4, 3)), torch.ones(2, 3)
        self.give_gradients()
        self.tensors = [*self.model.values(), self.new]

    def give_gradients(self):
        give_gradients([p for group in self.manager.groups for p in group.params], seed=0)

    def step(self):
        self.manager.zero_grad()
        self.give_gradients()
        self.manager.step()
        self.manager.zero_grad()

    def swap_and_sync(self):
        self.model["a"] = self.new
        self.manager.sync(keep_state=True)

    def observe(self):
        params = [*self.model.values(), self.new]
        return copy.deepcopy([(p.detach(), self.manager.state.get(p, {})) for p in params])

    def picture(self):
        """A checkpoint and the values, as something that `==` compares."""
        with self.manager._guard.lock:  # So that the values are of the same moment.
            return _plain([self.manager.state_dict(), self.tensors])


def _plain(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.requires_grad, value.detach().numpy().tobytes()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if key != "issuer"}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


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
    "reserve": lambda run: run.manager.grow({"rows": run.values, "a": run.values}, reserve=True),
    "swap": lambda run: run.manager.prune(["a", "rows"], [3, 0], keep_order=False),
    "snapshot": lambda run: run.manager.snapshot(),
    "restore": lambda run: run.manager.restore(run.snapshot),
    "save": lambda run: run.manager.state_dict(),
    "load": lambda run: run.manager.load_state_dict(run.saved),
    "compact": lambda run: run.manager.compact(),
    "unwrap": lambda run: run.manager.unwrap(force=True),
}
CHANGES = {
    **{verb: call for verb, call in VERBS.items() if verb not in ("snapshot", "save", "unwrap")},
    "remove_group": lambda run: run.manager.remove_group(0),
    "freeze whole": lambda run: run.manager.freeze(["a", "large"], state="drop"),
    "step": lambda run: run.manager.step(),
}
