"""Finding the tensor that each saved parameter stands for."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import InvalidValueError
from optimgr._operations.checkpoints.metadata import Metadata
from optimgr._operations.checkpoints.reading import Checkpoint
from optimgr._operations.core import Core
from optimgr._registry import model as tree
from optimgr._registry.names import generated


def match(
    core: Core, checkpoint: Checkpoint, slots: Ints, *, by_position: bool
) -> tuple[list[Tensor | None], Ints]:
    """The tensor for each position, if there is one, and the slots that it should have had too.

    `slots` are all that are managed, in order. Those in neither result left before the save.
    """
    registry, metadata, names = core.registry, checkpoint.metadata, checkpoint.names
    nameless = core.model is None and not registry.names.given
    if by_position or names is None or (metadata is None and nameless):
        if not by_position:
            _check_grouped_alike(core, checkpoint.sizes)
        count = len(checkpoint.entries)
        surplus = [None] * max(count - len(slots), 0)
        return [*registry.tensors_at(slots[:count]), *surplus], slots[count:]

    in_model = {} if core.model is None else dict(tree.parameters(core.model))
    given = {name: registry.tensors[slot] for name, slot in registry.names.bearers.items()}
    tables = [given | in_model] * len(names)
    if metadata is not None:
        given_first, numbered = in_model | given, _numbered(core, metadata, slots)
        for position in metadata.given:
            tables[position] = given_first
        for position in metadata.generated:
            tables[position] = numbered
    tensors = list(map(_look_up, tables, names))
    left = np.setdiff1d(slots, registry.slots_of([t for t in tensors if t is not None]))
    if metadata is not None and len(left):
        left = left[~np.isin(left, _dismissed(core, metadata, in_model, left))]
    return tensors, left[registry.in_order(left)]


def _look_up(table: Mapping[str, Tensor], name: str) -> Tensor | None:
    if name in table:
        return table[name]
    return next((table[each] for each in tree.spellings(name) if each in table), None)


def _numbered(core: Core, metadata: Metadata, slots: Ints) -> dict[str, Tensor]:
    """The tensors by generated name, as far as it means the same here as where it was saved."""
    registry = core.registry
    if not metadata.generated:
        return {}
    if not metadata.membership_changed:
        slots = slots[registry.columns.serial[slots] < registry.founders]
    elif metadata.issuer != registry.names.issuer:
        raise InvalidValueError(
            f"{len(metadata.generated)} saved parameters, such as "
            f"{metadata.names[metadata.generated[0]]!r}, have only generated names, and membership "
            "changed before the save, so nothing says which is which. Give parameters names with "
            "model=, named_parameters() or a mapping, or manage them in the saved order and pass "
            "by_position=True."
        )
    names = map(generated, registry.columns.serial[slots].tolist())
    return dict(zip(names, registry.tensors_at(slots), strict=True))


def _dismissed(
    core: Core, metadata: Metadata, in_model: Mapping[str, Tensor], slots: Ints
) -> list[int]:
    """Those of `slots` that the saved run did without, or that the model no longer holds."""
    registry, gone = core.registry, {*metadata.unmanaged, *metadata.departed}
    present = {registry.slot_of(tensor) for tensor in in_model.values()}
    named = {registry.slot_of(in_model[name]) for name in gone & in_model.keys()}
    return [
        slot
        for slot in slots.tolist()
        if slot in named
        or registry.names.given.get(slot) in gone
        or (slot in registry.names.last_seen and slot not in present)
    ]


def _check_grouped_alike(core: Core, sizes: list[int]) -> None:
    present = [record.size for record in core.registry.groups.records]
    if sizes != present and not len(sizes) == len(present) == 1:
        raise InvalidValueError(
            f"This state dict can only be matched by position, but its groups have {sizes[:10]} "
            f"parameters and the manager's have {present[:10]}. Build the same groups, or pass "
            "by_position=True if the order is the same."
        )
