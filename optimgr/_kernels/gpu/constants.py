"""A group's options as the float32 numbers that the rules read.

They are worked out here in float64: in float32, `1 - 0.999` is already wrong in its fifth digit.
"""

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from optimgr._kernels import tables

WIDTH = tl.constexpr(16)
LR, SIGN, DECAY, INITIAL, EPS, MOMENTUM = map(tl.constexpr, range(6))
# The other columns mean something else to each rule.
SHARE, NESTEROV = map(tl.constexpr, range(6, 8))
SHRINK, BETA1, REST1, LOG1, BETA2, REST2, LOG2, AMSGRAD = map(tl.constexpr, range(6, 14))
LR_DECAY = tl.constexpr(6)
ALPHA, REST, CENTERED = map(tl.constexpr, range(6, 9))


def constants_of(o: tables.Options) -> NDArray[np.float32]:
    """One row per group."""
    table = np.zeros((len(o), WIDTH.value), np.float32)
    c = table.T
    c[LR], c[SIGN], c[DECAY] = o["lr"], np.where(o["maximize"], -1, 1), o["weight_decay"]
    if o.dtype == tables.SGD:
        c[MOMENTUM], c[SHARE], c[NESTEROV] = o["momentum"], 1 - o["dampening"], o["nesterov"]
    elif o.dtype == tables.ADAM:
        decoupled = np.where(o["decoupled_weight_decay"], o["weight_decay"], 0)
        c[DECAY], c[SHRINK] = o["weight_decay"] - decoupled, 1 - o["lr"] * decoupled
        c[BETA1], c[REST1], c[LOG1] = o["beta1"], 1 - o["beta1"], _log(o["beta1"])
        c[BETA2], c[REST2], c[LOG2] = o["beta2"], 1 - o["beta2"], _log(o["beta2"])
        c[EPS], c[AMSGRAD] = o["eps"], o["amsgrad"]
    elif o.dtype == tables.ADAGRAD:
        c[EPS], c[LR_DECAY], c[INITIAL] = o["eps"], o["lr_decay"], o["initial_accumulator_value"]
    else:
        c[ALPHA], c[REST], c[CENTERED] = o["alpha"], 1 - o["alpha"], o["centered"]
        c[EPS], c[MOMENTUM] = o["eps"], o["momentum"]
    return table


def _log(beta: NDArray[np.float64]) -> NDArray[np.float64]:
    """Finite also for a beta of zero."""
    return np.log(np.maximum(beta, np.finfo(np.float64).tiny))
