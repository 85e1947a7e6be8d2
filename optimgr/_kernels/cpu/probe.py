"""Check tensors against their expected layouts through torch's C interface for DLPack.

One C call per tensor answers what would take six attribute look-ups in Python.
"""

from typing import Any

import numpy as np
from numba import types

from optimgr._kernels.cpu.compiler import call_c, kernel, pointer, prefetch
from optimgr._kernels.signatures import DEVICE, KIND, SHAPE, STRIDES

_clear_error = types.ExternalFunction("PyErr_Clear", types.void())
_TYPE_WORD = object.__basicsize__ // 8 - 1  # An object's header ends with its type.
_LOOKAHEAD = 8


@kernel
def locate(objects: Any, layouts: Any, signatures: Any, describe: Any, plain: Any) -> Any:
    """The address of each object that is a plain tensor with its layout's signature, else -1.

    It runs with the GIL held. `objects` and `plain` are the ids of tensors and of their types.
    """
    addresses = np.full(len(objects), -1, np.int64)
    found = np.zeros(6, np.int64)  # A DLTensor: data, device, kind, shape, strides, byte offset.
    for i in range(len(objects)):
        if i + _LOOKAHEAD < len(objects):
            prefetch(objects[i + _LOOKAHEAD])
        layout, kind = layouts[i], pointer(objects[i], 0)[_TYPE_WORD]
        if signatures[layout, DEVICE] == 0 or (kind != plain[0] and kind != plain[1]):
            continue
        if call_c(describe, objects[i], found.ctypes.data) != 0:
            _clear_error()
            continue
        if found[1] != signatures[layout, DEVICE] or found[2] != signatures[layout, KIND]:
            continue
        shape, strides = pointer(found[3], 0), pointer(found[4], 0)
        same = found[0] != 0
        for dim in range(found[2] & 0xFF):
            same &= shape[dim] == signatures[layout, SHAPE + dim]
            same &= shape[dim] == 1 or strides[dim] == signatures[layout, STRIDES + dim]
        if same:
            addresses[i] = found[0] + found[5]
    return addresses
