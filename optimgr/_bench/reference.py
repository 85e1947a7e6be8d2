"""Right answers from stock torch, for workloads whose timed peers compute something else."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Parameter

from optimgr._bench.data import parameters
from optimgr._bench.optimizers import stock
from optimgr._bench.settings import Settings

Touch = tuple[list[int], Tensor]
"""The rows that get a gradient in one step, and those gradients. Rows may repeat."""


def train_together(settings: Settings, start: Tensor, gradients: Iterable[Tensor]) -> Tensor:
    """`start` after one stock step on each gradient.

    The optimizers are elementwise, so this also stands for many tensors stacked into one.
    """
    param = Parameter(start.detach().clone())
    optimizer = stock(settings, [param])
    for param.grad in gradients:
        optimizer.step()
    return param.detach()


def train_apart(settings: Settings, start: Tensor, touches: Iterable[Touch]) -> Tensor:
    """`start` after each row has trained as a tensor of its own, stepped only when touched."""
    params = parameters(start)
    optimizer = stock(settings, params)
    for rows, gradients in touches:
        for row, gradient in zip(rows, gradients, strict=True):
            params[row].backward(gradient.clone())
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(list(params)).detach()


def sample_rows(touches: Iterable[Touch], total: int, count: int = 256) -> list[int]:
    """Rows worth checking: some touched first, some touched last, and some spread over all."""
    steps = [rows[:count] for rows, _ in touches]
    return sorted({*steps[0], *steps[-1], *range(0, total, max(1, total // count))})


def within(sample: list[int], touches: Iterable[Touch]) -> Iterator[Touch]:
    """`touches` as the rows in `sample` see them, numbered by their place in it."""
    place = {row: i for i, row in enumerate(sample)}
    for rows, gradients in touches:
        hits = [i for i, row in enumerate(rows) if row in place]
        yield [place[rows[i]] for i in hits], gradients[hits]
