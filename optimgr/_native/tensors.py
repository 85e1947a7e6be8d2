"""Tensors' gradient hooks, versions and holders, and staying out of the way of tracers."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from optimgr._native import private, require

Hook = Callable[[Tensor], None]

_HAS_HOOK_TABLE = hasattr(Tensor, "_post_accumulate_grad_hooks")
_own_tables = WeakTensorKeyDictionary()  # Where it has none, each behind one public hook.
_graph_task = private("_C._current_graph_task_id", lambda: 0)
_is_backward_whole = private("autograd._is_checkpoint_valid", lambda: True)

# Of a list of tensors. The private one has no Python around it.
increment_versions = private("_C._increment_version", torch.autograd.graph.increment_version)
# The address of a tensor's C++ object, which `swap_tensors` changes.
body_of: Callable[[Tensor], int] = private("Tensor._cdata.__get__", Tensor.data_ptr)
_version = private("Tensor._version.__get__", lambda _: 0)
_lazy_clone, _WORTH_SHARING = private("_lazy_clone"), 1 << 17  # Bytes.
_indices, _values = private("Tensor._indices"), private("Tensor._values")
# From a subclass of `Tensor`, a shape and strides, an instance that has no storage.
without_memory: Callable[..., Any] = private(
    "Tensor._make_wrapper_subclass",
    lambda *_, **__: require("parts", Tensor, "_make_wrapper_subclass"),
)
# A context in which autograd notes no view or write. `sparse_entries` takes a third as long there.
unrecorded = private("_C._AutoDispatchBelowADInplaceOrView", torch.no_grad)
F = TypeVar("F", bound=Callable[..., Any])
_modes = private("_C._len_torch_dispatch_stack", lambda: 1)
# Whether `torch.vmap` or another of `torch.func`'s transforms is running.
is_transformed: Callable[[], bool] = private("_C._are_functorch_transforms_active", lambda: False)


def version_of(tensor: Tensor) -> int:
    """How often the tensor was changed in place, or 0 if that is not known."""
    return 0 if tensor.is_inference() else int(_version(tensor))


def add_to_each(tensors: list[Tensor], number: int) -> None:
    if add := private("_foreach_add_"):
        add(tensors, number)
    else:
        for tensor in tensors:
            tensor.add_(number)


def fill_each(tensors: list[Tensor], numbers: list[float]) -> None:
    if (zero := private("_foreach_zero_")) and (add := private("_foreach_add_")):
        zero(tensors)
        add(tensors, numbers)
    else:
        for tensor, number in zip(tensors, numbers, strict=True):
            tensor.fill_(number)


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor. The public way would first sum and sort them."""
    if _indices and _values:
        return _indices(tensor), _values(tensor)
    tensor = tensor.detach().coalesce()
    return tensor.indices(), tensor.values()


def applying(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Its `apply`, without the Python that prepares for `torch.func`'s transforms."""
    return cast(Any, super(torch.autograd.Function, function)).apply  # type: ignore[no-any-return]


def make_resizable(part: torch.UntypedStorage) -> torch.UntypedStorage:
    """Let a slice of another storage be resized, as offloading code does, by first copying it."""
    if hasattr(part, "_swap_data_ptr_"):
        vars(part)["resize_"] = MethodType(_resize, weakref.ref(part))
    return part


def _resize(held: Any, size: int) -> Any:
    part = held()
    part._swap_data_ptr_(part.clone())
    vars(part).clear()
    return part.resize_(size)


def may_be_in_backward() -> bool:
    """Whether this thread is running a backward pass, for its own sake or another's."""
    return bool(_graph_task() != -1)


def is_backward_partial() -> bool:
    """Whether the running pass is for some inputs alone, as far as that can be told."""
    return not _is_backward_whole()


# Hooks that run once `tensor.grad` has been accumulated


def add_gradient_hook(tensor: Tensor, key: Hashable, hook: Hook) -> None:
    """It needs no handle, also takes a frozen tensor, and runs before hooks that might step."""
    hooks = tensor._post_accumulate_grad_hooks if _HAS_HOOK_TABLE else _own_tables.get(tensor)
    # A plain dict would not do: torch's handles refer to it weakly.
    is_first, hooks = hooks is None, OrderedDict() if hooks is None else hooks
    hooks[key] = hook
    for theirs in () if is_first else [other for other in hooks if isinstance(other, int)]:
        hooks[theirs] = hooks.pop(theirs)
    if _HAS_HOOK_TABLE:  # Even if it is there already, as `swap_tensors` unbinds it from autograd.
        tensor._post_accumulate_grad_hooks = hooks
    elif is_first:
        _own_tables[tensor], trains = hooks, tensor.requires_grad
        tensor.requires_grad_().register_post_accumulate_grad_hook(run_own_gradient_hooks)
        tensor.requires_grad_(trains)


def hook_new_leaf(leaf: Tensor, before: Hook, after: Hook) -> None:
    """Around the accumulation of its gradient. torch's handles would take most of the time."""
    if _HAS_HOOK_TABLE:
        leaf._backward_hooks = OrderedDict(own=before)
        leaf._post_accumulate_grad_hooks = OrderedDict(own=after)
    else:
        leaf.register_hook(before)
        leaf.register_post_accumulate_grad_hook(after)


def gradient_hooks(tensor: Tensor) -> dict[Any, Hook]:
    """The live table, if the tensor has one."""
    hooks = tensor._post_accumulate_grad_hooks if _HAS_HOOK_TABLE else _own_tables.get(tensor)
    return {} if hooks is None else hooks


def run_own_gradient_hooks(tensor: Tensor) -> None:
    """Run the hooks that `add_gradient_hook` put there. torch's keys are ints, and ours are not."""
    for key, hook in list(gradient_hooks(tensor).items()):
        if not isinstance(key, int):
            hook(tensor)


# Who can reach a tensor


def _holders(tensor: Tensor) -> tuple[int, ...]:
    if tensor.layout is not torch.strided:
        return ()  # Its memory cannot be watched, so it counts as observed.
    storage = tensor.untyped_storage()
    in_torch = tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]
    return sys.getrefcount(tensor), sys.getrefcount(storage), *in_torch


