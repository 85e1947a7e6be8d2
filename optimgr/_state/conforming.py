"""Users change a parameter's address, dtype, device or strides at any time. This notices."""

import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError
from optimgr._kernels.layout import require_memory
from optimgr._state.state_store import StateStore
from optimgr._table.table import ParamTable


def conform(store: StateStore, slots: Ints, tensors: list[Tensor], *, values: bool) -> Ints:
    """Make state follow its tensors, and return their addresses: 0 for one without raw memory.

    A caller that goes on to use their `values` is refused where the storage has been freed.
    """
    table = store.table
    addresses = table.locate(slots, tensors)
    if doubtful := (addresses < 0).nonzero()[0].tolist():
        for i in doubtful:
            _check_shape(table, slots[i], tensors[i])
            if values:
                require_memory(tensors[i], table.describe)
        for i in doubtful:
            store.convert(int(slots[i]))
        addresses[doubtful] = table.locate(slots[doubtful], [tensors[i] for i in doubtful])
    return addresses


def unparked(table: ParamTable, slots: Ints, tensors: list[Tensor]) -> Ints:
    """Refuse a change of shape. Offloading code parks a parameter on empty data, which is none."""
    parked = []
    for i in (table.locate(slots, tensors) < 0).nonzero()[0].tolist():
        if tensors[i].numel():
            _check_shape(table, slots[i], tensors[i])
        else:
            parked.append(i)
    return np.delete(slots, parked)


def require_values(table: ParamTable, slot: int) -> None:
    _check_shape(table, slot, table.tensors[slot])
    require_memory(table.tensors[slot], table.describe)


def _check_shape(table: ParamTable, slot: int, tensor: Tensor) -> None:
    if tensor.shape != (shape := table.layout_of(slot).shape):
        raise ConflictError(
            f"The shape of {table.describe(tensor)} changed from {tuple(shape)} to "
            f"{tuple(tensor.shape)}, behind the manager's back. Call sync() to start it fresh, or "
            "resize it with grow() and prune(), which keep state."
        )
