"""The usual step, in few enough Python operations that it costs little more than its kernel.

It applies when every gradient is dense and fits a plain parameter, and all share a device and a
dtype. Otherwise it changes nothing, and the general step takes over and gives the same results.
"""

from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._kernels.layout import is_lazy_view
from optimgr._kernels.tables import GROUP, STEP
from optimgr._operations.core import Core
from optimgr._operations.stepping import dense
from optimgr._state.binding import bound


def step(core: Core, slots: Ints, tensors: list[Tensor]) -> bool:
    """Step those of the tensors that have a gradient, if that is simple. Says whether it was."""
    if (probe := core.backends.probe) is None:
        return False
    columns, layouts = core.registry.columns, core.registry.layouts
    grads: list[Any] = [None] * len(tensors)
    spans, picked, index = probe.survey(
        tensors,
        grads,
        slots,
        (columns.layout, columns.group, columns.frozen, columns.regional),
        (columns.block, columns.planes, columns.clock),
        (layouts.signature, layouts.count, layouts.nbytes, layouts.lane),
        core.store.packer.arena.whereabouts,
    )
    core.backends.notice_capture()
    if (lane := layouts.lanes[index]) is None or (backend := core.backends.get(lane)) is None:
        return False
    if len(picked) < len(tensors):
        slots, positions = slots[picked], picked.tolist()
        tensors, grads = [tensors[i] for i in positions], [grads[i] for i in positions]
    for i in layouts.may_be_lazy[columns.layout[slots]].nonzero()[0].tolist():
        if is_lazy_view(tensors[i]) or is_lazy_view(grads[i]):
            return False
    options, planes = dense.read_options(core)
    needed = planes[spans[GROUP]]
    lacking = np.count_nonzero(needed & ~columns.planes[slots].astype(needed.dtype))
    if (lacking and needed.min() < 0) or dense.any_overlap(spans, lane):
        return False

    with bound(core.store, slots, needed, spans) if lacking else nullcontext():
        probe.increment_versions(tensors)
        backend.step(spans, options, lane, clocked=False)
    columns.clock[slots] = spans[STEP]
    return True