def _census(table: Mapping[Any, dict[str, Any]], key: Any) -> tuple[int, set[tuple[int, ...]]]:
    entry = table[key]
    return sys.getrefcount(entry), {_holders(v) for v in entry.values() if isinstance(v, Tensor)}


try:  # Measured, because what a reference count includes differs between versions.
    _ENTRY_ALONE, _TENSOR_ALONE = _census({0: {"": torch.empty(1, device="cpu")}}, 0)
except (AttributeError, TypeError):
    _ENTRY_ALONE, _TENSOR_ALONE = 0, set()
_STORAGE_ALONE = {holders[1::2] for holders in _TENSOR_ALONE}
_ALONE_IN_TORCH = {holders[2:] for holders in _TENSOR_ALONE}


def is_unobserved(table: Mapping[Any, dict[str, Any]], key: Any) -> bool:
    """Whether only `table` is known to reach the dict `table[key]`, its tensors and its memory."""
    references, holders = _census(table, key) if _ENTRY_ALONE else (-1, _TENSOR_ALONE)
    return references == _ENTRY_ALONE and holders <= _TENSOR_ALONE


def _references(table: Mapping[Any, Any], key: Any) -> int:
    return sys.getrefcount(table[key])


_IN_ONE_TABLE = _references({0: {}}, 0)


def other_holders(table: Mapping[Any, Any], key: Any) -> int:
    """How many references there are to `table[key]`, or aliases of it, besides that one."""
    found = _references(table, key) - _IN_ONE_TABLE
    return found + (isinstance(value := table[key], Tensor) and has_aliases(value))


def has_aliases(tensor: Tensor) -> bool:
    """Whether anything else may reach its storage: a view, an array, or the storage itself."""
    return not _ENTRY_ALONE or _holders(tensor)[1::2] not in _STORAGE_ALONE


def may_be_in_a_graph(leaf: Tensor) -> bool:
    """A graph that leads to a leaf holds it."""
    return not _ENTRY_ALONE or _holders(leaf)[2] not in [alone[2] for alone in _TENSOR_ALONE]


def lazy_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy. A large one shares its memory until either is written.

    That is only for a temporary, since torch would not notice a write through a raw address.
    """
    if _lazy_clone and tensor.nbytes >= _WORTH_SHARING and type(tensor) is Tensor and tensor.is_cpu:
        is_alone = _ENTRY_ALONE and _holders(tensor)[2:] in _ALONE_IN_TORCH
        storage = tensor.untyped_storage()
        is_all = storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
        if is_alone and is_all and storage.resizable():  # One that numpy has seen is not.
            return _lazy_clone(tensor)  # type: ignore[no-any-return]
    return tensor.clone(memory_format=torch.contiguous_format)


def never_compiled(function: F) -> F:
    """Keep `torch.compile` out of `function` and all that it calls.

    It marks the function itself. torch's own decorator wraps it, at a tenth of a small step's time,
    and imports the compiler.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return cast(F, torch.compiler.disable(function))
    vars(function)["_torchdynamo_disable"] = True  # Or a compiled caller would inline it.
    return function


def is_dispatch_watched() -> bool:
    """Whether a tracer or another mode may need to see every operation."""
    return bool(_modes() or torch.jit.is_tracing())


def encoding_of(tensor: Any) -> dict[str, Tensor]:
    """The tensors in which a subclass keeps its values in another form, as quantised state does."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {}
    held = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    parts = {name: part for name, part in held.items() if isinstance(part, Tensor)}
    is_plain_shard = hasattr(tensor, "device_mesh") and not any(map(encoding_of, parts.values()))
    return {} if is_plain_shard else parts


def with_encoding(tensor: Any, parts: dict[str, Tensor]) -> Tensor:
    """One like `tensor`, on other `parts`."""
    names, context = tensor.__tensor_flatten__()
    held = {name: getattr(tensor, name) for name in names} | parts
    like: Tensor = type(tensor).__tensor_unflatten__(held, context, tensor.shape, tensor.stride())
    return like
