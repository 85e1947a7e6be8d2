"""The insides of FSDP. A *unit* is the parameters that it gathers and frees together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_flattened(tensor: Tensor) -> bool:
    """Whether FSDP1 has taken it."""
    return bool(getattr(tensor, "_fsdp_flattened", False))


def of(model: nn.Module) -> list[Any]:
    found = {}
    for module in filter(is_sharded, model.modules()):
        state = module._get_fsdp_state()  # type: ignore[operator]
        several = getattr(state, "_fsdp_param_groups", None)
        for unit in [state._fsdp_param_group] if several is None else several:
            if unit is not None:
                found[id(unit)] = unit
    return list(found.values())


def shards(unit: Any) -> list[Tensor]:
    return [member.sharded_param for member in unit.fsdp_params]


def is_running(unit: Any) -> bool:
    return bool(unit._training_state.name in ("FORWARD", "PRE_BACKWARD"))


@contextmanager
def showing_shards(model: nn.Module) -> Iterator[None]:
    """After a forward pass the model may hold gathered copies. This frees none of them."""
    members = [member for unit in of(model) if not unit.is_sharded for member in unit.fsdp_params]
    places = [member._module_info for member in members]
    shown = [getattr(place.module, place.param_name) for place in places]
    try:
        for member in members:
            member._setattr_on_modules(member.sharded_param)
        yield
    finally:
        for member, tensor in zip(members, shown, strict=True):
            member._setattr_on_modules(tensor)


def refresh_dtypes(unit: Any) -> None:
    """A unit that was wholly frozen at its first pass does not know which dtype to reduce in."""
    if any(shard.requires_grad for shard in shards(unit)):
        unit._init_mp_dtypes()
