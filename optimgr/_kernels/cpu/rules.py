"""The arithmetic of each optimizer, once, for every shape of kernel and every dtype.

`by_age` works out in float64 the factors that depend on the step count. `advance` takes those and
the scalars of an optimizer that has any, and returns other factors and the next scalars. `update`
takes the factors, a value, its gradient and its planes, and returns the new value and planes. A
plane that an option switches off reads as zero, and is not written.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numba import from_dtype

from optimgr._kernels.cpu.vectors import Record, Value, seldom, sqrt, where
from optimgr._optimizers import known
from optimgr._optimizers.rule import Rule

V: TypeAlias = Value
Vs: TypeAlias = Sequence[Value]
Round: TypeAlias = Callable[[Value], Value]


class Arithmetic(NamedTuple):
    rule: Rule
    update: Callable[..., Vs]
    by_age: Callable[[Record, V], Vs] = lambda o, step: ()
    advance: Callable[..., tuple[Vs, Vs]] = lambda o, factors, rounded: (factors, ())


def _signed(o: Record, grad: V) -> Any:
    return grad * where(o.maximize, -1.0, 1.0)


def _gradient(o: Record, grad: V, value: V, decay: V | None = None) -> V:
    decay = o.weight_decay if decay is None else decay

    def adjusted() -> V:
        return where(decay != 0, _signed(o, grad) + decay * value, _signed(o, grad))

    return seldom(o.maximize | (decay != 0), adjusted, grad)


def _decayed(o: Record, value: V, grad: V) -> Vs:
    """For those whose decay may be decoupled."""
    shrink = where(o.decoupled_weight_decay, 1 - o.lr * o.weight_decay, 1.0)
    decay = where(o.decoupled_weight_decay, 0.0, o.weight_decay)
    return value * shrink, _gradient(o, grad, value, decay)


def _averaged(mean: V, new: V, keep: V) -> Any:
    """Measured from the nearer end, as in torch, so that keeping none gives exactly `new`."""
    is_near = 1 - keep < keep
    return where(is_near, mean, new) + where(is_near, 1 - keep, -keep) * (new - mean)


def _mean_square(square: V, new: V, keep: V) -> Any:
    return square * keep + (1 - keep) * new * new


def _maximum(a: V, b: V) -> V:
    """A NaN wins, as in torch."""
    return where((a > b) | (a != a), a, b)


def _sgd_by_age(o: Record, step: V) -> Vs:
    return (where(step == 1, 1.0, 0.0),)


def _sgd(o: Record, factors: Vs, value: V, grad: V, velocity: V) -> Vs:
    (first,), grad = factors, _gradient(o, grad, value)
    velocity = where(first != 0, grad, velocity * o.momentum + (1 - o.dampening) * grad)
    change = where(o.nesterov, grad + o.momentum * velocity, velocity)
    return value - o.lr * where(o.momentum != 0, change, grad), velocity


def _adam_by_age(o: Record, step: V) -> Vs:
    return o.lr / (1 - o.beta1**step), 1 / sqrt(1 - o.beta2**step)


def _adam(o: Record, factors: Vs, value: V, grad: V, mean: V, square: V, peak: V) -> Vs:
    (rate, correction), (value, grad) = factors, _decayed(o, value, grad)
    mean, square = _averaged(mean, grad, o.beta1), _mean_square(square, grad, o.beta2)
    peak = where(o.amsgrad, _maximum(peak, square), square)
    return value - rate * mean / (sqrt(peak) * correction + o.eps), mean, square, peak


def _sparse_adam_by_age(o: Record, step: V) -> Vs:
    return (o.lr * sqrt(1 - o.beta2**step) / (1 - o.beta1**step),)


def _sparse_adam(o: Record, factors: Vs, value: V, grad: V, mean: V, square: V) -> Vs:
    (rate,), grad = factors, _signed(o, grad)
    mean += (grad - mean) * (1 - o.beta1)
    square += (grad * grad - square) * (1 - o.beta2)
    return value - rate * (mean / (sqrt(square) + o.eps)), mean, square


def _adamax_by_age(o: Record, step: V) -> Vs:
    return (o.lr / (1 - o.beta1**step),)


def _adamax(o: Record, factors: Vs, value: V, grad: V, mean: V, norm: V) -> Vs:
    (rate,), grad = factors, _gradient(o, grad, value)
    mean, norm = _averaged(mean, grad, o.beta1), _maximum(norm * o.beta2, abs(grad) + o.eps)
    return value - rate * mean / norm, mean, norm


def _radam_by_age(o: Record, step: V) -> Vs:
    """The second is 0 while the variance is not yet to be trusted."""
    correction, limit = 1 - o.beta2**step, 2 / (1 - o.beta2) - 1
    rho = limit - 2 * step * o.beta2**step / correction
    rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
    return o.lr / (1 - o.beta1**step), where(rho > 5, sqrt(rectifier * correction), 0.0)


def _radam(o: Record, factors: Vs, value: V, grad: V, mean: V, square: V) -> Vs:
    (rate, trust), (value, grad) = factors, _decayed(o, value, grad)
    mean, square = _averaged(mean, grad, o.beta1), _mean_square(square, grad, o.beta2)
    scale = where(trust != 0, trust / (sqrt(square) + o.eps), 1.0)
    return value - rate * mean * scale, mean, square


def _nadam_by_age(o: Record, step: V) -> Vs:
    now, then = (o.beta1 * (1 - 0.5 * 0.96 ** (t * o.momentum_decay)) for t in (step, step + 1))
    return now, then, 1 / sqrt(1 - o.beta2**step)


def _nadam_advance(o: Record, factors: Vs, rounded: Round, product: V) -> tuple[Vs, Vs]:
    now, then, correction = factors
    product = rounded(product * rounded(now))
    rates = o.lr * (1 - now) / (1 - product), o.lr * then / (1 - product * then)
    return (*rates, correction), (product,)


def _nadam(o: Record, factors: Vs, value: V, grad: V, mean: V, square: V) -> Vs:
    (of_grad, of_mean, correction), (value, grad) = factors, _decayed(o, value, grad)
    mean, square = _averaged(mean, grad, o.beta1), _mean_square(square, grad, o.beta2)
    change = (of_grad * grad + of_mean * mean) / (sqrt(square) * correction + o.eps)
    return value - change, mean, square


def _adagrad_by_age(o: Record, step: V) -> Vs:
    return (o.lr / (1 + (step - 1) * o.lr_decay),)


def _adagrad(o: Record, factors: Vs, value: V, grad: V, total: V) -> Vs:
    (rate,), grad = factors, _gradient(o, grad, value)
    total += grad * grad
    return value - rate * grad / (sqrt(total) + o.eps), total


def _adadelta(o: Record, _: Vs, value: V, grad: V, square: V, moved: V) -> Vs:
    square = _mean_square(square, grad := _gradient(o, grad, value), o.rho)
    change = sqrt(moved + o.eps) / sqrt(square + o.eps) * grad
    return value - o.lr * change, square, _mean_square(moved, change, o.rho)


def _rmsprop(o: Record, _: Vs, value: V, grad: V, square: V, velocity: V, mean: V) -> Vs:
    grad = _gradient(o, grad, value)
    square, mean = _mean_square(square, grad, o.alpha), _averaged(mean, grad, o.alpha)
    change = grad / (sqrt(where(o.centered, square - mean * mean, square)) + o.eps)
    velocity = where(o.momentum != 0, velocity * o.momentum + change, change)
    return value - o.lr * velocity, square, velocity, mean


def _asgd_by_age(o: Record, step: V) -> Vs:
    return o.lr / (1 + o.lambd * o.lr * step) ** o.alpha, 1 / where(step - o.t0 > 1, step - o.t0, 1)


def _asgd_advance(o: Record, factors: Vs, rounded: Round, eta: V, mu: V) -> tuple[Vs, Vs]:
    return (1 - o.lambd * eta, eta, mu), list(map(rounded, factors))


def _asgd(o: Record, factors: Vs, value: V, grad: V, average: V) -> Vs:
    shrink, eta, mu = factors
    moved = value * shrink - eta * _gradient(o, grad, value)
    average = where(mu != 1, average + (moved - average) * mu, moved)
    return where(o.pace != 1, value + (moved - value) * o.pace, moved), average


def _rprop(o: Record, _: Vs, value: V, grad: V, previous: V, size: V) -> Vs:
    # torch keeps the two in a tensor, and their rounding compounds from step to step.
    shrink, widen, grad = o.as_stored(o.eta1), o.as_stored(o.eta2), _signed(o, grad)
    agreement = grad * previous
    size *= where(agreement > 0, widen, where(agreement < 0, shrink, 1.0))
    size = where(size < o.step_size1, o.step_size1, size)
    size = where(size > o.step_size2, o.step_size2, size)
    grad = where(agreement < 0, 0.0, grad)
    return value - o.pace * where(grad > 0, size, where(grad < 0, -size, 0.0)), grad, size


ARITHMETIC = {
    from_dtype(each.rule.record): each
    for each in (
        Arithmetic(known.SGD, _sgd, _sgd_by_age),
        Arithmetic(known.ADAM, _adam, _adam_by_age),
        Arithmetic(known.SPARSE_ADAM, _sparse_adam, _sparse_adam_by_age),
        Arithmetic(known.ADAMAX, _adamax, _adamax_by_age),
        Arithmetic(known.RADAM, _radam, _radam_by_age),
        Arithmetic(known.NADAM, _nadam, _nadam_by_age, _nadam_advance),
        Arithmetic(known.ADAGRAD, _adagrad, _adagrad_by_age),
        Arithmetic(known.ADADELTA, _adadelta),
        Arithmetic(known.RMSPROP, _rmsprop),
        Arithmetic(known.ASGD, _asgd, _asgd_by_age, _asgd_advance),
        Arithmetic(known.RPROP, _rprop),
    )
}
