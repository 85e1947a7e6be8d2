"""Deciding which tensor each saved parameter stands for, and what fits. It changes nothing."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from optimgr._checkpoint import layers
from optimgr._checkpoint.metadata import Kind, Metadata, is_count, outline
from optimgr._checkpoint.reading import WHOLE_ROUTE, Checkpoint
from optimgr._columns import Ints
from optimgr._errors import InvalidValueError, suggest
from optimgr._kernels.layout import NO_SHAPE_YET, Layout
from optimgr._optimizers.known import rule_for
from optimgr._optimizers.rule import Rule
from optimgr._results import LoadResult
from optimgr._table import ParamTable, Tables, keyed, model as tree, rewriting
from optimgr._verbs import membership

_Named = Mapping[str, Tensor]
_MOST_NAMES = 10  # In an error message, of each sort.
_LOST = "its state is not as it was saved"
_OTHER_IDS = "it was saved beside other ids: first load the model that was saved with it"
_CAST = "its state has the dtype"
_DTYPE = re.compile(r"(?<=[:,\[])[a-z]\w*")  # In an outline.
_MOST_STEPS = 1 << 53


class Matching(NamedTuple):
    strict: bool
    by_position: bool


class Fit(NamedTuple):
    members: dict[int, Tensor]  # By position: every tensor that joins its saved group.
    loaded: dict[int, Tensor]  # Those of them that also take their saved state.
    missing: Ints
    held: list[tuple[nn.Module, nn.Module | None]]
    result: LoadResult


class Company(NamedTuple):
    """What one optimizer must know of the manager's others."""

    given: _Named  # The tensors that were given a name, under any of them.
    elsewhere: set[str]  # The names that were saved under the others.


def fit_all(
    tables: Tables, checkpoints: list[Checkpoint], rosters: list[Ints], how: Matching
) -> list[Fit]:
    given = {name: t.tensors[slot] for t in tables for name, slot in t.names.bearers.items()}
    fits, owners = list[Fit](), dict[int, ParamTable]()
    for table, checkpoint, slots in zip(tables, checkpoints, rosters, strict=True):
        others = (other.names or () for other in checkpoints if other is not checkpoint)
        fits.append(_fit(table, checkpoint, slots, Company(given, set().union(*others)), how))
        for p in (
            [*fits[-1].members.values(), *table.tensors_at(fits[-1].missing)] if tables[1:] else ()
        ):
            if (other := owners.setdefault(id(p), table)) is not table:
                raise InvalidValueError(
                    f"This checkpoint would put {table.describe(p)} in both {other.title} and "
                    f"{table.title}. Build the optimizers as they were when saved."
                )
    return fits


def _fit(
    table: ParamTable, checkpoint: Checkpoint, slots: Ints, company: Company, how: Matching
) -> Fit:
    metadata, rule = checkpoint.metadata, table.rule
    from_torch = any(rule_for(cls).stock for cls in type(table.optimizer).__mro__)
    tensors, missing = _match(table, checkpoint, slots, company, by_position=how.by_position)
    members, loaded, causes, unexpected, seen = {}, {}, {}, [], set()
    tables = keyed.of(tensor for tensor in tensors if tensor is not None)
    for position, tensor in enumerate(tensors):
        if tensor is None:
            unexpected.append(position)
        elif id(tensor) in seen:
            causes[position] = "it is tied to another parameter now, and was not when saved"
        else:
            seen.add(id(tensor))
            if not table.slot_of(tensor):
                membership.check_trainable(table, [tensor])
            members[position] = tensor
            kind = metadata.kinds[metadata.kind_of[position]] if metadata else None
            entry = checkpoint.entries[position]
            ids = metadata.ids.get(position) if metadata else None
            if ids and tensor in tables and ids != tables[tensor].directory.digest():
                causes[position] = _OTHER_IDS
            elif cause := _misfit(rule, tensor, entry, kind) or _miscount(entry, from_torch):
                causes[position] = cause
            else:
                loaded[position] = tensor

    wanted = metadata.held if metadata else []
    held = layers.find(table, wanted)
    names = checkpoint.names or []
    if checkpoint.names is None and (unexpected or causes):
        surplus = map(table.names.generated, range(len(slots), len(tensors)))
        names = [*table.names_of(slots), *surplus]
    result = LoadResult(
        missing=tuple(table.names_of(missing)) if len(missing) else (),
        unexpected=(*(names[i] for i in unexpected), *(n for n in wanted if n not in held)),
        mismatched=tuple(names[i] for i in causes),
    )
    if result != LoadResult() and (how.strict or rule.couples_tensors):
        raise InvalidValueError(_explain(table, result, list(causes.values())))
    if rule.couples_tensors:
        _check_history(table, checkpoint, list(members.values()))
    return Fit(members, loaded, missing, list(held.values()), result)


