"""Loading the probe, which checks tensors faster than Python can."""

import functools
import importlib
from typing import Any

from optimgr import _collector
from optimgr._arena.ledger import Blocks, Chunks
from optimgr._table.layouts import Layouts
from optimgr._table.table import Slots


@functools.cache
@_collector.paused()
def load() -> Any | None:
    """None if it cannot run here. Python makes the same checks, so there is nothing to warn of."""
    try:
        probe = importlib.import_module("optimgr._kernels.cpu.probe")
        probe.prepare(Slots().rows, Layouts().rows, Blocks().rows, Chunks().rows)
    except Exception:  # A compiler can fail in any way.
        return None
    return probe
