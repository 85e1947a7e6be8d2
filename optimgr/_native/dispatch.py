"""Seeing each operator that torch runs, below autograd and the composite functions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Arguments = dict[str, Any]


class Operator(NamedTuple):
    name: str  # Without its overload. Empty for one that is not torch's own.
    arguments: tuple[str, ...]
    written: tuple[str, ...]  # Those that it changes in place.
    overloads: Callable[..., Any]  # Picks the overload that fits its arguments.
    copies_a_view: bool


@functools.cache
def _operator(func: Any) -> Operator | None:
    if (schema := getattr(func, "_schema", None)) is None:
        return None  # Control flow, such as `torch.cond`.
    return Operator(
        schema.name.removeprefix("aten::") if func.namespace == "aten" else "",
        tuple(each.name for each in schema.arguments),
        tuple(
            each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write
        ),
        func.overloadpacket,
        torch.Tag.view_copy in func.tags,
    )


class Watching(TorchDispatchMode):
    """While it is entered, `watch(operator, arguments, run)` runs each operator of this thread."""

    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[Operator, Arguments, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (operator := _operator(func)) is None:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # There, composite functions arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        arguments = dict(zip(operator.arguments, args, strict=False), **kwargs)
        return self._watch(operator, arguments, functools.partial(func, *args, **kwargs))