def _misfit(rule: Rule, tensor: Tensor, entry: Mapping[str, Any], kind: Kind | None) -> str | None:
    """Why `entry` cannot be the state of `tensor`, if it cannot."""
    shape = Layout.of(tensor).shape
    if kind is not None and (entry or kind.shape != list(NO_SHAPE_YET)):
        if list(shape) != kind.shape:
            return f"saved with shape {tuple(kind.shape)}, now {tuple(shape)}"
        if (found := outline(entry)) != kind.state:
            cast = _DTYPE.sub("", found) == _DTYPE.sub("", kind.state)
            was, now = (", ".join(sorted({*_DTYPE.findall(o)})) for o in (kind.state, found))
            return f"{_CAST} {now}, and was saved in {was}: cast it back" if cast else _LOST
    if not rule.is_understood:
        return None
    if rule.stock and rule.counts_steps and entry:
        if not is_count(entry.get("step")):
            return "its state has no step count"
        for key in sorted(
            {*rule.scalar_keys, *(p.key for p in rule.planes if not p.when)} - {*entry}
        ):
            return f"its state has no {key!r}"
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            if value is not None and any(key == plane.key for plane in rule.planes):
                return f"its {key!r} is not a tensor"
        elif value.shape != shape and not _is_summary(rule, key, value, tensor):
            return f"its {key!r} has shape {tuple(value.shape)}, not {tuple(shape)}"
    return None


def _miscount(entry: Mapping[str, Any], from_torch: bool) -> str | None:
    """A class that has nothing from torch's may count from below zero."""
    count = float(entry["step"]) if is_count(entry.get("step")) else 0
    possible = (0 if from_torch else -_MOST_STEPS) <= count <= _MOST_STEPS
    return None if possible else f"no run has a step count of {count}"


def _is_summary(rule: Rule, key: str, value: Tensor, tensor: Tensor) -> bool:
    """Whether state that is not shaped like `tensor` is one number, or a factor over its rows."""
    if key == "step" or key in rule.scalar_keys or not rule.stock:
        return value.numel() == 1
    if rule.elementwise or value.ndim != tensor.ndim:
        return False
    sizes = zip(value.shape, tensor.shape, strict=True)
    return [ours for ours, theirs in sizes if ours != theirs] == [1]


def _check_history(table: ParamTable, checkpoint: Checkpoint, tensors: list[Tensor]) -> None:
    """For an optimizer whose state is vectors over all its parameters."""
    if len(tensors) != len(table) or not table.slots_of(tensors).all():
        table.rule.refuse_if_coupled("load the state of other parameters")
    size = sum(tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors)
    for entry in checkpoint.entries if table.rule.stock else ():
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.ndim and value.shape != (size,):
                raise InvalidValueError(
                    f"The saved {key!r} has shape {tuple(value.shape)}, but the parameters have "
                    f"{size} values in all. Build the optimizer as it was when saved."
                )


def _explain(table: ParamTable, result: LoadResult, causes: list[str]) -> str:
    def listing(title: str, items: list[str]) -> str:
        more = f" and {len(items) - _MOST_NAMES:,} more" if len(items) > _MOST_NAMES else ""
        return f"{title}: {', '.join(items[:_MOST_NAMES])}{more}."

    lines = ["The checkpoint does not fit this manager."]
    if result.missing:
        lines.append(listing("Managed, but missing from it", list(map(repr, result.missing))))
    if result.unexpected:
        names = list(map(repr, result.unexpected))
        hint = suggest(result.unexpected[0], result.missing[:1000])
        if table.model is None:
            hint += " Pass model= to the manager, so that it can find what it does not manage."
        lines.append(listing("Saved, but unexpected here", names) + hint)
    if result.mismatched:
        pairs = zip(result.mismatched, causes, strict=True)
        lines.append(listing("Mismatched", [f"{name!r} ({cause})" for name, cause in pairs]))
        if _LOST in causes:
            lines.append(WHOLE_ROUTE)
        elif any("shape" in cause for cause in causes):
            lines.append("After grow() or prune(), call match_shapes() first.")
    if not table.rule.couples_tensors:
        lines.append("Pass strict=False to load what fits.")
    return "\n".join(lines)


