"""The update rules, in float32.

A rule is two functions. Its `constants` are worked out from the groups' options in float64, since
in float32 `1 - 0.999` is already wrong in its fifth digit. Its arithmetic takes one group's
constants `o`, the step count (one, or one per element) and blocks of values, gradients and three
state planes. It returns the new values and planes. A plane that an option switches off comes back
as it was.

Triton's `/` and `sqrt` are approximations, so the rules use the correctly rounded ones.
"""

from typing import Any, TypeAlias

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from optimgr._kernels.tables import Options
from optimgr._optimizers import known

T: TypeAlias = tl.tensor
WIDTH = tl.constexpr(16)
LR, SIGN, DECAY, INITIAL, EPS, MOMENTUM = map(tl.constexpr, range(6))  # The rest are each rule's.


def constants_of(o: Options) -> NDArray[np.float32]:
    """One row per group."""
    table = np.zeros((len(o), WIDTH.value), np.float32)
    c = table.T
    c[LR], c[SIGN], c[DECAY] = o["lr"], np.where(o["maximize"], -1, 1), o["weight_decay"]
    RULES[o.dtype][0](o, c)
    return table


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
def _correction(log_beta: T, step: T) -> T:
    """`1 - beta ** step`. Where the subtraction would cancel, a series keeps every digit."""
    x = log_beta * step
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * series))
    return tl.where(x > -0.5, -x * series, 1 - tl.exp(x))


SHARE, NESTEROV = map(tl.constexpr, range(6, 8))


def _sgd_constants(o: Options, c: Any) -> None:
    c[MOMENTUM], c[SHARE], c[NESTEROV] = o["momentum"], 1 - o["dampening"], o["nesterov"]


@triton.jit
def _sgd(o: T, step: T, value: T, grad: T, velocity: T, s1: T, s2: T) -> T:
    momentum = tl.load(o + MOMENTUM)
    grad = _gradient(o, grad, value)
    moved = tl.where(step == 1, grad, velocity * momentum + tl.load(o + SHARE) * grad)
    change = tl.where(tl.load(o + NESTEROV) != 0, grad + momentum * moved, moved)
    change = tl.where(momentum != 0, change, grad)
    return value - tl.load(o + LR) * change, tl.where(momentum != 0, moved, velocity), s1, s2


SHRINK, BETA1, REST1, LOG1, BETA2, REST2, LOG2, AMSGRAD = map(tl.constexpr, range(6, 14))


def _adam_constants(o: Options, c: Any) -> None:
    decoupled = np.where(o["decoupled_weight_decay"], o["weight_decay"], 0)
    c[DECAY], c[SHRINK] = o["weight_decay"] - decoupled, 1 - o["lr"] * decoupled
    c[BETA1], c[REST1], c[BETA2], c[REST2] = o["beta1"], 1 - o["beta1"], o["beta2"], 1 - o["beta2"]
    c[LOG1], c[LOG2] = np.log(np.maximum([o["beta1"], o["beta2"]], np.finfo(np.float64).tiny))
    c[EPS], c[AMSGRAD] = o["eps"], o["amsgrad"]


@triton.jit
def _adam(o: T, step: T, value: T, grad: T, mean: T, square: T, peak: T) -> T:
    a = tl.div_rn(tl.load(o + LR), _correction(tl.load(o + LOG1), step))
    b = tl.div_rn(1.0, tl.sqrt_rn(_correction(tl.load(o + LOG2), step)))
    amsgrad = tl.load(o + AMSGRAD) != 0
    grad = _gradient(o, grad, value)
    mean = _lerp(mean, grad, tl.load(o + REST1), tl.load(o + BETA1))
    square = square * tl.load(o + BETA2) + tl.load(o + REST2) * grad * grad
    v = tl.where(amsgrad, tl.where(peak > square, peak, square), square)
    change = tl.div_rn(a * mean, tl.sqrt_rn(v) * b + tl.load(o + EPS))
    return value * tl.load(o + SHRINK) - change, mean, square, tl.where(amsgrad, v, peak)


LR_DECAY = tl.constexpr(6)


def _adagrad_constants(o: Options, c: Any) -> None:
    c[EPS], c[LR_DECAY], c[INITIAL] = o["eps"], o["lr_decay"], o["initial_accumulator_value"]


@triton.jit
def _adagrad(o: T, step: T, value: T, grad: T, total: T, s1: T, s2: T) -> T:
    a = tl.div_rn(tl.load(o + LR), 1 + (step - 1) * tl.load(o + LR_DECAY))
    grad = _gradient(o, grad, value)
    total += grad * grad
    return value - tl.div_rn(a * grad, tl.sqrt_rn(total) + tl.load(o + EPS)), total, s1, s2


ALPHA, REST, CENTERED = map(tl.constexpr, range(6, 9))


def _rmsprop_constants(o: Options, c: Any) -> None:
    c[ALPHA], c[REST], c[CENTERED] = o["alpha"], 1 - o["alpha"], o["centered"]
    c[EPS], c[MOMENTUM] = o["eps"], o["momentum"]


@triton.jit
def _rmsprop(o: T, step: T, value: T, grad: T, square: T, velocity: T, mean: T) -> T:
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


RULES = {
    known.SGD.record: (_sgd_constants, _sgd),
    known.ADAM.record: (_adam_constants, _adam),
    known.ADAGRAD.record: (_adagrad_constants, _adagrad),
    known.RMSPROP.record: (_rmsprop_constants, _rmsprop),
}
