"""A *shadow* of a module: new module objects around detached aliases of its weights.

Toggling `requires_grad` or `functional_call` would be undone by the time activation checkpointing
runs the forward again, whereas a graph keeps its shadow for as long as it needs it.
"""

import copy
import weakref
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, jit, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from optimgr._errors import ConflictError, InvalidTypeError
from optimgr._native import require

# By name, because importing these classes is slow and not every build of torch has them.
_SHARDED = frozenset({"FSDPModule", "FullyShardedDataParallel"})
_COMPILED = "OptimizedModule"
_TABLES = "_parameters _buffers _modules _non_persistent_buffers_set"


class Shadows:
    """The stand-ins for one module's layers and tensors, and for all that refers to them."""

    def __init__(self, root: nn.Module) -> None:
        require("detached()", root, _TABLES)
        self._made: dict[int, Any] = {}
        inner = {module: _unwrapped(module) for module in root.modules()}
        for name, module in root.named_modules():
            check(name, module)
            if inner[module] is module:
                self._add(name, module)
        self._made |= {id(module): self._made[id(layer)] for module, layer in inner.items()}
        for layer in dict.fromkeys(inner.values()):
            self._fill(layer)

    def of(self, value: Any) -> Any:
        """The stand-in for `value`, which is `value` itself if it leads to nothing shadowed."""
        if id(value) not in self._made:
            self._made[id(value)] = value  # Ends the search if `value` leads back to itself.
            self._made[id(value)] = self._redirected(value)
        return self._made[id(value)]

    def _add(self, path: str, module: nn.Module) -> None:
        self._made[id(module)] = object.__new__(_shadow_class(module))
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None or id(tensor) in self._made:
                continue
            if is_lazy(tensor):
                raise ConflictError(
                    f"{_describe(path, module)} has not initialised its {name!r} yet. Call the "
                    "module once before its detached pass."
                )
            is_weight = name in module._parameters
            self._made[id(tensor)] = _alias(tensor) if is_weight else tensor.detach().clone()

    def _fill(self, module: nn.Module) -> None:
        state = {name: self.of(value) for name, value in vars(module).items()}
        # What the shadow assigns during its forward must not land in the module.
        for name in _TABLES.split():
            state[name] = copy.copy(state[name])
        state.pop("_compiled_call_impl", None)
        vars(self.of(module)).update(state)

    def _redirected(self, value: Any) -> Any:
        match value:
            case Tensor(_base=nn.Parameter() as base) if self.of(base) is not base:
                return value.detach()
            case dict() if self._affects(*value.values()):
                mapping = copy.copy(value)
                mapping.update({key: self.of(item) for key, item in value.items()})
                return mapping
            case list() | tuple() if self._affects(*value):
                return getattr(value, "_make", type(value))([self.of(item) for item in value])
            case weakref.ref() if self._affects(value()):  # Recurrent layers watch their weights.
                return weakref.ref(self.of(value()))
            case MethodType() if self._affects(value.__self__):
                return MethodType(value.__func__, self.of(value.__self__))
            case partial() if self._affects(value.func, value.args, value.keywords):
                return partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
            case FunctionType():
                return self._function(value)
        return value

    def _function(self, function: FunctionType) -> Any:
        if (uncompiled := getattr(function, "_torchdynamo_orig_callable", None)) is not None:
            return self.of(uncompiled) if self._affects(uncompiled) else function
        cells = function.__closure__ or ()
        defaults = function.__defaults__, function.__kwdefaults__
        if not self._affects(*map(_contents, cells), *defaults):
            return function
        pairs = zip(cells, map(_contents, cells), strict=True)
        closure = tuple(CellType(self.of(held)) if self._affects(held) else c for c, held in pairs)
        twin = FunctionType(function.__code__, function.__globals__, closure=closure)
        twin.__defaults__, twin.__kwdefaults__ = map(self.of, defaults)
        return twin

    def _affects(self, *values: Any) -> bool:
        return any(self.of(value) is not value for value in values)


def check(path: str, module: nn.Module) -> None:
    if any(cls.__name__ in _SHARDED for cls in type(module).__mro__):
        raise ConflictError(
            f"{_describe(path, module)} is sharded by FSDP, which swaps its weights during the "
            "pass, so they cannot be detached. Turn their requires_grad off around the call."
        )
    if isinstance(module, jit.ScriptModule):
        raise InvalidTypeError(
            f"{_describe(path, module)} is TorchScript, which keeps its weights out of reach. "
            "Pass the module that it was made from."
        )


def _describe(path: str, module: nn.Module) -> str:
    kind = type(module).__name__
    return f"Layer {path!r} ({kind})" if path else f"The module ({kind})"


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, DistributedDataParallel):
        return _unwrapped(module.module)
    if type(module).__name__ == _COMPILED:
        return _unwrapped(module.get_submodule("_orig_mod"))
    return module


def _shadow_class(module: nn.Module) -> type[nn.Module]:
    if not parametrize.is_parametrized(module):
        return type(module)
    # Under `parametrize.cached()`, torch's properties would share a cache with the real module.
    names = module.get_submodule("parametrizations")._modules
    uncached = {n: property(partial(lambda n, it: it.parametrizations[n](), n)) for n in names}
    return type(type(module).__name__, (type(module),), uncached)


def _alias(weight: Tensor) -> Tensor:
    """The same memory and version counter, class and attributes, without the gradient."""
    kind = type(weight) if isinstance(weight, nn.Parameter) else nn.Parameter
    alias: Tensor = nn.Parameter.__new__(kind, weight.detach(), False)
    vars(alias).update(vars(weight) | vars(alias))
    return alias


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