def _match(
    table: ParamTable, checkpoint: Checkpoint, slots: Ints, company: Company, *, by_position: bool
) -> tuple[list[Tensor | None], Ints]:
    """The tensor for each position, if there is one, and the slots that it should have had too.

    `slots` are all that are managed, in order. Those in neither result left before the save.
    """
    metadata, names, given = checkpoint.metadata, checkpoint.names, company.given
    nameless = table.model is None and not table.names.given
    if by_position or names is None or (metadata is None and nameless):
        sizes, present = checkpoint.sizes, [record.size for record in table.groups.records]
        if not (by_position or sizes == present or len(sizes) == len(present) == 1):
            raise InvalidValueError(
                f"This state dict can only be matched by position, but its groups have {sizes[:10]}"
                f" parameters and the manager's have {present[:10]}. Build the same groups, or pass"
                " by_position=True if the order is the same."
            )
        count = len(checkpoint.entries)
        surplus = [None] * max(count - len(slots), 0)
        return [*table.tensors_at(slots[:count]), *surplus], slots[count:]

    in_model = dict(tree.parameters(table.model))
    sources = [{**given, **in_model}] * len(names)
    if metadata is not None:
        given_first, numbered = {**in_model, **given}, _numbered(table, metadata, slots)
        for position in metadata.given:
            sources[position] = given_first
        for position in metadata.generated:
            sources[position] = numbered
    tensors = list(map(_look_up, sources, names))
    if lost := [position for position, tensor in enumerate(tensors) if tensor is None]:
        taken = set(tensors)
        for position in lost:
            renamed = _look_up_renamed(in_model, names[position])
            tensors[position] = None if renamed in taken else renamed
    left = np.setdiff1d(slots, table.slots_of([t for t in tensors if t is not None]))
    if metadata is not None and len(left):
        gone = {*metadata.unmanaged, *metadata.departed, *company.elsewhere}
        left = left[~np.isin(left, _dismissed(table, gone, in_model, left))]
    return tensors, left[table.in_order(left)]


def _look_up(known: Mapping[str, Tensor], name: str) -> Tensor | None:
    if name in known:
        return known[name]
    return next((known[each] for each in tree.spellings(name) if each in known), None)


def _look_up_renamed(in_model: _Named, name: str) -> Tensor | None:
    found = (rewriting.find_renamed(in_model, each) for each in tree.spellings(name))
    return next((tensor for tensor in found if tensor is not None), None)


def _numbered(table: ParamTable, metadata: Metadata, slots: Ints) -> dict[str, Tensor]:
    """The tensors by generated name, as far as it means the same here as where it was saved."""
    if not metadata.generated:
        return {}
    if not metadata.membership_changed:
        slots = slots[table.columns.serial[slots] < table.founders]
    elif metadata.issuer != table.names.issuer:
        raise InvalidValueError(
            f"{len(metadata.generated)} saved parameters, such as "
            f"{metadata.names[metadata.generated[0]]!r}, have only generated names, and membership "
            "changed before the save, so nothing says which is which. Give parameters names with "
            "model=, named_parameters() or a mapping, or manage them in the saved order and pass "
            "by_position=True."
        )
    names = map(table.names.generated, table.columns.serial[slots].tolist())
    return dict(zip(names, table.tensors_at(slots), strict=True))


def _dismissed(table: ParamTable, gone: set[str], in_model: _Named, slots: Ints) -> list[int]:
    """Those of `slots` that the saved run did without, or that the model no longer holds."""
    present = {table.slot_of(tensor) for tensor in in_model.values()}
    named = {table.slot_of(_look_up_renamed(in_model, name)) for name in gone}
    named |= table.names.last_seen.keys() - present
    return [slot for slot in slots.tolist() if slot in named or table.names.given.get(slot) in gone]
