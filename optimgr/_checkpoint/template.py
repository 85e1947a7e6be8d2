"""Resuming through `torch.distributed.checkpoint.load`, which fills only the places that it gets.

It asks `state_dict` for those, and a newly built optimizer has none for state or for later groups.
So there, and only there, the answer is a blank of the checkpoint that is being loaded.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from optimgr._native.distributed import Loading
from optimgr._table import METADATA_KEY, model as tree


def of(loading: Loading, manager: object, model: nn.Module | None) -> dict[str, Any] | None:
    """None unless it is plain which part of the checkpoint is this manager's."""
    marks = (path for path in loading.saved if path[-3:] == ("param_groups", 0, METADATA_KEY))
    starts = {()} if loading.asked is manager else {path[:-3] for path in marks}
    if len(starts) != 1 or not loading.saved:
        return None
    (start,), blank, shards = starts, dict[str, Any](), _shards_by_shape(model)
    for path, item in loading.saved.items():
        if path[: len(start)] == start:
            _put(blank, path[len(start) :], _blank(item, shards))
    return blank


def _shards_by_shape(model: nn.Module | None) -> dict[torch.Size, Tensor]:
    """A sharded parameter, for each shape whose parameters are all sharded alike."""
    kinds: dict[torch.Size, dict[Any, Tensor]] = defaultdict(dict)
    for p in (p for _, p in tree.parameters(model) if not nn.parameter.is_lazy(p)):
        kinds[p.shape][getattr(p, "device_mesh", None), getattr(p, "placements", None)] = p
    lone = (p for alike in kinds.values() if len(alike) == 1 for p in alike.values())
    return {p.shape: p for p in lone if hasattr(p, "device_mesh")}


def _blank(item: Any, shards: dict[torch.Size, Tensor]) -> Tensor | None:
    """Whole tensors are read into host memory, and each rank reads only its share of the others."""
    if not hasattr(item, "size"):
        return None
    if (like := shards.get(item.size)) is not None:
        return torch.empty_like(like, dtype=item.properties.dtype)
    return torch.empty(item.size, dtype=item.properties.dtype, device="cpu")


def _put(holder: Any, path: tuple[str | int, ...], value: Any) -> None:
    """A number in a path is a position in a list."""
    for key, following in zip(path, [*path[1:], None], strict=True):
        new = value if following is None else [] if isinstance(following, int) else {}
        if isinstance(key, int):
            holder += [None] * (key + 1 - len(holder))
        if (holder[key] if isinstance(key, int) else holder.get(key)) is None:
            holder[key] = new
        holder = holder[key]
