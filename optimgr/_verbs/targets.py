"""From what a caller names to the tensors and modules that it means."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, filterfalse, islice
from typing import Any, TypeAlias, cast

import attrs
from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._errors import InvalidTypeError, InvalidValueError, UnknownNameError, suggest
from optimgr._native.modules import FABRIC_UNDER, children, peel
from optimgr._table import Group, GroupRecord, Tables, groups, model as tree, rewriting, slots_of

Target: TypeAlias = "Tensor | nn.Module | Group | str | Iterable[Target]"

_Parents = dict[nn.Module, nn.Module | None]
_PAIR = str, Tensor
_FABRICS_STEP = re.compile(rf"\b({'|'.join(FABRIC_UNDER)})(\.|$)")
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


def select(tables: Tables, target: "Target | None", *, naming: bool = False) -> Selection:
    """With `naming`, a lone `(name, tensor)` is a named tensor, and not two targets."""
    selection = Selection()
    if target is None:
        _spell(selection, chain.from_iterable(record.params for record in records_of(tables)))
    else:
        _collect(
            tables, selection, [*target] if isinstance(target, tuple) and not naming else target
        )
    return selection


def rereadable(target: Any) -> Any:
    """With lists in the place of iterators."""
    if isinstance(target, Iterator) or type(target) is list:
        return list(map(rereadable, target))
    return tuple(map(rereadable, target)) if type(target) is tuple else target


def records_of(tables: Tables) -> list[GroupRecord]:
    """In the order of the manager's `param_groups`."""
    return [record for table in tables for record in table.groups.records]


def slots_in(tables: Tables, tensors: list[Tensor]) -> list[Ints]:
    """For each table, the slots of those that it has."""
    return [(slots := slots_of(table, tensors))[slots.nonzero()] for table in tables]


def unmanaged(tables: Tables, tensors: Iterable[Tensor]) -> list[Tensor]:
    for table in tables:
        tensors = list(filterfalse(table.slot_of, tensors))
    return list(tensors)


def managed(tables: Tables, selection: Selection) -> list[Ints]:
    """The slots of the managed tensors among those selected. Refuses if all are others."""
    parts = slots_in(tables, tensors := selection.tensors)
    if tensors and not any(map(len, parts)):
        what = tables[0].describe(tensors[0])
        what += f" and the {len(tensors) - 1} others named are" if len(tensors) > 1 else " is"
        raise InvalidValueError(
            f"{what[0].upper()}{what[1:]} not managed. Call add() first, or sync() if the model "
            "or param_groups were edited by hand. A string names what is in the model now."
        )
    return parts


def slots_named(tables: Tables, target: "Target | None") -> list[Ints]:
    return managed(tables, select(tables, target))


def names_only_managed(tables: Tables, target: object) -> bool:
    if not isinstance(target, str | nn.Module):
        return any(table.slot_of(target) for table in tables)
    try:
        tensors = select(tables, target).tensors
    except UnknownNameError:
        return False
    return bool(tensors) and not unmanaged(tables, tensors)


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


def _collect(tables: Tables, selection: Selection, target: Any) -> None:
    if isinstance(target, Tensor):
        selection.found[id(target)] = target
    elif isinstance(target, nn.Module):
        root = None if tables[0].model is None else peel(tables[0].model)
        _collect_module(selection, peel(target), None if root is peel(target) else root)
    elif isinstance(target, Group):
        selection.found.update({id(p): p for p in groups.find(records_of(tables), target).params})
    elif isinstance(target, str):
        _collect_string(tables, selection, target)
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
                _collect(tables, selection, item)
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


def _collect_string(tables: Tables, selection: Selection, text: str) -> None:
    model = tables[0].model
    if text.startswith("group:"):
        _spell(selection, groups.find(records_of(tables), text.removeprefix("group:")).params)
    elif model is not None and (item := tree.look_up(model, text)) is not None:
        if isinstance(item, Tensor):
            _spell(selection, [item], text)
        else:
            _collect_module(selection, item, _parent_of(model, text))
    elif bearers := [t.tensors[t.names.bearers[text]] for t in tables if text in t.names.bearers]:
        _spell(selection, bearers)
    elif model is not None and (rewritten := rewriting.look_up(model, text)):
        _spell(selection, rewritten, text)
    elif (bare := _FABRICS_STEP.sub("", text).rstrip(".")) != text.rstrip("."):
        _collect(tables, selection, bare or model)
    else:
        _collect_pattern(tables, selection, text)


def _collect_pattern(tables: Tables, selection: Selection, pattern: str) -> None:
    """Match whole names and the paths above them. `*` also crosses dots."""
    model, given = tables[0].model, chain.from_iterable(each.names.bearers for each in tables)
    matches = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}").match
    stem = re.split(r"[*?[]", pattern)[0].rpartition(".")[0]
    root = tree.look_up(model, stem) if stem and model is not None else None
    if isinstance(root, nn.Module) and not any(map(matches, given)):
        items, outside = _items_in(root, stem), dict[str, Tensor]()  # Nothing elsewhere can match.
    else:
        items, outside = _all_names(tables)
    paths = [path for path in items if any(map(matches, _names_for(model, path)))]
    others = list(filter(matches, outside))
    if not paths and not others:
        labels = [f"group:{record.name}" for record in records_of(tables)]
        hint = suggest(pattern, [*labels, *chain(*_all_names(tables))][:_MOST_NAMES_COMPARED])
        if f"group:{pattern}" in labels:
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


def _names_for(model: nn.Module | None, path: str) -> Iterator[str]:
    """Beside its own, the name from before a rewriting, and that within Fabric's wrapper."""
    yield path
    known = rewriting.as_known(path)
    if model is not None and known != path and tree.look_up(model, known) is None:
        yield from [known] if rewriting.look_up(model, known) else []
    if model is not None and FABRIC_UNDER[0] in children(model):
        yield f"{FABRIC_UNDER[0]}.{path}"


def _items_in(root: nn.Module | None, path: str) -> dict[str, Tensor | nn.Module]:
    below = islice(tree.modules(root, path), 1, None)
    return {**dict(below), **dict(tree.parameters(root, path))}


def _all_names(tables: Tables) -> tuple[dict[str, Tensor | nn.Module], dict[str, Tensor]]:
    """What is in the model, and the managed tensors that are not."""
    items = _items_in(tables[0].model, "")
    inside = set(map(id, items.values()))
    everyone = ((table, slot) for table in tables for slot in table.everything().tolist())
    outside = ((table, slot) for table, slot in everyone if id(table.tensors[slot]) not in inside)
    return items, {table.fallback_name(slot): table.tensors[slot] for table, slot in outside}
