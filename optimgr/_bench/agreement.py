"""The check that the manager computed what stock torch computes, and the right answers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter

from optimgr._bench.optimizers import stock
from optimgr._bench.settings import Settings, parameters

Touch = tuple[list[int], Tensor]  # The rows that get a gradient in one step, and those gradients.


class MismatchError(Exception):
    """The manager's values differ from stock torch's by more than rounding."""


class Comparison(NamedTuple):
    against: str
    actual: Tensor
    expected: Tensor


@attrs.frozen
class Agreement:
    """The largest difference found, relative to the value where that is above 1."""

    against: tuple[str, ...]
    difference: float
    tolerance: float


def verify(settings: Settings, comparisons: Iterable[Comparison]) -> Agreement:
    """Raise `MismatchError` unless each element is as near as rounding leaves two right results.

    An update rounds a value twice (decay, then step), each time by up to half an epsilon, on each
    side. Both sides are fed the same gradients, so these errors add up and do not multiply. A
    workload takes up to two steps outside its rounds.
    """
    allowed, worst = 2 * torch.finfo(torch.float32).eps * (settings.rounds + 2), dict[str, float]()
    for against, actual, expected in comparisons:
        difference = 0.0 if actual.shape == expected.shape else float("inf")
        if actual.numel() and not difference:
            error = (actual.detach() - expected.detach()).abs_()
            difference = float(error.div_(expected.detach().abs().clamp_(min=1)).max())
        if not difference <= allowed:  # Written so that NaN fails.
            raise MismatchError(
                f"the manager's values differ from {against} by {difference:.1e}, "
                f"where rounding explains {allowed:.1e}"
            )
        worst[against] = max(difference, worst.get(against, 0.0))
    return Agreement(tuple(worst), max(worst.values()), allowed)


def train_together(settings: Settings, start: Tensor, gradients: Iterable[Tensor]) -> Tensor:
    """`start` after one stock step on each gradient.

    The optimizers are elementwise, so this also stands for many tensors stacked into one.
    """
    optimizer = stock(settings, [param := Parameter(start.detach().clone())])
    for param.grad in gradients:
        optimizer.step()
    return param.detach()


def train_apart(settings: Settings, start: Tensor, touches: Iterable[Touch]) -> Tensor:
    """`start` after each row has trained as a tensor of its own, stepped only when touched."""
    optimizer = stock(settings, params := parameters(start))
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
