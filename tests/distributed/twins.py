"""A distributed model beside one that sees every rank's data, for use on each rank."""

import contextlib
import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from optimgr import OptimizerManager
from tests.oracle import assert_same


def randn(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def linear(inputs=4, outputs=4, *, seed):
    layer = nn.Linear(inputs, outputs, dtype=torch.float64)
    layer.load_state_dict(
        {"weight": randn(outputs, inputs, seed=seed) / 2, "bias": randn(outputs, seed=seed + 50)}
    )
    return layer


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        for seed, name in enumerate("abc"):
            self.add_module(name, linear(seed=seed))

    def forward(self, rank, step, skip=()):
        x = randn(3, 4, seed=1000 * rank + step)
        for name, layer in self.named_children():
            x = x if name in skip else layer(x.to(self.a.weight.dtype)).tanh()
        return x.square().mean()


def shard(module, **options):
    options.setdefault("mesh", init_device_mesh("cpu", (dist.get_world_size(),)))
    for child in module.children():
        fully_shard(child, **options)
    return fully_shard(module, **options)


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def assert_equal_on_all_ranks(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, copy.deepcopy(value))
    for theirs in everyone:
        assert_same(theirs, everyone[0], exact=True)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05)


class Twins:
    """`module` is called with a rank and a step, from which it makes its own data."""

    def __init__(self, module=None, *, wrap=DistributedDataParallel, make=adamw, **options):
        self.module = Chain() if module is None else module
        self.twin = copy.deepcopy(self.module)
        self.wrapper = wrap(self.module)
        self.manager = OptimizerManager(make(self.module.parameters()), self.wrapper, **options)
        self.alone = OptimizerManager(make(self.twin.parameters()), self.twin, backend="torch")
        self.rank, self.size, self.passes = dist.get_rank(), dist.get_world_size(), 0

    def both(self, action):
        """`action(manager, module, seed)`, where the seed is the rank, and 0 for the twin."""
        action(self.manager, self.module, self.rank)
        with warnings.catch_warnings(action="ignore"):
            action(self.alone, self.twin, 0)

    def call(self, verb, *args, **kwargs):
        self.both(lambda manager, *_: getattr(manager, verb)(*args, **kwargs))
        self.check()

    def backward(self, *, sync=True, each=lambda rank: {}):
        with contextlib.nullcontext() if sync else self.wrapper.no_sync():
            self.wrapper(self.rank, self.passes, **each(self.rank)).backward()
        for rank in range(self.size):
            (self.twin(rank, self.passes, **each(rank)) / self.size).backward()
        self.passes += 1

    def step(self):
        for manager in (self.manager, self.alone):
            manager.step()
            manager.zero_grad()
        self.check()

    def train(self, steps=2, **options):
        for _ in range(steps):
            self.backward(**options)
            self.step()

    def check(self):
        ours, theirs = _contents(self.manager, self.module), _contents(self.alone, self.twin)
        assert_equal_on_all_ranks(ours)
        assert_same(ours, theirs)


def _contents(manager, module):
    managed = [p for group in manager.groups for p in group.params]
    return {
        "model": whole(dict(module.state_dict())),
        "managed": [(whole(p.detach()), whole(manager.state.get(p, {}))) for p in managed],
    }
