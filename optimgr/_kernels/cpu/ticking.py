"""Counting one more step for the cells of a clocked table."""

from typing import Any

import numpy as np

from optimgr._kernels.tables import CLOCK, COUNT, REPEAT
from optimgr._native.compiler import cast, kernel, pointer, prefetch

_LOOKAHEAD = 16


@kernel
def tick(spans: Any) -> Any:
    """Returns the highest count among them. Each span must cover whole cells."""
    highest = np.int32(0)
    for span in range(spans.shape[1]):
        prefetch(spans[CLOCK, min(span + _LOOKAHEAD, spans.shape[1] - 1)])
        clock = pointer(spans[CLOCK, span], highest)
        count, repeat = spans[COUNT, span], spans[REPEAT, span]
        for cell in range(1 if count == repeat else count // repeat):
            clock[cell] = ticked = cast(clock[cell] + 1, highest)
            highest = max(highest, ticked)
    return highest
