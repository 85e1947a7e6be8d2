"""The arithmetic of each optimizer in float32, once, for every shape of kernel.

A rule takes one group's constants `o`, a clock (the step count and two scalars, each one number or
one per element) and blocks of values, gradients and three state planes. It returns the new values
and planes. A plane that an option switches off comes back as it was.

Triton's `/` and `sqrt` are approximations, so the rules use the correctly rounded ones.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from optimgr._kernels.gpu.constants import (
    BETA1,
    BETA2,
    DECAY,
    EPS,
    FLAG,
    LOG1,
    LOG2,
    LR,
    MOMENTUM,
    OWN,
    REST1,
    REST2,
    SHRINK,
    SIGN,
)
from optimgr._optimizers import known

T: TypeAlias = tl.tensor


@triton.jit
def _gradient(o: T, grad: T, value: T) -> T:
    signed, decay = tl.load(o + SIGN) * grad, tl.load(o + DECAY)
    return tl.where(decay != 0, signed + decay * value, signed)


@triton.jit
def _lerp(start: T, end: T, weight: T, rest: T) -> T:
    """Measured from the nearer end, as in torch, so that a weight of 1 gives exactly `end`."""
    near, slope = tl.where(weight < rest, start, end), tl.where(weight < rest, weight, -rest)
    return near + slope * (end - start)


@triton.jit
def _mean(o: T, mean: T, grad: T) -> T:
    return _lerp(mean, grad, tl.load(o + REST1), tl.load(o + BETA1))


@triton.jit
def _mean_square(o: T, square: T, new: T) -> T:
    return square * tl.load(o + BETA2) + tl.load(o + REST2) * new * new


@triton.jit
def _maximum(a: T, b: T) -> T:
    """A NaN wins, as in torch."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def _correction(log_beta: T, step: T) -> T:
    """`1 - beta ** step`. Where the subtraction would cancel, a series keeps every digit."""
    x = log_beta * step
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * series))
    return tl.where(x > -0.5, -x * series, 1 - tl.exp(x))


@triton.jit
def _rate(o: T, step: T) -> T:
    return tl.div_rn(tl.load(o + LR), _correction(tl.load(o + LOG1), step))


@triton.jit
def _spread(o: T, step: T, square: T) -> T:
    """Adam's denominator."""
    correction = tl.div_rn(1.0, tl.sqrt_rn(_correction(tl.load(o + LOG2), step)))
    return tl.sqrt_rn(square) * correction + tl.load(o + EPS)


@triton.jit
def _sgd(o: T, clock: T, value: T, grad: T, velocity: T, s1: T, s2: T) -> T:
    momentum, grad = tl.load(o + MOMENTUM), _gradient(o, grad, value)
    moved = tl.where(clock[0] == 1, grad, velocity * momentum + tl.load(o + OWN) * grad)
    change = tl.where(tl.load(o + FLAG) != 0, grad + momentum * moved, moved)
    change = tl.where(momentum != 0, change, grad)
    return value - tl.load(o + LR) * change, tl.where(momentum != 0, moved, velocity), s1, s2


@triton.jit
def _adam(o: T, clock: T, value: T, grad: T, mean: T, square: T, peak: T) -> T:
    amsgrad, grad = tl.load(o + FLAG) != 0, _gradient(o, grad, value)
    mean, square = _mean(o, mean, grad), _mean_square(o, square, grad)
    v = tl.where(amsgrad, _maximum(peak, square), square)
    change = tl.div_rn(_rate(o, clock[0]) * mean, _spread(o, clock[0], v))
    return value * tl.load(o + SHRINK) - change, mean, square, tl.where(amsgrad, v, peak)


@triton.jit
def _sparse_adam(o: T, clock: T, value: T, grad: T, mean: T, square: T, s2: T) -> T:
    rate = _rate(o, clock[0]) * tl.sqrt_rn(_correction(tl.load(o + LOG2), clock[0]))
    grad *= tl.load(o + SIGN)
    mean += (grad - mean) * tl.load(o + REST1)
    square += (grad * grad - square) * tl.load(o + REST2)
    return value - rate * tl.div_rn(mean, tl.sqrt_rn(square) + tl.load(o + EPS)), mean, square, s2


@triton.jit
def _adamax(o: T, clock: T, value: T, grad: T, mean: T, norm: T, s2: T) -> T:
    grad = _gradient(o, grad, value)
    mean = _mean(o, mean, grad)
    norm = _maximum(norm * tl.load(o + BETA2), tl.abs(grad) + tl.load(o + EPS))
    return value - tl.div_rn(_rate(o, clock[0]) * mean, norm), mean, norm, s2


@triton.jit
def _radam(o: T, clock: T, value: T, grad: T, mean: T, square: T, s2: T) -> T:
    grad, correction = _gradient(o, grad, value), _correction(tl.load(o + LOG2), clock[0])
    mean, square = _mean(o, mean, grad), _mean_square(o, square, grad)
    # torch's rho is a small difference of large numbers. Here it is a multiple of
    # `1 - x / expm1(x)`, which has a series, and an offset.
    x = -tl.load(o + LOG2) * clock[0]
    series = x * (1 / 2 - x * (1 / 12 - x * x * (1 / 720 - x * x * (1 / 30240))))
    share = tl.where(x < 0.5, series, 1 - tl.div_rn(x * tl.exp(-x), correction))
    rho = tl.load(o + OWN) + tl.load(o + OWN + 1) * share
    trust = tl.sqrt_rn(tl.div_rn((rho - 4) * (rho - 2), rho) * tl.load(o + OWN + 2) * correction)
    scale = tl.where(rho > 5, tl.div_rn(trust, tl.sqrt_rn(square) + tl.load(o + EPS)), 1.0)
    return value * tl.load(o + SHRINK) - _rate(o, clock[0]) * mean * scale, mean, square, s2


