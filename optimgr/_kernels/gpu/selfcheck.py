"""A kernel's first run, on a small sample whose right result stock torch works out on the CPU.

All of the sample's memory is compared, so a write beside a span shows too.
"""

import itertools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import optim

from optimgr._kernels import tables
from optimgr._kernels.gpu.regions import STRETCH
from optimgr._kernels.tables import Backend, Lane, Options, Rows, Touch, Transfer
from optimgr._native.optimizers import step_without_hooks
from optimgr._optimizers.rule import Rule

# Start and length: whole blocks with a tail of whole vectors, then nothing aligned at all.
_SPANS = ((0, 2056), (2065, 283), (2352, 12))
_STEPS = (2, 900, 1)  # On either side of where the bias correction changes its formula, and fresh.
_SIZE = 2368
_SHAPE = (len(_STEPS) + 1, 8)  # Of a tensor with regions.
_SCALAR = 0.25
_PLAIN = {"foreach": False, "etas": (0.5, 1.25)}  # Rprop rounds its etas to the dtype.


class MismatchError(Exception):
    """A kernel ran, and its result is not torch's."""


class _Sample:
    """For each of two groups: values, gradients and three planes, and what they should become."""

    def __init__(self, rule: Rule, lane: Lane) -> None:
        assert rule.kernel is not None
        sample = np.random.default_rng(0).uniform(0.5, 1, (2, tables.COUNT, _SIZE))
        sample[:, tables.STATE] += 1  # A mean's square stays below the first plane.
        before = torch.from_numpy(sample).to(lane.dtype)
        self.expected = before.to(torch.float32, copy=True)
        self.memory, self._rule = before.to(lane.device, copy=True), rule
        self._groups = [{"lr": 0.5}, {"lr": 0.25, **rule.kernel.everything_on}]
        self._used: dict[int, Any] = {}

    @property
    def options(self) -> Options:
        return self._rule.read(self._used).options

    def used(self, group: int) -> Any:
        return self._used[group].options

    def start_afresh(self, group: int, where: slice) -> None:
        """As a region's planes are before its first step. A kernel sets those that start late."""
        for row, plane in enumerate(self._rule.planes, tables.STATE):
            if not plane.starts_late:
                self.memory[group, row, where] = self.expected[group, row, where] = 0

    def expect(self, group: int, where: slice, step: int, *, times: int = 1) -> list[float]:
        """Have torch take step number `step`, on `times` the gradient. Returns the scalars."""
        rule, (value, grad, *planes) = self._rule, self.expected[group, :, where]
        value.grad = (grad * times).to_sparse() if rule.by_rows else grad * times
        options = {"params": [value], **_PLAIN, **self._groups[group]}
        optimizer = getattr(optim, rule.name)([options])
        held = {plane.key: values for plane, values in zip(rule.planes, planes, strict=False)}
        numbers = {"step": step - 1.0, **dict.fromkeys(rule.scalar_keys, _SCALAR)}
        counts = {key: rule.new_count(n, {}, value.device) for key, n in numbers.items()}
        if step > 1:
            optimizer.state[value] = counts | held
        step_without_hooks(optimizer)
        for key in held.keys() & (state := optimizer.state[value]).keys():
            held[key].copy_(state[key])
        self._used[group] = SimpleNamespace(options=options)
        return [float(state[key]) for key in rule.scalar_keys]

    def compare(self, scalars: Any, expected: Any) -> None:
        dtype, found = self.memory.dtype, self.memory.cpu().float()
        tolerance = max(torch.finfo(dtype).eps, 4e-6)
        is_close = torch.allclose(found, self.expected, rtol=tolerance, atol=4e-6)
        if not (is_close and np.allclose(scalars, expected, rtol=4e-6)):
            raise MismatchError(f"its {self._rule.name} step in {dtype} disagrees with torch")


@torch.inference_mode(False)
def check_spans(backend: Backend, rule: Rule, lane: Lane) -> None:
    sample, scalars = _Sample(rule, lane), []
    spans = np.zeros((tables.FIELDS, 2 * len(_SPANS)), np.int64)
    spans.view(np.float64)[tables.SCALARS :] = _SCALAR
    cases = itertools.product(range(2), zip(_SPANS, _STEPS, strict=True))
    for span, (group, ((start, count), step)) in zip(spans.T, cases, strict=True):
        scalars.append(sample.expect(group, slice(start, start + count), step))
        needed = rule.needed(sample.used(group)) << tables.STATE | 0b11
        for row, values in enumerate(sample.memory[group]):
            span[row] = values[start:].data_ptr() * (needed >> row & 1)
        span[tables.COUNT : tables.WIDE] = count, group, step, step == 1
    backend.plan_spans(spans, sample.options, lane)()
    sample.compare(spans.view(np.float64)[tables.SCALARS :][: len(rule.scalars)].T, scalars)


@torch.inference_mode(False)
def check_regions(backend: Backend, rule: Rule, lane: Lane) -> None:
    """A long repeat in an index, and a window that is not aligned. The last row is frozen."""
    sample, touches, expected, device = _Sample(rule, lane), [], [], lane.device
    index, width = torch.tensor([1, 3, *[0] * (STRETCH.value + 1), 2], device=device), _SHAPE[1]
    frozen = torch.tensor([False, False, False, True], device=device)
    for group in range(2):
        ages = torch.tensor([*(step - 1 for step in _STEPS), 7], dtype=torch.int32, device=device)
        for row, step in enumerate(_STEPS):
            where = slice(group + row * width, group + (row + 1) * width)
            if step == 1:
                sample.start_afresh(group, where)
            scalars = sample.expect(group, where, step, times=1 + (group == row == 0))
            expected.append([step if rule.counts_steps else 1, *scalars])
        tensor, grad, *planes = sample.memory[group, :, group:][:, : math.prod(_SHAPE)].unflatten(
            1, _SHAPE
        )
        grids = [ages, *(ages.float().fill_(_SCALAR) for _ in rule.scalars)]
        (values := grad[index])[3:-2] = 0  # The repeated row's first and last are left.
        region = (None, [(range(4),)], [grad]) if group else (Rows(index, 1), (), [values])
        rest: Any = *region, None, None, frozen, group, planes[: len(rule.planes)], grids
        touches.append(Touch(tensor, 1, *rest))
    backend.plan_regions(touches, sample.options, lane)()
    clocks = torch.cat([torch.stack(list(touch.grids), 1)[:-1] for touch in touches])
    sample.compare(clocks.tolist(), expected)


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
