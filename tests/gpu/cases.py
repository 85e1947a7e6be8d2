"""Optimizers, options and set-ups that the tests of the Triton backend share."""

from contextlib import contextmanager

import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.oracle import assert_same, make_params, twins_of

# Each list has every option on and off. Its entries become the groups of one optimizer.
OPTIONS = {
    optim.SGD: [
        {},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True, "maximize": True},
    ],
    optim.Adam: [
        {},
        {"betas": (0.3, 0.5), "amsgrad": True, "weight_decay": 0.1},
        {"betas": (0.0, 0.0), "eps": 0.1, "maximize": True},
    ],
    optim.AdamW: [{}, {"amsgrad": True, "weight_decay": 0.5, "maximize": True}],
    optim.Adagrad: [{}, {"lr_decay": 0.2, "weight_decay": 0.1, "eps": 0.1, "maximize": True}],
    optim.RMSprop: [
        {},
        {"momentum": 0.9, "weight_decay": 0.1},
        {"centered": True, "alpha": 0.4, "eps": 0.1, "maximize": True},
        {"centered": True, "momentum": 0.5},
    ],
    optim.Adadelta: [{}, {"rho": 0.5, "eps": 0.01, "weight_decay": 0.1, "maximize": True}],
    optim.Adamax: [{}, {"betas": (0.3, 0.5), "eps": 0.1, "weight_decay": 0.1, "maximize": True}],
    optim.RAdam: [
        {"weight_decay": 0.1},
        {"betas": (0.5, 0.8), "weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    optim.NAdam: [
        {"weight_decay": 0.1, "maximize": True},
        {"momentum_decay": 0.5, "weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    optim.ASGD: [{}, {"lambd": 0.5, "alpha": 0.5, "t0": 0, "weight_decay": 0.1, "maximize": True}],
    optim.Rprop: [{}, {"etas": (0.25, 1.5), "step_sizes": (0.01, 0.04), "maximize": True}],
}


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def params_on(device, *shapes, dtype=torch.float32, seed=0):
    made = make_params(*shapes, dtype=dtype, seed=seed)
    return [nn.Parameter(param.detach().to(device)) for param in made]


def managed(optimizer, **options):
    manager = OptimizerManager(optimizer, backend="triton", **options)
    assert {share.backend for share in manager.stats().backends} == {"triton"}
    return manager


def pair(cls, params, **options):
    """A manager of `params`, and a stock optimizer of their twins, each with its parameters."""
    twins = twins_of(params)
    manager = managed(cls(params, **options), auto_compact=False)
    return (manager, params), (cls(twins, **options), twins)


def assert_alike_across_devices(manager, params, other, twins):
    def on_host(manager, param):
        state = manager.state.get(param, {}) | {"value": param}
        return {key: torch.as_tensor(value).cpu() for key, value in state.items()}

    assert_same([on_host(manager, p) for p in params], [on_host(other, p) for p in twins])


def grouped(cls, params):
    """An optimizer with a group for each of its `OPTIONS`, among which `params` are dealt out."""
    count = len(OPTIONS[cls])
    groups = [{"params": params[i::count], **options} for i, options in enumerate(OPTIONS[cls])]
    return cls(groups, lr=0.02)