@triton.jit
def _nadam_momentum(o: T, step: T) -> T:
    return tl.load(o + BETA1) * (1 - 0.5 * tl.exp(tl.load(o + OWN) * step))


@triton.jit
def _nadam_scalars(o: T, clock: T) -> T:
    return clock[1] * _nadam_momentum(o, clock[0]), clock[2]


@triton.jit
def _nadam(o: T, clock: T, value: T, grad: T, mean: T, square: T, s2: T) -> T:
    now, then = _nadam_momentum(o, clock[0]), _nadam_momentum(o, clock[0] + 1)
    product, grad = clock[1] * now, _gradient(o, grad, value)
    mean, square = _mean(o, mean, grad), _mean_square(o, square, grad)
    change = tl.div_rn(1 - now, 1 - product) * grad + tl.div_rn(then, 1 - product * then) * mean
    change = tl.div_rn(tl.load(o + LR) * change, _spread(o, clock[0], square))
    return value * tl.load(o + SHRINK) - change, mean, square, s2


@triton.jit
def _adagrad(o: T, clock: T, value: T, grad: T, total: T, s1: T, s2: T) -> T:
    rate = tl.div_rn(tl.load(o + LR), 1 + (clock[0] - 1) * tl.load(o + OWN))
    grad = _gradient(o, grad, value)
    total += grad * grad
    return value - tl.div_rn(rate * grad, tl.sqrt_rn(total) + tl.load(o + EPS)), total, s1, s2


@triton.jit
def _adadelta(o: T, clock: T, value: T, grad: T, square: T, moved: T, s2: T) -> T:
    eps, grad = tl.load(o + EPS), _gradient(o, grad, value)
    square = _mean_square(o, square, grad)
    change = tl.div_rn(tl.sqrt_rn(moved + eps), tl.sqrt_rn(square + eps)) * grad
    return value - tl.load(o + LR) * change, square, _mean_square(o, moved, change), s2


@triton.jit
def _rmsprop(o: T, clock: T, value: T, grad: T, square: T, velocity: T, mean: T) -> T:
    momentum, centered = tl.load(o + MOMENTUM), tl.load(o + FLAG) != 0
    grad = _gradient(o, grad, value)
    square = _mean_square(o, square, grad)
    mean = tl.where(centered, _lerp(mean, grad, tl.load(o + REST2), tl.load(o + BETA2)), mean)
    v = tl.where(centered, square - mean * mean, square)
    change = tl.div_rn(grad, tl.sqrt_rn(v) + tl.load(o + EPS))
    velocity = tl.where(momentum != 0, velocity * momentum + change, velocity)
    change = tl.where(momentum != 0, velocity, change)
    return value - tl.load(o + LR) * change, square, velocity, mean


@triton.jit
def _asgd_scalars(o: T, clock: T) -> T:
    lr, lambd, alpha = tl.load(o + LR), tl.load(o + OWN), tl.load(o + OWN + 1)
    eta = lr * tl.exp(-alpha * tl.log(1 + lambd * lr * clock[0]))
    return eta, tl.div_rn(1.0, tl.maximum(clock[0] - tl.load(o + OWN + 2), 1.0))


@triton.jit
def _asgd(o: T, clock: T, value: T, grad: T, average: T, s1: T, s2: T) -> T:
    _, eta, mu = clock
    pace = tl.load(o + OWN + 3)
    moved = value * (1 - tl.load(o + OWN) * eta) - eta * _gradient(o, grad, value)
    average = tl.where(mu != 1, average + (moved - average) * mu, moved)
    return tl.where(pace != 1, value + (moved - value) * pace, moved), average, s1, s2


@triton.jit
def _rprop(o: T, clock: T, value: T, grad: T, previous: T, size: T, s2: T) -> T:
    shrink, widen = tl.load(o + OWN), tl.load(o + OWN + 1)
    least, most = tl.load(o + OWN + 2), tl.load(o + OWN + 3)
    grad *= tl.load(o + SIGN)
    agreement = grad * previous
    size *= tl.where(agreement > 0, widen, tl.where(agreement < 0, shrink, 1.0))
    size = tl.where(size < least, least, size)
    size = tl.where(size > most, most, size)
    grad = tl.where(agreement < 0, 0.0, grad)
    change = tl.where(grad > 0, size, tl.where(grad < 0, -size, 0.0))
    return value - tl.load(o + OWN + 4) * change, grad, size, s2


RULES = {
    known.SGD.record: _sgd,
    known.ADAM.record: _adam,
    known.SPARSE_ADAM.record: _sparse_adam,
    known.ADAMAX.record: _adamax,
    known.RADAM.record: _radam,
    known.NADAM.record: _nadam,
    known.ADAGRAD.record: _adagrad,
    known.ADADELTA.record: _adadelta,
    known.RMSPROP.record: _rmsprop,
    known.ASGD.record: _asgd,
    known.RPROP.record: _rprop,
}
NEXT_SCALARS = {known.NADAM.record: _nadam_scalars, known.ASGD.record: _asgd_scalars}
