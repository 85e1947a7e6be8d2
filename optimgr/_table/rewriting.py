"""The names that pruning, parametrizations and old-style norms give a weight's parameters."""

import re
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

from optimgr._native.modules import children, own_parameters, peel
from optimgr._table import model as tree

T = TypeVar("T")
_REWRITTEN = re.compile(r"\bparametrizations\.(\w+)\.original\d*$|_orig$|(?<=weight)_[gv]$")
_ONE_FOR_ONE = re.compile(r"(\.original|_orig)$")


def as_known(name: str) -> str:
    """`name` as it was before any rewriting."""
    while (known := _REWRITTEN.sub(r"\1", name)) != name:
        name = known
    return name


def find_renamed(tensors: Mapping[str, T], name: str) -> T | None:
    """What has `name`, or has taken it over through one rewriting or the undoing of one."""
    if name in tensors:
        return tensors[name]
    if not _ONE_FOR_ONE.search(name) and as_known(name) != name:
        return None  # It is one of several that stand for a weight.
    path, _, last = (known := _REWRITTEN.sub(r"\1", name)).rpartition(".")
    forms = known, f"{known}_orig", tree.join(path, f"parametrizations.{last}.original")
    return next((tensors[form] for form in forms if form in tensors), None)


def parametrization(layer: nn.Module, name: str) -> nn.Module | None:
    held = children(layer).get("parametrizations")
    return None if held is None else children(held).get(name)


def standing_for(layer: nn.Module, name: str) -> list[Tensor]:
    """The parameter of that name, or those from which the layer now computes it."""
    if (own := own_parameters(layer).get(name)) is not None:
        return [own]
    if (around := parametrization(layer, name)) is not None:
        return tree.direct_parameters(around)
    endings = ("_orig", "_g", "_v") if name in vars(layer) else ()  # Hooks keep the result there.
    return [tensor for ending in endings for tensor in standing_for(layer, name + ending)]


def look_up(root: nn.Module, path: str) -> list[Tensor]:
    """What stands for a name that was rewritten, or for one whose rewriting was undone."""
    above, _, last = (as_known(path) if _ONE_FOR_ONE.search(path) else path).rpartition(".")
    layer = tree.look_up(root, above) if above else peel(root)
    return standing_for(layer, last) if isinstance(layer, nn.Module) else []
