"""Stock torch as the oracle, and the one table of tolerances."""

import copy

import torch
from torch import nn

# (rtol, atol) for arithmetic on values of order one, over some tens of steps.
TOLERANCES = {
    torch.float64: (1e-11, 1e-13),
    torch.float32: (2e-5, 2e-6),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 8e-3),
}


def assert_same(actual, expected, *, exact=False):
    """Compare tensors, numbers or nests of them: bit for bit, or within `TOLERANCES`."""
    if isinstance(expected, dict):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same(actual[key], expected[key], exact=exact)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, exact=exact)
    elif isinstance(expected, torch.Tensor):
        rtol, atol = (0, 0) if exact else TOLERANCES.get(expected.dtype.to_real(), (0, 0))
        torch.testing.assert_close(actual.detach(), expected.detach(), rtol=rtol, atol=atol)
    else:
        assert actual == expected


def assert_trained_alike(manager, params, stock, twins, *, exact=False):
    """Values and state of `params` under `manager` equal those of `twins` under `stock`."""
    for ours, theirs in zip(params, twins, strict=True):
        assert_same(ours, theirs, exact=exact)
        assert_same(manager.state.get(ours, {}), stock.state.get(theirs, {}), exact=exact)


def make_params(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [nn.Parameter(torch.randn(shape, dtype=dtype, generator=generator)) for shape in shapes]


def twins_of(params):
    return copy.deepcopy(list(params))


def give_gradients(*param_lists, seed):
    """Give the same random gradient, through autograd, to the i-th parameter of every list."""
    generator = torch.Generator().manual_seed(seed)
    for alike in zip(*param_lists, strict=True):
        gradient = torch.randn(alike[0].shape, dtype=alike[0].dtype, generator=generator)
        for param in alike:
            if param.requires_grad:
                param.backward(gradient.to(param.device, copy=True))


def train(pairs, steps, *, seed=0):
    """Step each `(optimizer, params)` pair on the same gradients."""
    for step in range(steps):
        give_gradients(*(params for _, params in pairs), seed=seed + step)
        for optimizer, _ in pairs:
            optimizer.step()
            optimizer.zero_grad()
