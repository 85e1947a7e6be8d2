"""Every workload, by name, in the order that `all` runs them."""

from optimgr._bench.workloads import checkpoint, dense, holes, memory, resize, rows, tree, window

DEFAULT = "churn"
_ALL = [*dense.WORKLOADS, *tree.WORKLOADS, holes.COMPACT, memory.MEMORY, holes.FRAGMENTATION]
_ALL += [*window.WORKLOADS, *rows.WORKLOADS, resize.RESIZE, *checkpoint.WORKLOADS]
WORKLOADS = {workload.name: workload for workload in _ALL}
