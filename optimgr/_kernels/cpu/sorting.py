"""A stable sort for use inside kernels. numba's own is slower, and takes seconds to compile."""

from typing import Any

import numpy as np

from optimgr._native.compiler import called

_WIDEST_DIGIT = 11  # Bits. Its counts stay in the first-level cache.


@called
def order_of(keys: Any) -> Any:
    """The positions of some integers in rising order, found digit by digit."""
    count, digit, varying = len(keys), 4, 0
    order, spare = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        order[i] = i
        varying |= keys[i] ^ keys[0]
    while digit < _WIDEST_DIGIT and 1 << digit < count:
        digit += 1
    starts, mask, shift = np.empty(1 << digit, np.int64), (1 << digit) - 1, 0
    while shift < 63 and varying >> shift:
        if not varying >> shift & 1:
            shift += 1
            continue
        for value in range(mask + 1):
            starts[value] = 0
        for i in range(count):
            starts[keys[i] >> shift & mask] += 1
        total = 0
        for value in range(mask + 1):
            starts[value], total = total, total + starts[value]
        for i in range(count):
            value = keys[order[i]] >> shift & mask
            spare[starts[value]] = order[i]
            starts[value] += 1
        order, spare, shift = spare, order, shift + digit
    return order
