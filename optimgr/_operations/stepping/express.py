"""The usual step, in few enough Python operations that it costs little more than its kernel.

It applies when every gradient is dense and fits a plain parameter, and all share a device and a
dtype. Otherwise it changes nothing, and the general step takes over and gives the same results.
"""

from contextlib import nullcontext

from optimgr._columns import Ints
from optimgr._kernels.layout import is_lazy_view
from optimgr._kernels.tables import GROUP, STEP
from optimgr._operations.core import Core
from optimgr._operations.stepping import dense
from optimgr._state import binding


def step(core: Core, candidates: Ints) -> bool:
    """Step those of the slots that have a gradient, if that is simple. Says whether it was."""
    registry, store = core.registry, core.store
    if core.backends.rule is None or (probe := store.probe) is None:
        return False
    core.backends.notice_capture()
    options, needed = dense.read_options(core)
    tables = registry.columns.rows, registry.layouts.rows, *store.packer.arena.tables
    tensors, grads, spans, slots, unusual, index, lacking, doubtful = probe.survey(
        registry.tensors, candidates, needed, *tables
    )
    if len(unusual) or (lane := registry.layouts.lanes[index]) is None:
        return False
    if (backend := core.backends.get(lane)) is None:
        return False
    if doubtful:
        for i in registry.layouts.may_be_lazy[registry.columns.layout[slots]].nonzero()[0].tolist():
            if is_lazy_view(tensors[i]) or is_lazy_view(grads[i]):
                return False

    with binding.bound(store, slots, needed[spans[GROUP]], spans) if lacking else nullcontext():
        probe.increment_versions(tensors)
        backend.step(spans, options, lane, clocked=False)
    registry.columns.clock[slots] = spans[STEP]
    return True
