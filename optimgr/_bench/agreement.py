"""The check that the manager computed what stock torch computes."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from optimgr._bench.settings import Settings


class MismatchError(Exception):
    """The manager's values differ from stock torch's by more than rounding."""


@attrs.frozen(eq=False)
class Comparison:
    against: str
    actual: Tensor
    expected: Tensor


@attrs.frozen
class Agreement:
    """The largest difference found, relative to the value where that is above 1."""

    against: tuple[str, ...]
    difference: float
    tolerance: float


def tolerance(settings: Settings) -> float:
    """The most that rounding can part two right implementations.

    An update rounds a value twice (decay, then step), each time by up to half an epsilon, on each
    side. Both sides are fed the same gradients, so these errors add up and do not multiply. A
    workload takes up to two steps outside its rounds.
    """
    return 2 * torch.finfo(torch.float32).eps * (settings.rounds + 2)


def verify(settings: Settings, comparisons: Iterable[Comparison]) -> Agreement:
    """Raise `MismatchError` unless every element of every comparison is within the tolerance."""
    allowed = tolerance(settings)
    differences: dict[str, float] = {}
    for comparison in comparisons:
        against, difference = comparison.against, _difference(comparison)
        if not difference <= allowed:  # Written so that NaN fails.
            raise MismatchError(
                f"the manager's values differ from {against} by {difference:.1e}, "
                f"where rounding explains {allowed:.1e}"
            )
        differences[against] = max(difference, differences.get(against, 0.0))
    return Agreement(tuple(differences), max(differences.values()), allowed)


@torch.no_grad()
def _difference(comparison: Comparison) -> float:
    actual, expected = comparison.actual, comparison.expected
    if actual.shape != expected.shape:
        return float("inf")
    if not actual.numel():
        return 0.0
    return float((actual - expected).abs_().div_(expected.abs().clamp_(min=1)).max())
