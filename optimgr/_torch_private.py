"""Private torch APIs, gathered so that an upgrade has one file to read.

Those of schedulers, GradScaler, DDP, FSDP, shadow modules and tensor subclasses stay with the code
that is about nothing else.
"""

import ctypes
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

F = TypeVar("F", bound=Callable[..., Any])

NormLayer = nn.modules.batchnorm._NormBase
increment_each = torch._C._increment_version  # Of a list of tensors, with no Python around it.


def never_compiled(function: F) -> F:
    """Keep `torch.compile` out of `function` and all that it calls.

    It marks the function itself. torch's own decorator wraps it, at a tenth of a small step's time.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # Or a compiled caller would inline it.
    return function


def is_dispatch_watched() -> bool:
    """Whether a tracer or another mode must see every operation."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


# Optimizers


def step_without_hooks(optimizer: Optimizer, *args: Any) -> Any:
    """Run the optimizer's own arithmetic. The caller has fired, or will fire, its step hooks."""
    step: Any = type(optimizer).step
    return (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, *args)


def has_patched_step(optimizer: Optimizer) -> bool:
    """Whether someone other than a scheduler, which only takes note, has replaced its `step`."""
    step = vars(optimizer).get("step")
    return step is not None and not (
        hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step
    )


def is_step_watched(optimizer: Optimizer, *, ours: int) -> bool:
    """Whether a profiler is on, or there are step hooks besides `ours` many pre-hooks."""
    return bool(
        len(optimizer._optimizer_step_pre_hooks) > ours
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )


def with_step_hooks(step: F) -> F:
    """`step(optimizer, ...)` inside the global step hooks, the optimizer's and a profiler range."""
    return cast(F, Optimizer.profile_hook_step(step))


def note_stepped(optimizer: Optimizer) -> None:
    """Tell schedulers, which warn if they are stepped first, that `optimizer` has stepped."""
    vars(optimizer)["_opt_called"] = True


def hook_tables() -> dict[str, OrderedDict[int, Any]]:
    """The attributes behind `register_*state_dict_*_hook`, which `Optimizer.__init__` makes."""
    return {
        f"_optimizer_{call}_{moment}_hooks": OrderedDict()
        for call in ("state_dict", "load_state_dict")
        for moment in ("pre", "post")
    }


def registered_hooks(optimizer: Optimizer, kind: str) -> list[Callable[..., Any]]:
    """The hooks of one `kind`, such as `"state_dict_pre"`."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


# Gradient hooks


def add_gradient_hook(tensor: Tensor, key: Hashable, hook: Callable[[Tensor], None]) -> None:
    """As `register_post_accumulate_grad_hook`, but with no handle and also on a frozen tensor."""
    hooks = tensor._post_accumulate_grad_hooks
    # Assigned even if it is there already, because `swap_tensors` unbinds it from autograd.
    tensor._post_accumulate_grad_hooks = hooks = OrderedDict() if hooks is None else hooks
    hooks[key] = hook


def gradient_hooks(tensor: Tensor) -> dict[Any, Callable[[Tensor], None]]:
    """The live table of hooks that run once `tensor.grad` has been accumulated."""
    return tensor._post_accumulate_grad_hooks or {}


def run_own_gradient_hooks(tensor: Tensor) -> None:
    """Run the hooks that `add_gradient_hook` put there. torch's keys are ints, and ours are not."""
    for key, hook in list(gradient_hooks(tensor).items()):
        if not isinstance(key, int):
            hook(tensor)


def body_of(tensor: Tensor) -> int:
    """The address of the tensor's C++ object, which `swap_tensors` changes."""
    return tensor._cdata


def version_of(tensor: Tensor) -> int:
    """How often the tensor was changed in place."""
    return 0 if tensor.is_inference() else tensor._version


# Modules


def peel(module: nn.Module) -> nn.Module:
    """The module inside wrappers that put a prefix before its names."""
    while True:
        inner = module._modules.get("_orig_mod")
        if inner is None:
            inner = module._modules.get("_checkpoint_wrapped_module")
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            inner = module.module
        if inner is None:
            return module
        module = inner


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The live table of direct submodules, aliases included."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The live table of direct parameters, tied ones included."""
    return module._parameters


# Memory


def _holders(tensor: Tensor) -> tuple[int, ...]:
    if tensor.layout is not torch.strided:
        return ()  # Its memory cannot be watched, so it counts as observed.
    storage = tensor.untyped_storage()
    return (
        sys.getrefcount(tensor),
        tensor._use_count(),  # type: ignore[attr-defined]
        sys.getrefcount(storage),
        torch._C._storage_Use_Count(storage._cdata),
    )


def _census(table: Mapping[Any, dict[str, Any]], key: Any) -> tuple[int, set[tuple[int, ...]]]:
    entry = table[key]
    return sys.getrefcount(entry), {_holders(v) for v in entry.values() if isinstance(v, Tensor)}


# Measured, because what a reference count includes differs between Python and torch versions.
_ENTRY_ALONE, _TENSOR_ALONE = _census({0: {"": torch.empty(1, device="cpu")}}, 0)


def is_unobserved(table: Mapping[Any, dict[str, Any]], key: Any) -> bool:
    """Whether only `table` can reach the dict `table[key]`, its tensors and their memory."""
    references, holders = _census(table, key)
    return references == _ENTRY_ALONE and holders <= _TENSOR_ALONE


def links() -> dict[str, int]:
    """How a tensor's objects point to each other, as the index of a word, or 0 if not found.

    They are found by trial, and serve only to prefetch.
    """

    def words(address: int, count: int = 8) -> list[int]:
        return list((ctypes.c_int64 * count).from_address(address))

    def index(among: list[Any], word: Any) -> int:
        return among.index(word) if among.count(word) == 1 else 0

    with torch.inference_mode(False):
        tensor, gradient = torch.empty(1, device="cpu"), torch.empty(1, device="cpu")
    before = words(tensor._cdata)
    tensor.grad = gradient
    after = words(tensor._cdata)
    data = index([old == 0 and new > 1 << 16 for old, new in zip(before, after, strict=True)], True)
    return {
        "to_body": index(words(id(tensor), Tensor.__basicsize__ // 8), tensor._cdata),
        "to_storage": index(after, tensor.untyped_storage()._cdata),
        "to_autograd": data,
        "to_grad": index(words(after[data]), gradient._cdata) if data else 0,
    }


def openmp_fork() -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that torch uses, or 0 if it has none."""
    fork = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if fork is None else ctypes.cast(fork, ctypes.c_void_p).value or 0


def dlpack_describer() -> int:
    """The address of torch's C function that describes a tensor, or 0 where there is none."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return 0
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(table).value != 1:  # The major version fixes the offsets.
        return 0
    return ctypes.c_void_p.from_address(table + 40).value or 0
