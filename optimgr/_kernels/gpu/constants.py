"""What the host works out for the update rules, in float64.

In float32 `1 - 0.999` is already wrong in its fifth digit. The scalars of a whole tensor are
advanced here too, so that the host need not ask the device for them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from optimgr._columns import Ints
from optimgr._kernels import tables
from optimgr._kernels.tables import Options
from optimgr._optimizers import known
from optimgr._optimizers.rule import Plane, Rule, Scalar

# A group's constants. BETA2 is the share that a mean square keeps, under whatever name.
LR, SIGN, DECAY, SHRINK, EPS, MOMENTUM, FLAG = map(tl.constexpr, range(7))
BETA1, REST1, LOG1, BETA2, REST2, LOG2 = map(tl.constexpr, range(7, 13))
FRESH_PLANES, FRESH_SCALARS = tl.constexpr(13), tl.constexpr(16)
OWN, WIDTH = tl.constexpr(18), tl.constexpr(23)  # Those that only one rule has come last.


def constants_of(rule: Rule, options: Options, dtype: torch.dtype) -> NDArray[np.float32]:
    """One row per group."""
    o: Any = defaultdict(float, {name: options[name] for name in options.dtype.names or ()})
    c: Any = np.zeros((WIDTH.value, len(options)))
    decoupled = o["weight_decay"] * o["decoupled_weight_decay"]
    c[LR], c[SIGN], c[EPS] = o["lr"], np.where(o["maximize"], -1, 1), o["eps"]
    c[DECAY], c[SHRINK] = o["weight_decay"] - decoupled, 1 - o["lr"] * decoupled
    c[MOMENTUM], c[FLAG] = o["momentum"], o["nesterov"] + o["amsgrad"] + o["centered"]
    for at, beta in (BETA1.value, o["beta1"]), (BETA2.value, o["beta2"] + o["rho"] + o["alpha"]):
        c[at], c[at + 1], c[at + 2] = beta, 1 - beta, _log(beta)
    rounded = lambda values: torch.tensor(values, device="cpu").to(dtype).double().numpy()  # noqa: E731
    for at, values in (
        (FRESH_PLANES, [_fresh(plane, options) for plane in rule.planes]),
        (FRESH_SCALARS, [_fresh(scalar, options) for scalar in rule.scalars]),
        (OWN, _OWN[rule.record](o, rounded) if rule.record in _OWN else ()),
    ):
        for row, value in enumerate(values, at.value):
            c[row] = value
    return np.ascontiguousarray(c.T, np.float32)


def start_scalars(rule: Rule, spans: Ints, options: Options) -> None:
    """Give fresh spans the scalars of a newly built optimizer."""
    for row, scalar in enumerate(rule.scalars, tables.SCALARS):
        fresh = _as_held(spans, _fresh(scalar, options[spans[tables.GROUP]]))
        np.copyto(spans.view(np.float64)[row], fresh, where=spans[tables.FRESH] != 0)


def advance_scalars(rule: Rule, spans: Ints, options: Options) -> None:
    if not rule.scalars:
        return
    o, step = options[spans[tables.GROUP]], spans[tables.STEP]
    scalars = spans.view(np.float64)[tables.SCALARS : tables.SCALARS + len(rule.scalars)]
    if rule is known.NADAM:
        scalars *= _as_held(spans, o["beta1"] * (1 - 0.5 * 0.96 ** (step * o["momentum_decay"])))
    else:
        scalars[0] = o["lr"] / (1 + o["lambd"] * o["lr"] * step) ** o["alpha"]
        scalars[1] = 1 / np.maximum(step - o["t0"], 1)
    scalars[:] = _as_held(spans, scalars)


def _as_held(spans: Ints, scalars: Any) -> Any:
    return np.where(spans[tables.WIDE], np.float64(scalars), np.float32(scalars))


def _fresh(item: Plane | Scalar, options: Options) -> Any:
    return options[item.fresh] if isinstance(item.fresh, str) else item.fresh


def _log(beta: Any) -> Any:
    return np.log(np.maximum(beta, np.finfo(np.float64).tiny))


def _radam(o: Any, _: Any) -> Sequence[Any]:
    limit, scale = 2 / (1 - o["beta2"]) - 1, -2 / _log(o["beta2"])
    with np.errstate(divide="ignore"):  # Such a limit is never reached.
        return limit - scale, scale, limit / ((limit - 4) * (limit - 2))


_OWN: dict[Any, Callable[[Any, Any], Sequence[Any]]] = {
    known.SGD.record: lambda o, _: [1 - o["dampening"]],
    known.ADAGRAD.record: lambda o, _: [o["lr_decay"]],
    known.RADAM.record: _radam,
    known.NADAM.record: lambda o, _: [np.log(0.96) * o["momentum_decay"]],
    known.ASGD.record: lambda o, _: [o["lambd"], o["alpha"], o["t0"], o["pace"]],
    # torch keeps the two etas in a tensor, and their rounding compounds from step to step.
    known.RPROP.record: lambda o, rounded: [
        *rounded(np.stack([o["eta1"], o["eta2"]])),
        *(o["step_size1"], o["step_size2"], o["pace"]),
    ],
}
