"""The insides of process groups and of FSDP, whose *unit* is what it gathers and frees at once."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from optimgr._native import private, require
from optimgr._native.modules import shown_instead

_BROADCAST_BUCKET_BYTES = 250 << 20  # As DDP's.
_BY_NAME = "torch.distributed.checkpoint.state_dict"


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


class Loading(NamedTuple):
    """A call of `torch.distributed.checkpoint.load` that is asking one object for its template."""

    asked: object
    saved: dict[tuple[str | int, ...], Any]  # By path within that, what is known of each item.


def checkpoint_being_loaded() -> Loading | None:
    """torch hands neither over, so both are read off the frame of `load`.

    None also under `get_optimizer_state_dict`, which needs the groups as they are now.
    """
    loader = sys.modules.get("torch.distributed.checkpoint.state_dict_loader")
    code, frame = loader and inspect.unwrap(loader.load).__code__, inspect.currentframe()
    while code and frame and frame.f_globals.get("__name__") != _BY_NAME:
        if (
            frame.f_code is code
            and {"storage_reader", "key"} <= (held := dict(frame.f_locals)).keys()
        ):
            metadata, key = held["storage_reader"].read_metadata(), held["key"]
            paths = (metadata.planner_data or {}).items()
            saved = {p[1:]: metadata.state_dict_metadata[name] for name, p in paths if p[0] == key}
            return Loading(held["state_dict"][key], saved)
        frame = frame.f_back
    return None


def is_sharded(module: nn.Module) -> bool:
    return any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__)  # Slow to import.


def is_flattened(tensor: Tensor) -> bool:
    """Whether FSDP1 has taken it."""
    return bool(getattr(tensor, "_fsdp_flattened", False))


def of(model: nn.Module) -> list[Any]:
    found = {}
    for module in filter(is_sharded, model.modules()):
        require("fully_shard", module, "_get_fsdp_state")
        state = module._get_fsdp_state()  # type: ignore[operator]
        several = getattr(state, "_fsdp_param_groups", None)
        for unit in [state._fsdp_param_group] if several is None else several:
            if unit is not None:
                require("fully_shard", unit, "fsdp_params _training_state _init_mp_dtypes")
                found[id(unit)] = unit
    return list(found.values())


def shards(unit: Any) -> list[Tensor]:
    return [member.sharded_param for member in unit.fsdp_params]


def is_running(unit: Any) -> bool:
    return bool(unit._training_state.name in ("FORWARD", "PRE_BACKWARD"))


@contextmanager
def showing_shards(model: nn.Module) -> Iterator[None]:
    """After a forward pass the model may hold gathered copies. This thread sees past them."""
    shown: dict[nn.Module, dict[str, nn.Parameter]] = {}
    for member in (member for unit in of(model) for member in unit.fsdp_params):
        place = member._module_info
        shared = zip(place.shared_modules, place.shared_param_names, strict=True)
        for module, name in (place.module, place.param_name), *shared:
            shown.setdefault(module, {})[name] = member.sharded_param
    token = shown_instead.set(shown)
    try:
        yield
    finally:
        shown_instead.reset(token)


def refresh_dtypes(unit: Any) -> None:
    """A unit that was wholly frozen at its first pass does not know which dtype to reduce in."""
    if any(shard.requires_grad for shard in shards(unit)):
        unit._init_mp_dtypes()
