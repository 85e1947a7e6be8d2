"""The insides of DistributedDataParallel, which has no public way to change its parameters."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimgr._errors import ConflictError
from optimgr._native import require

BEFORE_FORWARD, AFTER_FORWARD = "_pre_forward", "_post_forward"
_STEPS_ITSELF = "_in_backward_optimizers"
_IN_TORCH = """
    nn.parallel.distributed._find_tensors autograd.Variable._execution_engine
    distributed._broadcast_coalesced
"""
_IN_WRAPPER = """
    _pre_forward _post_forward _delay_all_reduce_params _use_python_reducer _module_parameters
    _get_ddp_logging_data _assign_modules_buffers _join_config _remove_autograd_hooks
    _has_rebuilt_buckets _ddp_init_helper _set_static_graph _comm_hooks _register_builtin_comm_hook
"""


def check_rebuildable(ddp: Any) -> None:
    require("DistributedDataParallel", torch, _IN_TORCH)
    require("DistributedDataParallel", ddp, _IN_WRAPPER)
    for feature, in_use in {
        "mixed_precision=": ddp.mixed_precision is not None,
        "delay_all_reduce_named_params=": bool(ddp._delay_all_reduce_params),
        "the compiler's 'python_reducer' mode": ddp._use_python_reducer,
        "an optimizer in backward": any(hasattr(p, _STEPS_ITSELF) for p in ddp._module_parameters),
    }.items():
        if in_use:
            raise ConflictError(
                f"With {feature}, DistributedDataParallel ties hooks to the parameters that it "
                "started with, and cannot follow a change. Wrap the model without it."
            )


def wrapped_parameters(ddp: Any) -> list[Tensor]:
    """Those that the wrapper has seen, and so has made equal on all ranks."""
    return list(ddp._module_parameters)


def fits(ddp: Any, tensors: list[Tensor]) -> bool:
    """Whether nothing shows that `tensors` were edited by hand since they were wrapped."""
    reduced = ddp._get_ddp_logging_data()["num_parameter_tensors"]
    trainable = sum(tensor.requires_grad for tensor in tensors)
    return trainable == reduced and set(tensors) == set(wrapped_parameters(ddp))


def own_parameters(ddp: Any) -> dict[str, Tensor]:
    """Those that its module has now."""
    named = ddp.module.named_parameters()
    return {name: tensor for name, tensor in named if name not in ddp.parameters_to_ignore}


def shared_buffers(ddp: Any) -> dict[str, Tensor]:
    """Those that the wrapper keeps equal to rank 0's."""
    ddp._assign_modules_buffers()
    return dict(ddp.named_module_buffers) if ddp.broadcast_buffers else {}


def fills_unused(ddp: Any) -> bool:
    """Whether the reducer may set a gradient without running its parameter's hooks."""
    return bool(ddp.find_unused_parameters or ddp.static_graph)


def has_uneven_inputs(ddp: Any) -> bool:
    """Whether `Join` was used, under which ranks take different numbers of steps."""
    return bool(ddp._join_config.enable)


def tensors_in(output: Any) -> list[Tensor]:
    return list(nn.parallel.distributed._find_tensors(output))


def after_backward(callback: Callable[[], None]) -> None:
    """Queue `callback` for the end of the running backward pass, as a reducer does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def requiring_grad(tensors: Iterable[Tensor]) -> Iterator[None]:
    off = [tensor.requires_grad_(True) for tensor in tensors if not tensor.requires_grad]
    try:
        with torch.enable_grad():
            yield
    finally:
        for tensor in off:
            tensor.requires_grad_(False)


def arm(ddp: Any, loss: Tensor) -> None:
    searches = ddp.find_unused_parameters and not ddp.static_graph
    ddp.reducer.prepare_for_backward([loss] if searches else [])


def rebuild(ddp: Any, members: dict[str, Tensor], *, accumulating: bool) -> None:
    """Put a reducer for `members` in the old one's place. It takes no collective."""
    if not members:  # A reducer needs one. It stays idle, as this never gets a gradient.
        members = {"": torch.zeros(1, device=ddp.device, requires_grad=True)}
    tensors = list(members.values())
    lookups = (m for m in ddp.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = {id(lookup.weight) for lookup in lookups if lookup.sparse}
    hook_name = ddp._get_ddp_logging_data().get("comm_hook")
    ddp._remove_autograd_hooks()
    ddp._module_parameters = list(own_parameters(ddp).values())
    ddp._has_rebuilt_buckets = False
    are_sparse = [id(tensor) in sparse for tensor in tensors]
    ddp._ddp_init_helper(tensors, are_sparse, dict(enumerate(members)), ddp.static_graph)
    _carry_hooks_over(ddp, hook_name)
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    elif ddp.find_unused_parameters and accumulating:
        # The old reducer knew which were used under no_sync. Unarmed, this only notes a gradient.
        for position in range(len(tensors)):
            ddp.reducer._autograd_hook(position)


def _carry_hooks_over(ddp: Any, hook_name: str | None) -> None:
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
        if hasattr(state, "start_powerSGD_iter"):
            # PowerSGD remembers by bucket, and buckets settle only after two passes.
            state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)
            state.error_dict, state.p_memory_dict, state.q_memory_dict = {}, {}, {}
    for builtin in dist.BuiltinCommHookType.__members__.values():
        if str(builtin) == hook_name:  # The log is the only record of these.
            ddp._register_builtin_comm_hook(builtin)
