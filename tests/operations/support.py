"""What the tests of the verbs share: optimizers, a small network, and checks."""

import copy
import gc
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager, register_optimizer
from tests.oracle import assert_same, give_gradients

ROOT = Path(__file__).parents[2]


class OwnCode(optim.NAdam):
    """A subclass has no kernel, so its own code steps it and its state is never packed."""


register_optimizer(OwnCode, elementwise=True)

# Each has options under which zero-filled state differs from fresh state.
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.01, momentum=0.9, dampening=0.5),
    "AdamW": partial(optim.AdamW, lr=0.01),
    "Adagrad": partial(optim.Adagrad, lr=0.01, lr_decay=0.1, initial_accumulator_value=0.5),
    "RMSprop": partial(optim.RMSprop, lr=0.01, momentum=0.5),
    "NAdam": partial(optim.NAdam, lr=0.01),
    "ASGD": partial(optim.ASGD, lr=0.01, t0=2),
    "Rprop": partial(optim.Rprop, lr=0.01),
    "Adafactor": partial(optim.Adafactor, lr=0.01),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
packed_and_not = pytest.mark.parametrize(
    "make",
    [OPTIMIZERS["AdamW"], OPTIMIZERS["NAdam"], partial(OwnCode, lr=0.01)],
    ids=["AdamW", "NAdam", "own code"],
)
tracked_and_not = pytest.mark.parametrize("track", [False, True], ids=["searched", "tracked"])


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.BatchNorm1d(6))
            self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.body(x))


def batch(seed=0):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))


def managed_net(make=OPTIMIZERS["AdamW"], *, steps=2, **options):
    model = Net()
    manager = OptimizerManager(make(model.parameters()), model, **options)
    fit(model, manager, steps)
    return model, manager


def fit(model, optimizer, steps=1):
    for step in range(steps):
        model(batch(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


class Solos:
    """The oracle: a twin of each parameter, with a stock optimizer of its own."""

    def __init__(self, make, params=()):
        self.make, self.twins, self.optimizers = make, {}, {}
        self.start(params)

    def start(self, params, **options):
        for param in params:
            self.twins[param] = nn.Parameter(param.detach().clone())
            self.optimizers[param] = self.make([self.twins[param]], **options)

    def forget(self, params):
        for param in params:
            del self.twins[param], self.optimizers[param]

    def options(self, param):
        return self.optimizers[param].param_groups[0]

    def state(self, param):
        return self.optimizers[param].state.get(self.twins[param], {})

    def train(self, manager, steps=3, *, touching=None, seed=0):
        """Train those that require a gradient, then compare all."""
        params = [p for p in (self.twins if touching is None else touching) if p.requires_grad]
        for step in range(steps):
            give_gradients(params, [self.twins[p] for p in params], seed=seed + step)
            for optimizer in (manager, *map(self.optimizers.get, params)):
                optimizer.step()
                optimizer.zero_grad()
        self.check(manager)

    def check(self, manager):
        for param, twin in self.twins.items():
            assert_same(param, twin)
            assert_same(manager.state.get(param, {}), self.state(param))


def state_of(optimizer, params):
    """A copy of the values and state of `params`."""
    return [(p.detach().clone(), copy.deepcopy(optimizer.state.get(p, {}))) for p in params]


def members(optimizer):
    return [ids(group["params"]) for group in optimizer.param_groups]


def ids(tensors):
    return list(map(id, tensors))


def fingerprint(manager, model=None):
    table, params = (
        manager._team.tables[0],
        [p for group in manager.param_groups for p in group["params"]],
    )
    groups = [{k: v for k, v in g.items() if k != "params"} for g in manager.param_groups]
    return [
        members(manager),
        copy.deepcopy(groups),
        state_of(manager, params),
        [
            (
                p.requires_grad,
                manager.is_frozen(p),
                p.grad is not None and p.grad.to_dense().clone(),
            )
            for p in params
        ],
        [group.name for group in manager.groups],
        len(manager.state),
        {slot: copy.deepcopy(c.grids) for slot, c in manager._team.stores[0].all_clocks().items()},
        copy.deepcopy(table.frozen_cells),
        {slot: len(regions) for slot, regions in table.restrictions.items()},
        [copy.deepcopy(list(column.read())) for column in table.schedules._columns],
        table.schedules.lineage(),
        model and [module.training for module in model.modules()],
        model and [buffer.clone() for buffer in model.buffers()],
    ]


@contextmanager
def refused(manager, builtin=Exception, match=None, model=None):
    """The body raises an `OptimgrError` that is also `builtin`, and changes nothing."""
    before = fingerprint(manager, model)
    with pytest.raises(OptimgrError, match=match) as caught:
        yield
    assert isinstance(caught.value, builtin)
    assert_same(fingerprint(manager, model), before, exact=True)


def assert_dead(references):
    gc.collect()
    assert [reference() is None for reference in references] == [True] * len(references)


def run_python(*args, env=None):
    """Run a new interpreter in the repository's root, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *args], cwd=ROOT, env=env, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
