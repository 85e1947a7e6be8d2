"""A kernel's first run, on a small sample whose right result stock torch works out on the CPU.

All of the sample's memory is compared, so a write beside a span shows too.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from optimgr._kernels import tables
from optimgr._kernels.tables import Backend, Lane, Transfer
from optimgr._native.optimizers import step_without_hooks
from optimgr._optimizers.rule import Rule

# Start and length: whole blocks with a tail of whole vectors, then nothing aligned at all.
_SPANS = ((0, 2056), (2065, 283))
_LENGTH = 2368
_STEPS = (2, 900)  # On either side of where the bias correction changes its formula.


class MismatchError(Exception):
    """A kernel ran, and its result is not torch's."""


@torch.inference_mode(False)
def check_step(backend: Backend, rule: Rule, lane: Lane, clocked: bool) -> None:
    assert rule.kernel is not None
    # By group, then: values, gradients, three planes. A mean's square stays below the first plane.
    sample = np.random.default_rng(0).uniform(0.5, 1, (2, tables.COUNT, _LENGTH))
    sample[:, tables.STATE] += 1
    before = torch.from_numpy(sample).to(lane.dtype)
    expected, memory = before.to(torch.float32, copy=True), before.to(lane.device, copy=True)
    clocks = torch.tensor(_STEPS, dtype=torch.int32, device=lane.device)

    groups = {}
    spans = np.zeros((tables.FIELDS, 2, len(_SPANS)), np.int64)
    for group, given in enumerate(({"lr": 0.5}, {"lr": 0.25, **rule.kernel.everything_on})):
        rows = tables.STATE + len(rule.planes)
        for index, (start, count) in enumerate(_SPANS):
            span = spans[:, group, index]
            span[:rows] = [row[start:].data_ptr() for row in memory[group, :rows]]
            span[[tables.COUNT, tables.GROUP, tables.STEP]] = count, group, _STEPS[index]
            span[[tables.CLOCK, tables.REPEAT]] = clocks.data_ptr(), count // 2 + 1
            halves = expected[group, :, start : start + count].split(count // 2 + 1, dim=1)
            for half, tick in zip(halves, _STEPS, strict=True):
                used = _step_stock(rule, given, half, tick if clocked else _STEPS[index])
                groups[group] = SimpleNamespace(options=used)
    for table in (spans[:, 0], spans[:, 1]) if clocked else (spans.reshape(tables.FIELDS, -1),):
        backend.step(table, rule.read(groups)[0], lane, clocked=clocked)

    tolerance = max(torch.finfo(lane.dtype).eps, 4e-6)
    if not torch.allclose(memory.cpu().float(), expected, rtol=tolerance, atol=4e-6):
        raise MismatchError(f"its {rule.name} step in {lane.dtype} disagrees with torch")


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


def _step_stock(rule: Rule, given: dict[str, Any], rows: Tensor, step: int) -> dict[str, Any]:
    """Take step number `step` on `rows` in place, and return the group."""
    value, grad, *planes = rows
    value.grad, group = grad.clone(), {"params": [value], **given}
    optimizer = getattr(optim, rule.name)([group], foreach=False)
    state = {plane.key: values for plane, values in zip(rule.planes, planes, strict=False)}
    optimizer.state[value] = {"step": torch.tensor(step - 1.0, device="cpu"), **state}
    step_without_hooks(optimizer)
    return group
