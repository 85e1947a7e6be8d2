"""The Python side of `probe`. It serves tensors on any device."""

import sys
from typing import Any

import numpy as np
from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._kernels import signatures
from optimgr._kernels.cpu import probe
from optimgr._torch_private import dlpack_describer, increment_each, path_to_gradient

_GRAD = sys.intern("grad")
_IDS = {"tensor": Tensor, "parameter": nn.Parameter, "none": None, "grad": _GRAD}
_CONSTANTS = np.array(
    [(dlpack_describer(), *path_to_gradient(), *map(id, _IDS.values()))],
    [(name, np.int64) for name in ("describe", "to_body", "to_data", "to_grad", *_IDS)],
)


def prepare() -> None:
    """Compile, or load from the cache. It raises where torch or the machine does not fit."""
    if not _CONSTANTS["describe"][0] or sys.byteorder != "little":
        raise NotImplementedError("torch has no C interface for DLPack that the probe can read.")
    narrow, wide, flags = np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0, np.bool_)
    known = np.zeros((1, signatures.WIDTH), np.int64)
    locate([], narrow, known)
    spell_out([], [])
    increment_versions([])
    facts, packing = (narrow, narrow, flags, flags), (narrow, np.zeros(0, np.uint8), wide)
    survey([], [], wide, facts, packing, (known, wide, wide, wide), (narrow, narrow, wide))


def spell_out(lists: list[list[Tensor]], joined: list[Tensor]) -> bool:
    return bool(probe.spell_out(id(lists), len(lists), id(joined)))


def increment_versions(tensors: list[Tensor]) -> None:
    """As torch's, which on a long list waits for three cache misses per tensor, one by one."""
    if not probe.call_on_slices(id(increment_each), id(tensors), len(tensors), _CONSTANTS):
        increment_each(tensors)  # To raise what went wrong.


def locate(tensors: list[Tensor], layouts: Ints, known: Ints) -> Ints:
    assert len(tensors) == len(layouts)
    addresses: Ints = probe.locate(id(tensors), layouts, known, _CONSTANTS)
    return addresses


def survey(
    tensors: list[Tensor], grads: list[Any], slots: Ints, *tables: tuple[Any, ...]
) -> tuple[Ints, Ints, int]:
    assert len(tensors) == len(grads) == len(slots)
    found: tuple[Ints, Ints, int] = probe.survey(id(tensors), id(grads), slots, *tables, _CONSTANTS)
    return found
