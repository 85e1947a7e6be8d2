"""Every workload, by name, in the order that `all` runs them."""

from typing import Any

from optimgr._bench.workload import Workload
from optimgr._bench.workloads import (
    checkpoint,
    compact,
    dense,
    fragmentation,
    memory,
    resize,
    rows,
    tree,
    window,
)

DEFAULT = "churn"

_MODULES = (dense, tree, compact, memory, fragmentation, window, rows, resize, checkpoint)

WORKLOADS: dict[str, Workload[Any]] = {
    workload.name: workload for module in _MODULES for workload in module.WORKLOADS
}
