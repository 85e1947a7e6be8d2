"""Finding the tensor that each saved parameter stands for."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from optimgr._checkpoint.metadata import Metadata
from optimgr._checkpoint.reading import Checkpoint
from optimgr._columns import Ints
from optimgr._errors import InvalidValueError
from optimgr._table import model as tree
from optimgr._table.names import generated
from optimgr._table.table import ParamTable


def match(
    table: ParamTable, checkpoint: Checkpoint, slots: Ints, *, by_position: bool
) -> tuple[list[Tensor | None], Ints]:
    """The tensor for each position, if there is one, and the slots that it should have had too.

    `slots` are all that are managed, in order. Those in neither result left before the save.
    """
    metadata, names = checkpoint.metadata, checkpoint.names
    nameless = table.model is None and not table.names.given
    if by_position or names is None or (metadata is None and nameless):
        if not by_position:
            _check_grouped_alike(table, checkpoint.sizes)
        count = len(checkpoint.entries)
        surplus = [None] * max(count - len(slots), 0)
        return [*table.tensors_at(slots[:count]), *surplus], slots[count:]

    in_model = {} if table.model is None else dict(tree.parameters(table.model))
    given = {name: table.tensors[slot] for name, slot in table.names.bearers.items()}
    sources = [given | in_model] * len(names)
    if metadata is not None:
        given_first, numbered = in_model | given, _numbered(table, metadata, slots)
        for position in metadata.given:
            sources[position] = given_first
        for position in metadata.generated:
            sources[position] = numbered
    tensors = list(map(_look_up, sources, names))
    left = np.setdiff1d(slots, table.slots_of([t for t in tensors if t is not None]))
    if metadata is not None and len(left):
        left = left[~np.isin(left, _dismissed(table, metadata, in_model, left))]
    return tensors, left[table.in_order(left)]


def _look_up(known: Mapping[str, Tensor], name: str) -> Tensor | None:
    if name in known:
        return known[name]
    return next((known[each] for each in tree.spellings(name) if each in known), None)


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
    names = map(generated, table.columns.serial[slots].tolist())
    return dict(zip(names, table.tensors_at(slots), strict=True))


def _dismissed(
    table: ParamTable, metadata: Metadata, in_model: Mapping[str, Tensor], slots: Ints
) -> list[int]:
    """Those of `slots` that the saved run did without, or that the model no longer holds."""
    gone = {*metadata.unmanaged, *metadata.departed}
    present = {table.slot_of(tensor) for tensor in in_model.values()}
    named = {table.slot_of(in_model[name]) for name in gone & in_model.keys()}
    return [
        slot
        for slot in slots.tolist()
        if slot in named
        or table.names.given.get(slot) in gone
        or (slot in table.names.last_seen and slot not in present)
    ]


def _check_grouped_alike(table: ParamTable, sizes: list[int]) -> None:
    present = [record.size for record in table.groups.records]
    if sizes != present and not len(sizes) == len(present) == 1:
        raise InvalidValueError(
            f"This state dict can only be matched by position, but its groups have {sizes[:10]} "
            f"parameters and the manager's have {present[:10]}. Build the same groups, or pass "
            "by_position=True if the order is the same."
        )
