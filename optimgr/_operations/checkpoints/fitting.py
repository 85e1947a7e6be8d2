"""Deciding what of a checkpoint fits the manager. Nothing here changes anything."""

from collections.abc import Mapping
from typing import Any

import attrs
from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._errors import InvalidValueError, suggest
from optimgr._operations import admission
from optimgr._operations.checkpoints import layers, matching
from optimgr._operations.checkpoints.metadata import Kind, is_count, outline
from optimgr._operations.checkpoints.reading import WHOLE_ROUTE, Checkpoint
from optimgr._operations.core import Core
from optimgr._registry.names import generated
from optimgr._schemas import Schema

_MOST_NAMES = 10  # In an error message, of each sort.
_LOST = "its state is not as it was saved"


@attrs.frozen
class LoadResult:
    """The names of what was not loaded.

    Attributes:
        missing: Managed parameters of which the checkpoint knows nothing.
        unexpected: Saved parameters and held layers that are neither in the model nor managed.
        mismatched: Parameters that are in both, but whose saved shape or state does not fit.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    mismatched: tuple[str, ...] = ()


@attrs.frozen(kw_only=True, eq=False)
class Fit:
    members: dict[int, Tensor]  # By position: every tensor that joins its saved group.
    loaded: dict[int, Tensor]  # Those of them that also take their saved state.
    missing: Ints
    held: list[tuple[nn.Module, nn.Module | None]]
    result: LoadResult


def fit(core: Core, checkpoint: Checkpoint, slots: Ints, *, strict: bool, by_position: bool) -> Fit:
    registry, metadata, schema = core.registry, checkpoint.metadata, core.schema
    tensors, missing = matching.match(core, checkpoint, slots, by_position=by_position)
    members, loaded, causes, unexpected, seen = {}, {}, {}, [], set()
    for position, tensor in enumerate(tensors):
        if tensor is None:
            unexpected.append(position)
        elif id(tensor) in seen:
            causes[position] = "it is tied to another parameter now, and was not when saved"
        else:
            seen.add(id(tensor))
            if not registry.slot_of(tensor):
                admission.check_trainable(core, [tensor])
            members[position] = tensor
            kind = metadata.kinds[metadata.kind_of[position]] if metadata else None
            if cause := _misfit(schema, tensor, checkpoint.entries[position], kind):
                causes[position] = cause
            else:
                loaded[position] = tensor

    wanted = metadata.held if metadata else []
    held = layers.find(core, wanted)
    names = checkpoint.names or []
    if checkpoint.names is None and (unexpected or causes):
        names = registry.names_of(slots) + list(map(generated, range(len(slots), len(tensors))))
    result = LoadResult(
        missing=tuple(registry.names_of(missing)) if len(missing) else (),
        unexpected=(*(names[i] for i in unexpected), *(n for n in wanted if n not in held)),
        mismatched=tuple(names[i] for i in causes),
    )
    if result != LoadResult() and (strict or schema.couples_tensors):
        raise InvalidValueError(_explain(core, result, list(causes.values())))
    if schema.couples_tensors:
        _check_history(core, checkpoint, list(members.values()))
    return Fit(
        members=members, loaded=loaded, missing=missing, held=list(held.values()), result=result
    )


def _misfit(
    schema: Schema, tensor: Tensor, entry: Mapping[str, Any], kind: Kind | None
) -> str | None:
    """Why `entry` cannot be the state of `tensor`, if it cannot."""
    shape = tensor.shape
    if kind is not None:
        if list(shape) != kind.shape:
            return f"saved with shape {tuple(kind.shape)}, now {tuple(shape)}"
        if outline(entry) != kind.state:
            return _LOST
    if not (schema.stock or schema.elementwise) or schema.couples_tensors:
        return None
    if schema.stock and schema.counts_steps and entry:
        if not is_count(entry.get("step")):
            return "its state has no step count"
        for plane in schema.planes:
            if plane.when is None and plane.key not in entry:
                return f"its state has no {plane.key!r}"
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            if value is not None and any(key == plane.key for plane in schema.planes):
                return f"its {key!r} is not a tensor"
        elif value.shape != shape and not _is_summary(schema, key, value, tensor):
            return f"its {key!r} has shape {tuple(value.shape)}, not {tuple(shape)}"
    return None


def _is_summary(schema: Schema, key: str, value: Tensor, tensor: Tensor) -> bool:
    """Whether state that is not shaped like `tensor` is one number, or a factor over its rows."""
    if key == "step" or key in schema.scalars or not schema.stock:
        return value.numel() == 1
    if schema.elementwise or value.ndim != tensor.ndim:
        return False
    sizes = zip(value.shape, tensor.shape, strict=True)
    return [ours for ours, theirs in sizes if ours != theirs] == [1]


def _check_history(core: Core, checkpoint: Checkpoint, tensors: list[Tensor]) -> None:
    """For an optimizer whose state is vectors over all its parameters."""
    registry = core.registry
    if len(tensors) != len(registry) or not registry.slots_of(tensors).all():
        core.refuse_if_coupled("load the state of other parameters")
    size = sum(tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors)
    for entry in checkpoint.entries if core.schema.stock else ():
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.ndim and value.shape != (size,):
                raise InvalidValueError(
                    f"The saved {key!r} has shape {tuple(value.shape)}, but the parameters have "
                    f"{size} values in all. Build the optimizer as it was when saved."
                )


def _explain(core: Core, result: LoadResult, causes: list[str]) -> str:
    def listing(title: str, items: list[str]) -> str:
        more = f" and {len(items) - _MOST_NAMES:,} more" if len(items) > _MOST_NAMES else ""
        return f"{title}: {', '.join(items[:_MOST_NAMES])}{more}."

    lines = ["The checkpoint does not fit this manager."]
    if result.missing:
        lines.append(listing("Managed, but missing from it", list(map(repr, result.missing))))
    if result.unexpected:
        names = list(map(repr, result.unexpected))
        hint = suggest(result.unexpected[0], result.missing[:1000])
        if core.model is None:
            hint += " Pass model= to the manager, so that it can find what it does not manage."
        lines.append(listing("Saved, but unexpected here", names) + hint)
    if result.mismatched:
        pairs = zip(result.mismatched, causes, strict=True)
        lines.append(listing("Mismatched", [f"{name!r} ({cause})" for name, cause in pairs]))
        lines.append(
            WHOLE_ROUTE
            if _LOST in causes
            else "After grow() or prune(), call match_shapes() first."
        )
    if not core.schema.couples_tensors:
        lines.append("Pass strict=False to load what fits.")
    return "\n".join(lines)
