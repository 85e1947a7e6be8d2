"""The update rules, in float32.

A rule takes its group's constants `o`, the step count (one, or one per element) and blocks of
values, gradients and three state planes. It returns the new values and planes. A plane that an
option switches off comes back as it was.

Triton's `/` and `sqrt` are approximations, so the rules use the correctly rounded ones.
"""

import triton
import triton.language as tl
from triton.language import tensor

from optimgr._kernels import tables
from optimgr._kernels.gpu.constants import (
    ALPHA,
    AMSGRAD,
    BETA1,
    BETA2,
    CENTERED,
    DECAY,
    EPS,
    LOG1,
    LOG2,
    LR,
    LR_DECAY,
    MOMENTUM,
    NESTEROV,
    REST,
    REST1,
    REST2,
    SHARE,
    SHRINK,
    SIGN,
)


@triton.jit
def _gradient(o: tensor, grad: tensor, value: tensor) -> tensor:
    signed, decay = tl.load(o + SIGN) * grad, tl.load(o + DECAY)
    return tl.where(decay != 0, signed + decay * value, signed)


@triton.jit
def _lerp(start: tensor, end: tensor, weight: tensor, rest: tensor) -> tensor:
    """Measured from the nearer end, as in torch, so that a weight of 1 gives exactly `end`."""
    near, slope = tl.where(weight < rest, start, end), tl.where(weight < rest, weight, -rest)
    return near + slope * (end - start)


@triton.jit
def _correction(log_beta: tensor, step: tensor) -> tensor:
    """`1 - beta ** step`. Where the subtraction would cancel, a series keeps every digit."""
    x = log_beta * step
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * series))
    return tl.where(x > -0.5, -x * series, 1 - tl.exp(x))


@triton.jit
def _sgd(
    o: tensor, step: tensor, value: tensor, grad: tensor, velocity: tensor, s1: tensor, s2: tensor
) -> tensor:
    momentum = tl.load(o + MOMENTUM)
    grad = _gradient(o, grad, value)
    moved = tl.where(step == 1, grad, velocity * momentum + tl.load(o + SHARE) * grad)
    change = tl.where(tl.load(o + NESTEROV) != 0, grad + momentum * moved, moved)
    change = tl.where(momentum != 0, change, grad)
    return value - tl.load(o + LR) * change, tl.where(momentum != 0, moved, velocity), s1, s2


@triton.jit
def _adam(
    o: tensor, step: tensor, value: tensor, grad: tensor, mean: tensor, square: tensor, peak: tensor
) -> tensor:
    a = tl.div_rn(tl.load(o + LR), _correction(tl.load(o + LOG1), step))
    b = tl.div_rn(1.0, tl.sqrt_rn(_correction(tl.load(o + LOG2), step)))
    amsgrad = tl.load(o + AMSGRAD) != 0
    grad = _gradient(o, grad, value)
    mean = _lerp(mean, grad, tl.load(o + REST1), tl.load(o + BETA1))
    square = square * tl.load(o + BETA2) + tl.load(o + REST2) * grad * grad
    v = tl.where(amsgrad, tl.where(peak > square, peak, square), square)
    change = tl.div_rn(a * mean, tl.sqrt_rn(v) * b + tl.load(o + EPS))
    return value * tl.load(o + SHRINK) - change, mean, square, tl.where(amsgrad, v, peak)


@triton.jit
def _adagrad(
    o: tensor, step: tensor, value: tensor, grad: tensor, total: tensor, s1: tensor, s2: tensor
) -> tensor:
    a = tl.div_rn(tl.load(o + LR), 1 + (step - 1) * tl.load(o + LR_DECAY))
    grad = _gradient(o, grad, value)
    total += grad * grad
    return value - tl.div_rn(a * grad, tl.sqrt_rn(total) + tl.load(o + EPS)), total, s1, s2


@triton.jit
def _rmsprop(
    o: tensor,
    step: tensor,
    value: tensor,
    grad: tensor,
    square: tensor,
    velocity: tensor,
    mean: tensor,
) -> tensor:
    alpha, rest = tl.load(o + ALPHA), tl.load(o + REST)
    momentum, centered = tl.load(o + MOMENTUM), tl.load(o + CENTERED) != 0
    grad = _gradient(o, grad, value)
    square = square * alpha + rest * grad * grad
    mean = tl.where(centered, _lerp(mean, grad, rest, alpha), mean)
    v = tl.where(centered, square - mean * mean, square)
    change = tl.div_rn(grad, tl.sqrt_rn(v) + tl.load(o + EPS))
    velocity = tl.where(momentum != 0, velocity * momentum + change, velocity)
    change = tl.where(momentum != 0, velocity, change)
    return value - tl.load(o + LR) * change, square, velocity, mean


RULES = {tables.SGD: _sgd, tables.ADAM: _adam, tables.ADAGRAD: _adagrad, tables.RMSPROP: _rmsprop}
