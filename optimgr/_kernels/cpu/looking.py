"""The Python side of `probe`. It serves tensors on any device."""

import sys
from typing import Any

import numpy as np
from torch import Tensor, nn

from optimgr._columns import Ints, Rows
from optimgr._kernels.cpu import probe
from optimgr._torch_private import dlpack_describer, increment_each, links

_GRAD = sys.intern("grad")
_IDS = {"tensor": id(Tensor), "parameter": id(nn.Parameter), "none": id(None), "grad": id(_GRAD)}
_WORDS = {"describe": dlpack_describer(), **links(), **_IDS}
_CONSTANTS = np.array([tuple(_WORDS.values())], [(name, np.int64) for name in _WORDS])


def prepare(slots: Rows, layouts: Rows, blocks: Rows, chunks: Rows) -> None:
    """Compile for such tables, or load from the cache. It raises where torch does not fit."""
    if not _CONSTANTS["describe"][0] or sys.byteorder != "little":
        raise NotImplementedError("torch has no C interface for DLPack that the probe can read.")
    none = np.zeros(0, np.int64)
    locate([], np.zeros(0, np.int32), layouts)
    spell_out([], [])
    increment_versions([])
    clear([], none)
    delete([], [])
    survey([], none, none, slots, layouts, blocks, chunks)


def spell_out(lists: list[list[Tensor]], joined: list[Tensor]) -> bool:
    return bool(probe.spell_out(id(lists), id(joined)))


def increment_versions(tensors: list[Tensor]) -> None:
    """As torch's, which on a long list waits for three cache misses per tensor, one by one."""
    if not probe.call_on_slices(id(increment_each), id(tensors), _CONSTANTS):
        increment_each(tensors)  # To raise what went wrong.


def clear(tensors: list[Tensor], slots: Ints) -> bool:
    """Set the gradients at `slots` to None. If it says False, Python must, to raise the error."""
    return bool(probe.clear(id(tensors), slots, _CONSTANTS))


def delete(items: list[Any], indices: list[int]) -> None:
    """Delete at distinct, rising indices. `del` would shift the list once for each."""
    assert type(items) is list
    assert not indices or 0 <= indices[0] <= indices[-1] < len(items)
    probe.move_to_end(id(items), np.array(indices, np.int64))
    del items[len(items) - len(indices) :]


def locate(tensors: list[Tensor], kinds: Ints, layouts: Rows) -> Ints:
    assert len(tensors) == len(kinds)
    addresses: Ints = probe.locate(id(tensors), kinds, layouts, _CONSTANTS)
    return addresses


def survey(tensors: list[Tensor], candidates: Ints, needed: Ints, *tables: Rows) -> tuple[Any, ...]:
    """The tensors that have a gradient, their gradients, and all that `probe.survey` returns."""
    stepped: list[Tensor] = []
    grads: list[Tensor] = []
    lists = id(stepped), id(grads)
    found = probe.survey(id(tensors), candidates, needed, *tables, *lists, _CONSTANTS)
    return stepped, grads, *found
