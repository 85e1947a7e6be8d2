"""From what a caller names to the tensors and modules that it means."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any, TypeAlias, cast

import attrs
from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._errors import InvalidTypeError, InvalidValueError, UnknownNameError, suggest
from optimgr._native.modules import peel
from optimgr._table import Group, ParamTable, model as tree, slots_of

Target: TypeAlias = "Tensor | nn.Module | Group | str | Iterable[Target]"

_Parents = dict[nn.Module, nn.Module | None]
_PAIR = str, Tensor
_MOST_NAMES_COMPARED = 20_000  # For a suggestion; each takes some microseconds.


@attrs.define
class Selection:
    """Tensors are keyed by `id`, in the order in which they were named."""

    found: dict[int, Tensor] = attrs.Factory(dict)
    given: dict[int, str] = attrs.Factory(dict)  # Names that came with the tensors.
    spelled: dict[int, str | None] = attrs.Factory(dict)  # Named by string; its path, if known.
    modules: list[tuple[nn.Module, nn.Module | None]] = attrs.Factory(list)  # With their parents.

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.found.values())


def select(table: ParamTable, target: "Target | None", *, naming: bool = False) -> Selection:
    """With `naming`, a lone `(name, tensor)` is a named tensor, and not two targets."""
    selection = Selection()
    if target is None:
        _spell(selection, chain.from_iterable(record.params for record in table.groups.records))
    else:
        _collect(
            table, selection, [*target] if isinstance(target, tuple) and not naming else target
        )
    return selection


def managed(table: ParamTable, selection: Selection) -> Ints:
    """The slots of the managed tensors among those selected. Refuses if all are others."""
    tensors = selection.tensors
    slots = slots_of(table, tensors)
    slots = slots[slots.nonzero()]
    if tensors and not len(slots):
        what = table.describe(tensors[0])
        what += f" and the {len(tensors) - 1} others named are" if len(tensors) > 1 else " is"
        raise InvalidValueError(
            f"{what[0].upper()}{what[1:]} not managed. Call add() first, or sync() if the model "
            "or param_groups were edited by hand. A string names what is in the model now."
        )
    return slots


def slots_named(table: ParamTable, target: "Target | None") -> Ints:
    return managed(table, select(table, target))


def names_only_managed(table: ParamTable, target: object) -> bool:
    if not isinstance(target, str | nn.Module):
        return bool(table.slot_of(target))
    try:
        slots = table.slots_of(select(table, target).tensors)
    except UnknownNameError:
        return False
    return len(slots) > 0 and bool(slots.all())


def covered_modules(model: nn.Module | None, selection: Selection) -> _Parents:
    """Each module, with its parent, inside one that is named or has all its parameters spelt."""
    roots, spelled, covered = list(selection.modules), selection.spelled, _Parents()
    if model is not None and spelled:
        paths = [path for path in spelled.values() if path is not None]
        if len(paths) < len(spelled):
            paths = [path for path, p in tree.parameters(model) if id(p) in spelled]
        for path in sorted({p[: dot.start()] for p in paths for dot in re.finditer(r"^|\.", p)}):
            if all(id(p) in spelled for _, p in tree.parameters(_module_at(model, path))):
                roots.append((_module_at(model, path), _parent_of(model, path)))
    for root, parent in roots:
        covered.setdefault(root, parent)
        covered.update(tree.parents_within(root))
    return covered


def _module_at(model: nn.Module, path: str) -> nn.Module:
    return cast(nn.Module, tree.look_up(model, path) if path else peel(model))


def _parent_of(model: nn.Module, path: str) -> nn.Module | None:
    return _module_at(model, path.rpartition(".")[0]) if path else None


def _collect(table: ParamTable, selection: Selection, target: Any) -> None:
    if isinstance(target, Tensor):
        selection.found[id(target)] = target
    elif isinstance(target, nn.Module):
        root = None if table.model is None else peel(table.model)
        _collect_module(selection, peel(target), None if root is peel(target) else root)
    elif isinstance(target, Group):
        selection.found.update({id(p): p for p in table.groups.find(target).params})
    elif isinstance(target, str):
        _collect_string(table, selection, target)
    elif isinstance(target, Mapping):
        for name, item in target.items():
            _collect_named(selection, name, item)
    elif isinstance(target, tuple) and len(target) == 2 and all(map(isinstance, target, _PAIR)):
        _collect_named(selection, *target)
    elif isinstance(target, Iterable) and not isinstance(target, bytes):
        for item in target:
            if isinstance(item, Tensor):
                selection.found[id(item)] = item
            else:
                _collect(table, selection, item)
    else:
        raise InvalidTypeError(
            "A target is a tensor, a module, a Group, a string or an iterable of these, "
            f"not {type(target).__name__}."
        )


def _collect_module(selection: Selection, module: nn.Module, parent: nn.Module | None) -> None:
    selection.modules.append((module, parent))
    selection.found.update({id(tensor): tensor for _, tensor in tree.parameters(module)})


def _collect_named(selection: Selection, name: Any, item: Any) -> None:
    if not (isinstance(name, str) and isinstance(item, Tensor | nn.Module)):
        raise InvalidTypeError(
            "A mapping must go from names to tensors or modules, not from "
            f"{type(name).__name__} to {type(item).__name__}. To add a group written as a dict, "
            "call add_param_group()."
        )
    if isinstance(item, nn.Module):
        selection.modules.append((peel(item), None))
    for path, tensor in [(name, item)] if isinstance(item, Tensor) else tree.parameters(item, name):
        selection.found[id(tensor)] = tensor
        selection.given.setdefault(id(tensor), path)


def _spell(selection: Selection, tensors: Iterable[Tensor], path: str | None = None) -> None:
    for tensor in tensors:
        selection.found[id(tensor)] = tensor
        selection.spelled[id(tensor)] = path


def _collect_string(table: ParamTable, selection: Selection, text: str) -> None:
    model = table.model
    if text.startswith("group:"):
        _spell(selection, table.groups.find(text.removeprefix("group:")).params)
    elif model is not None and (item := tree.look_up(model, text)) is not None:
        if isinstance(item, Tensor):
            _spell(selection, [item], text)
        else:
            _collect_module(selection, item, _parent_of(model, text))
    elif slot := table.names.bearers.get(text):
        _spell(selection, [table.tensors[slot]])
    else:
        _collect_pattern(table, selection, text)


def _collect_pattern(table: ParamTable, selection: Selection, pattern: str) -> None:
    """Match whole names and the paths above them. `*` also crosses dots."""
    model = table.model
    matches = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}").match
    stem = re.split(r"[*?[]", pattern)[0].rpartition(".")[0]
    root = tree.look_up(model, stem) if stem and model is not None else None
    if isinstance(root, nn.Module) and not any(map(matches, table.names.bearers)):
        items, outside = _items_in(root, stem), dict[str, Tensor]()  # Nothing elsewhere can match.
    else:
        items, outside = _all_names(table)
    paths, others = list(filter(matches, items)), list(filter(matches, outside))
    if not paths and not others:
        groups = [f"group:{record.name}" for record in table.groups.records]
        hint = suggest(pattern, [*groups, *chain(*_all_names(table))][:_MOST_NAMES_COMPARED])
        if table.groups.by_name(pattern):
            hint = f" For the group of that name, write 'group:{pattern}'."
        elif not hint and model is None:
            hint = " To use a model's names, pass it to OptimizerManager."
        raise UnknownNameError(f"{pattern!r} matches no parameter and no module.{hint}")
    for path in paths:
        if isinstance(item := items[path], Tensor):
            _spell(selection, [item], path)
        elif model is not None and not ("." in path and matches(path.rpartition(".")[0])):
            _collect_module(selection, item, _parent_of(model, path))
    _spell(selection, map(outside.__getitem__, others))


def _items_in(root: nn.Module | None, path: str) -> dict[str, Tensor | nn.Module]:
    below = islice(tree.modules(root, path), 1, None)
    return {**dict(below), **dict(tree.parameters(root, path))}


def _all_names(table: ParamTable) -> tuple[dict[str, Tensor | nn.Module], dict[str, Tensor]]:
    """What is in the model, and the managed tensors that are not."""
    items = _items_in(table.model, "")
    inside, slots = set(map(id, items.values())), table.everything().tolist()
    outside = (slot for slot in slots if id(table.tensors[slot]) not in inside)
    return items, {table.fallback_name(slot): table.tensors[slot] for slot in outside}
