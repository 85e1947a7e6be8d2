"""A kernel's first run, on a small sample whose right result stock torch works out on the CPU.

All of the sample's memory is compared, so a write beside a span shows too.
"""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, optim

from optimgr._kernels import tables
from optimgr._kernels.tables import Backend, Lane, Transfer
from optimgr._native.optimizers import step_without_hooks


class MismatchError(Exception):
    """A kernel ran, and its result is not torch's."""


@attrs.frozen
class _Stock:
    cls: Any
    planes: tuple[str, ...]
    everything_on: dict[str, Any]


_STOCK = {
    tables.SGD: _Stock(optim.SGD, ("momentum_buffer",), {"momentum": 0.9, "nesterov": True}),
    tables.ADAM: _Stock(
        optim.Adam,
        ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
        {"amsgrad": True, "decoupled_weight_decay": True},
    ),
    tables.ADAGRAD: _Stock(optim.Adagrad, ("sum",), {"lr_decay": 0.1}),
    tables.RMSPROP: _Stock(
        optim.RMSprop,
        ("square_avg", "momentum_buffer", "grad_avg"),
        {"momentum": 0.9, "centered": True},
    ),
}
# Start and length: whole blocks with a tail of whole vectors, then nothing aligned at all.
_SPANS = ((0, 2056), (2065, 283))
_LENGTH = 2368
_STEPS = (2, 900)  # On either side of where the bias correction changes its formula.


@torch.inference_mode(False)
def check_step(backend: Backend, rule: np.dtype[Any], lane: Lane, clocked: bool) -> None:
    stock = _STOCK[rule]
    # By group, then: values, gradients, three planes. A mean's square stays below the first plane.
    sample = np.random.default_rng(0).uniform(0.5, 1, (2, tables.COUNT, _LENGTH))
    sample[:, tables.STATE] += 1
    before = torch.from_numpy(sample).to(lane.dtype)
    expected, memory = before.to(torch.float32, copy=True), before.to(lane.device, copy=True)
    clocks = torch.tensor(_STEPS, dtype=torch.int32, device=lane.device)

    options = np.zeros(2, rule)
    spans = np.zeros((tables.FIELDS, 2, len(_SPANS)), np.int64)
    everything = {"weight_decay": 0.3, "maximize": True, **stock.everything_on}
    for group, given in enumerate(({"lr": 0.5}, {"lr": 0.25, **everything})):
        rows = tables.STATE + len(stock.planes)
        for index, (start, count) in enumerate(_SPANS):
            span = spans[:, group, index]
            span[:rows] = [row[start:].data_ptr() for row in memory[group, :rows]]
            span[[tables.COUNT, tables.GROUP, tables.STEP]] = count, group, _STEPS[index]
            span[[tables.CLOCK, tables.REPEAT]] = clocks.data_ptr(), count // 2 + 1
            halves = expected[group, :, start : start + count].split(count // 2 + 1, dim=1)
            for half, tick in zip(halves, _STEPS, strict=True):
                used = _step_stock(stock, given, half, tick if clocked else _STEPS[index])
                options[group] = tuple(used[name] for name in rule.names or ())
    for table in (spans[:, 0], spans[:, 1]) if clocked else (spans.reshape(tables.FIELDS, -1),):
        backend.step(table, options, lane, clocked=clocked)

    tolerance = max(torch.finfo(lane.dtype).eps, 4e-6)
    if not torch.allclose(memory.cpu().float(), expected, rtol=tolerance, atol=4e-6):
        raise MismatchError(f"its {stock.cls.__name__} step in {lane.dtype} disagrees with torch")


def check_copy(backend: Backend, device: torch.device) -> None:
    source = torch.from_numpy(np.random.default_rng(0).integers(1, 256, 12_000, np.uint8))
    writes, reads, sizes = np.array([[16, 9003], [2048, 7], [8240, 61]])
    expected, target = torch.zeros_like(source), torch.zeros_like(source, device=device)
    for write, read, size in zip(writes, reads, sizes, strict=True):
        expected[write : write + size] = source[read : read + size]
    sources = [source.to(device)]
    backend.copy(Transfer(target, writes, sources, 0 * sizes, reads, sizes))
    if not torch.equal(target.cpu(), expected):
        raise MismatchError("its copy disagrees with torch")


def _step_stock(stock: _Stock, given: dict[str, Any], rows: Tensor, step: int) -> dict[str, Any]:
    """Take step number `step` on `rows` in place, and return the options by a rule's names."""
    value, grad, *planes = rows
    value.grad = grad.clone()
    optimizer = stock.cls([value], foreach=False, **given)
    state = dict(zip(stock.planes, planes, strict=False))
    optimizer.state[value] = {"step": torch.tensor(step - 1.0, device="cpu"), **state}
    step_without_hooks(optimizer)
    beta1, beta2 = optimizer.defaults.get("betas", (0, 0))
    return {**optimizer.defaults, "beta1": beta1, "beta2": beta2}
