"""Every workload, by name, in the order that `all` runs them."""

from optimgr._bench.workloads import (
    checkpoint,
    dense,
    holes,
    iterations,
    lookups,
    masks,
    memory,
    recommender,
    resize,
    rows,
    tree,
    window,
)

DEFAULT = "churn"
_ALL = [*dense.WORKLOADS, *tree.WORKLOADS, *iterations.WORKLOADS, holes.COMPACT, memory.MEMORY]
_ALL += [holes.FRAGMENTATION, *window.WORKLOADS, *rows.WORKLOADS, *recommender.WORKLOADS]
_ALL += [*lookups.WORKLOADS, *masks.WORKLOADS, resize.RESIZE, *checkpoint.WORKLOADS]
WORKLOADS = {workload.name: workload for workload in _ALL}
