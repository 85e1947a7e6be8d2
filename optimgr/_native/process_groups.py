"""What torch keeps private about process groups."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from optimgr._native import private, require

_BROADCAST_BUCKET_BYTES = 250 << 20  # As DDP's.


def store_of(group: "dist.ProcessGroup") -> Any:
    require("process groups", dist, "distributed_c10d._get_process_group_store")
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: Any) -> float:
    """The seconds that a collective may take."""
    known = hasattr(group, "_get_backend") and hasattr(group, "_device_types")
    backend = group._get_backend(group._device_types[0]) if known else None
    return float(private("options._timeout", store_of(group).timeout, of=backend).total_seconds())


def broadcast_together(group: "dist.ProcessGroup", tensors: list[Tensor]) -> None:
    dist._broadcast_coalesced(group, tensors, _BROADCAST_BUCKET_BYTES, 0)
