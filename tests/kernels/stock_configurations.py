"""Run every CPU configuration in torch's `optim_db` through a manager, and print the failures.

Importing `optim_db` changes global settings, so this runs as a process of its own.
"""

import copy
import itertools
import json
import traceback

import torch
from torch.testing._internal.common_optimizers import optim_db

from optimgr import OptimizerManager
from tests.kernels.only import kernels_only
from tests.oracle import assert_trained_alike, make_params, twins_of


def train(info, optimizer, params):
    for step in range(8):

        def closure(step=step):
            optimizer.zero_grad()
            used = params if info.step_requires_closure or step % 3 != 1 else params[:-1]
            loss = sum(((p - 3).abs() ** 2).mean() * (1 + step % 2) for p in used)
            if info.step_requires_closure and optimizer.defaults.get("maximize"):
                loss = -loss  # A line search would follow it to infinity.
            loss.backward()
            for param in used if info.only_supports_sparse_grads else ():
                param.grad = param.grad.to_sparse(1)
            return loss

        if info.step_requires_closure or step % 2:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def check(info, kwargs, dtype, backend):
    params = make_params((4, 3), (2, 9), (5, 5), dtype=dtype)
    twins = twins_of(params)
    manager = OptimizerManager(info.optim_cls(params, **copy.deepcopy(kwargs)), backend=backend)
    stock = info.optim_cls(twins, **copy.deepcopy(kwargs))
    train(info, stock, twins)
    shares = {share.backend for share in manager.stats().backends}
    assert "failed" not in str(manager.stats()), manager.stats()
    with kernels_only(shares == {"numba"}):
        train(info, manager, params)
    assert_trained_alike(manager, params, stock, twins, exact=backend == "torch")


def variants(info):
    """Options and a dtype: torch's default code, its other implementations, and complex values."""
    flags = [impl for impl in info.supported_impls if impl == "foreach"]
    flags += ["fused"] * ("fused" in info.supported_impls and "cpu" in info.supports_fused_on)
    for case in info.optim_inputs_func(device="cpu", dtype=torch.float32):
        yield case.kwargs, torch.float32
        if info.supports_complex:
            yield case.kwargs, torch.complex64
        if not any(isinstance(v, torch.Tensor | tuple) for v in case.kwargs.values()):
            yield from (({**case.kwargs, flag: True}, torch.float32) for flag in flags)


def main():
    torch.set_num_threads(1)
    ran, failures = 0, {"torch": [], "auto": []}
    for info, backend in itertools.product(optim_db, failures):
        for kwargs, dtype in variants(info):
            ran += 1
            try:
                check(info, kwargs, dtype, backend)
            except Exception:
                what = f"{info.optim_cls.__name__}({kwargs}) in {dtype}"
                failures[backend].append(f"{what}\n{traceback.format_exc(limit=-1)}")
    print(json.dumps({"ran": ran, **failures}))


if __name__ == "__main__":
    main()
