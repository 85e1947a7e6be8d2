"""The check that the manager computed what stock torch computes, and the right answers."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from optimgr._bench.optimizers import fit_gradient, stock
from optimgr._bench.settings import Settings, parameters

Touch = tuple[list[int], Tensor]  # The rows that get a gradient in one step, and those gradients.


class Restart(NamedTuple):
    """Rows that lose their state between two steps, and their new values if they get any."""

    rows: list[int]
    values: Tensor | None = None


class MismatchError(Exception):
    """The manager's values differ from stock torch's by more than rounding."""


class Comparison(NamedTuple):
    against: str
    actual: Tensor
    expected: Tensor
    tolerance: float | None = None  # Where it is not the usual one.


@attrs.frozen
class Agreement:
    """The difference that came nearest its limit, relative to the value where that is above 1."""

    against: tuple[str, ...]
    difference: float
    tolerance: float


def usual_tolerance(settings: Settings) -> float:
    """How far rounding in float32 leaves two right results apart, after a step in each round.

    An update rounds a value twice (decay, then step), each time by up to half an epsilon, on each
    side. Both sides are fed the same gradients, so these errors add up and do not multiply. A
    workload takes up to two steps outside its rounds.
    """
    return 2 * torch.finfo(torch.float32).eps * (settings.rounds + 2)


def verify(settings: Settings, comparisons: Iterable[Comparison]) -> Agreement:
    """Raise `MismatchError` unless each element is as near as rounding leaves two right results."""
    names, found = dict[str, None](), list[tuple[float, float]]()
    for against, actual, expected, tolerance in comparisons:
        allowed = tolerance or usual_tolerance(settings)
        difference = 0.0 if actual.shape == expected.shape else inf
        if actual.numel() and not difference:
            error = (actual.detach() - expected.detach()).abs_()
            difference = float(error.div_(expected.detach().abs().clamp_(min=1)).max())
        if not difference <= allowed:  # Written so that NaN fails.
            raise MismatchError(
                f"the manager's values differ from {against} by {difference:.1e}, "
                f"where rounding explains {allowed:.1e}"
            )
        names[against] = None
        found.append((difference, allowed))
    return Agreement(tuple(names), *max(found, key=lambda pair: pair[0] / pair[1]))


@torch.no_grad()
def as_stored(against: str, start: Tensor, actual: Tensor, expected: Tensor) -> list[Comparison]:
    """Comparisons for values of any dtype, which have trained from `start`.

    In bfloat16 a last bit is nearly a whole update, and now and then two right results round to
    different sides. So each element may be a few bits off, and to see a small bias nonetheless,
    all of them together must be within a 512th of the way that they came.
    """
    if actual.dtype is not torch.bfloat16:
        return [Comparison(against, actual, expected)]
    expected = expected.float()
    eps, error = torch.finfo(actual.dtype).eps, (actual.float() - expected).abs().sum()
    share = error / (expected - start).abs().sum().clamp(min=eps)
    return [
        Comparison(against, actual, expected, 4 * eps),
        Comparison(against, share, torch.zeros_like(share), eps / 4),
    ]


def _widened(settings: Settings, values: Tensor) -> Tensor:
    """Kernels compute in float32. The optimizer's own code rounds after every operation."""
    return values.detach() if settings.backend == "torch" else values.detach().float()


@torch.no_grad()
def _step(optimizer: Optimizer, params: Iterable[Tensor], dtype: torch.dtype) -> None:
    """A step, with values and state then rounded to what holds them."""
    optimizer.step()
    for param in params if dtype is not torch.float32 else ():
        for held in (held for held in (param, *optimizer.state[param].values()) if held.dim()):
            held.copy_(held.to(dtype))
    optimizer.zero_grad()


def train_together(settings: Settings, start: Tensor, gradients: Iterable[Tensor]) -> Tensor:
    """`start` after one stock step on each gradient.

    The optimizers are elementwise, so this also stands for many tensors stacked into one.
    """
    optimizer = stock(settings, [param := Parameter(_widened(settings, start).clone())])
    for gradient in gradients:
        param.grad = _widened(settings, gradient)
        _step(optimizer, [param], start.dtype)
    return param.detach()


def train_apart(settings: Settings, start: Tensor, events: Iterable[Touch | Restart]) -> Tensor:
    """`start` after each row has trained as a tensor of its own, stepped only when touched."""
    optimizer = stock(settings, params := parameters(_widened(settings, start)))
    for event in events:
        chosen = [params[row] for row in event[0]]
        if isinstance(event, Restart):
            for i, param in enumerate(chosen):
                optimizer.state.pop(param, None)
                if event.values is not None:
                    param.detach().copy_(event.values[i])
        else:
            for param, gradient in zip(chosen, _widened(settings, event[1]), strict=True):
                param.backward(fit_gradient(settings, gradient))
            _step(optimizer, chosen, start.dtype)
    return torch.stack(list(params)).detach()


def sample_rows(touches: Iterable[Touch], total: int, count: int = 256) -> list[int]:
    """Rows worth checking: some touched first, some touched last, and some spread over all."""
    steps = [rows[:count] for rows, _ in touches]
    return sorted({*steps[0], *steps[-1], *range(0, total, max(1, total // count))})


def summed(sample: Tensor, rows: Tensor, gradients: Tensor) -> Touch:
    """As `within`, for one step and a sorted `sample`. A repeated row is summed, in float32."""
    hits = torch.isin(rows, sample)
    places, owners = torch.searchsorted(sample, rows[hits]).unique(return_inverse=True)
    sums = torch.zeros(len(places), *gradients.shape[1:], device=gradients.device)
    return places.tolist(), sums.index_add_(0, owners, gradients[hits].float()).to(gradients.dtype)


def within(sample: list[int], touches: Iterable[Touch]) -> Iterator[Touch]:
    """`touches` as the rows in `sample` see them, numbered by their place in it."""
    place = {row: i for i, row in enumerate(sample)}
    for rows, gradients in touches:
        hits = [i for i, row in enumerate(rows) if row in place]
        yield [place[rows[i]] for i in hits], gradients[hits]
