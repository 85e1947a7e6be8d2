"""What torch keeps private about process groups."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

_BROADCAST_BUCKET_BYTES = 250 << 20  # As DDP's.


def store_of(group: "dist.ProcessGroup") -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: Any) -> float:
    """The seconds that a collective may take."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return float(getattr(options, "_timeout", store_of(group).timeout).total_seconds())


def broadcast_together(group: "dist.ProcessGroup", tensors: list[Tensor]) -> None:
    dist._broadcast_coalesced(group, tensors, _BROADCAST_BUCKET_BYTES, 0)
