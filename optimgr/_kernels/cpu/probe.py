"""The probe: compiled passes over many tensors. It reads no values, so it serves any device."""

from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints, Rows
from optimgr._kernels.cpu import survey as kernels
from optimgr._native import objects
from optimgr._native import tensors as native
from optimgr._native.objects import CONSTANTS


def prepare(slots: Rows, layouts: Rows, blocks: Rows, chunks: Rows) -> None:
    """Compile for such tables, or load from the cache. It raises where torch does not fit."""
    if not objects.ARE_READABLE:
        raise NotImplementedError("The probe cannot read the objects of this torch or Python.")
    none = np.zeros(0, np.int64)
    locate([], np.zeros(0, np.int32), layouts)
    spell_out([], [])
    increment_versions([])
    clear([], none)
    survey([], none, none, slots, layouts, blocks, chunks)


def spell_out(lists: list[list[Tensor]], joined: list[Tensor]) -> bool:
    return bool(objects.spell_out(id(lists), id(joined)))


def increment_versions(tensors: list[Tensor]) -> None:
    """As torch's, which on a long list waits for three cache misses per tensor, one by one."""
    if not objects.call_on_slices(id(native.increment_versions), id(tensors), CONSTANTS):
        native.increment_versions(tensors)  # To raise what went wrong.


def clear(tensors: list[Tensor], slots: Ints) -> bool:
    """Set the gradients at `slots` to None. If it says False, Python must, to raise the error."""
    return bool(objects.clear(id(tensors), slots, CONSTANTS))


def locate(tensors: list[Tensor], kinds: Ints, layouts: Rows) -> Ints:
    assert len(tensors) == len(kinds)
    addresses: Ints = kernels.locate(id(tensors), kinds, layouts, CONSTANTS)
    return addresses


def survey(tensors: list[Tensor], candidates: Ints, needed: Ints, *tables: Rows) -> tuple[Any, ...]:
    """The usual tensors, their gradients, and all that the kernel returns."""
    stepped: list[Tensor] = []
    grads: list[Tensor] = []
    lists = id(stepped), id(grads)
    found = kernels.survey(id(tensors), candidates, needed, *tables, *lists, CONSTANTS)
    return stepped, grads, *found
