"""Check tensors against their expected layouts through torch's C interface for DLPack.

One C call per tensor answers what would take six attribute look-ups in Python. The kernels here
read no values, and run with the GIL held. Python objects are passed as their ids.
"""

from typing import Any

import numpy as np
from numba import types

from optimgr._kernels.cpu.compiler import call_c, inlined, kernel, pointer, prefetch
from optimgr._kernels.signatures import DEVICE, KIND, SHAPE, STRIDES
from optimgr._kernels.tables import COUNT, FIELDS, GRAD, GROUP, PARAM, STATE, STEP

_word = types.int64
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())
_get_attribute = types.ExternalFunction("PyObject_GetAttr", _word(_word, _word))
_get_item = types.ExternalFunction("PyList_GetItem", _word(_word, _word))
_get_size = types.ExternalFunction("PyList_Size", _word(_word))
_set_item = types.ExternalFunction("PyList_SetItem", types.int32(_word, _word, _word))
_get_slice = types.ExternalFunction("PyList_GetSlice", _word(_word, _word, _word))
_call = types.ExternalFunction("PyObject_CallOneArg", _word(_word, _word))
_release = types.ExternalFunction("Py_DecRef", types.void(_word))

_TYPE_WORD = object.__basicsize__ // 8 - 1  # An object's header ends with its type.
_LOOKAHEAD = 2
_SLICE = 64
_BODY_LINES, _BODY_WORDS = 3, 8  # The pointers to storage and to autograd's data come early.


@inlined
def _is_plain(tensor: Any, python: Any) -> Any:
    kind = pointer(tensor, 0)[_TYPE_WORD]
    return kind == python.tensor or kind == python.parameter


@inlined
def _address(tensor: Any, signatures: Any, layout: Any, python: Any, found: Any) -> Any:
    """-1 unless it is a plain tensor with that signature. `found` has room for a DLTensor."""
    if signatures[layout, DEVICE] == 0 or not _is_plain(tensor, python):
        return -1
    if call_c(python.describe, tensor, found.ctypes.data) != 0:
        _clear_error()
        return -1
    data, device, kind, offset = found[0], found[1], found[2], found[5]
    if data == 0 or device != signatures[layout, DEVICE] or kind != signatures[layout, KIND]:
        return -1
    shape, strides = pointer(found[3], 0), pointer(found[4], 0)
    for dim in range(kind & 0xFF):
        if shape[dim] != signatures[layout, SHAPE + dim]:
            return -1
        if shape[dim] != 1 and strides[dim] != signatures[layout, STRIDES + dim]:
            return -1
    return data + offset


@inlined
def _body(tensor: Any, python: Any) -> Any:
    """The address of a tensor's C++ object, or 0."""
    return pointer(tensor, 0)[python.to_body] if python.to_body and _is_plain(tensor, python) else 0


@inlined
def _gradient_body(tensor: Any, python: Any) -> Any:
    body = _body(tensor, python) if python.to_grad else 0
    data = pointer(body, 0)[python.to_data] if body else 0
    return pointer(data, 0)[python.to_grad] if data else 0


@inlined
def _prefetch_body(body: Any, deep: Any) -> None:
    """Start loading a C++ tensor or, if `deep`, what it points to."""
    if body:
        for i in range(_BODY_WORDS if deep else _BODY_LINES):
            prefetch(pointer(body, 0)[i] if deep else body + 64 * i)


@inlined
def _prefetch_ahead(tensors: Any, i: Any, count: Any, python: Any) -> None:
    """Fetch each of the five links from a list item to its gradient's storage in good time.

    It takes a quarter off a step of 10,000 small tensors.
    """
    if i + 5 * _LOOKAHEAD < count:
        prefetch(_get_item(tensors, i + 5 * _LOOKAHEAD))
        _prefetch_body(_body(_get_item(tensors, i + 4 * _LOOKAHEAD), python), False)
        _prefetch_body(_body(_get_item(tensors, i + 3 * _LOOKAHEAD), python), True)
        _prefetch_body(_gradient_body(_get_item(tensors, i + 2 * _LOOKAHEAD), python), False)
        _prefetch_body(_gradient_body(_get_item(tensors, i + _LOOKAHEAD), python), True)


@kernel
def spell_out(lists: Any, count: Any, joined: Any) -> Any:
    """Whether `count` lists hold, one after another, the very items of the list `joined`."""
    position = 0
    for number in range(count):
        items = _get_item(lists, number)
        if position + _get_size(items) > _get_size(joined):
            return False
        for i in range(_get_size(items)):
            if _get_item(items, i) != _get_item(joined, position):
                return False
            position += 1
    return position == _get_size(joined)


@kernel
def call_on_slices(function: Any, tensors: Any, count: Any, constants: Any) -> Any:
    """Call `function` on slices of a list, each just fetched into the cache. False on an error."""
    for start in range(0, count, _SLICE):
        stop = min(start + _SLICE, count)
        for i in range(start, stop):
            prefetch(_get_item(tensors, i))
        for deep in (False, True):
            for i in range(start, stop):
                _prefetch_body(_body(_get_item(tensors, i), constants[0]), deep)
        some = _get_slice(tensors, start, stop)
        result = _call(function, some) if some else 0
        _release(some)
        _release(result)
        if result == 0:
            _clear_error()
            return False
    return True


@kernel
def locate(tensors: Any, layouts: Any, signatures: Any, constants: Any) -> Any:
    """The address of each tensor in a list that has its layout's signature, else -1."""
    addresses, found = np.empty(len(layouts), np.int64), np.zeros(6, np.int64)
    for i in range(len(layouts)):
        addresses[i] = _address(_get_item(tensors, i), signatures, layouts[i], constants[0], found)
    return addresses


@kernel
def survey(
    tensors: Any,
    grads: Any,
    slots: Any,
    facts: Any,
    packing: Any,
    layouts: Any,
    arena: Any,
    constants: Any,
) -> Any:
    """The spans of a step in which nothing is out of the ordinary, in one pass over the tensors.

    Returns the spans, the position in `tensors` of each, and their lane, which is 0 if any tensor
    with a gradient needs a closer look. State is filled in as far as it is packed. The gradients
    are put in the list `grads`, which keeps them alive.
    """
    layout, group, frozen, regional = facts
    block, planes, clock = packing
    signatures, counts, nbytes, lanes = layouts
    chunk, offset, base = arena
    python, found = constants[0], np.zeros(6, np.int64)
    touched, total, lane = np.empty((len(slots), 3), np.int64), 0, 0
    for i, slot in enumerate(slots):
        _prefetch_ahead(tensors, i, len(slots), python)
        tensor = _get_item(tensors, i)
        grad = _get_attribute(tensor, python.grad) if _is_plain(tensor, python) else 0
        if grad == 0:
            _clear_error()
            lane = 0
            break
        if grad == python.none:
            _release(grad)
            continue
        _set_item(grads, i, grad)
        kind = layout[slot]
        value, gradient = -1, -1
        if not (frozen[slot] or regional[slot] or (total and lanes[kind] != lane)):
            value = _address(tensor, signatures, kind, python, found)
            gradient = _address(grad, signatures, kind, python, found)
        if value < 0 or gradient < 0:
            lane = 0
            break
        touched[total, 0], touched[total, 1], touched[total, 2] = i, value, gradient
        total, lane = total + 1, lanes[kind]

    spans = np.zeros((FIELDS, total if lane else 0), np.int64)
    for span in range(spans.shape[1]):
        slot = slots[touched[span, 0]]
        spans[PARAM, span], spans[GRAD, span] = touched[span, 1], touched[span, 2]
        spans[COUNT, span], spans[GROUP, span] = counts[layout[slot]], group[slot]
        spans[STEP, span] = clock[slot] + 1
        address = base[chunk[block[slot]]] + offset[block[slot]]
        for plane in range(COUNT - STATE):
            if planes[slot] >> plane & 1:
                spans[STATE + plane, span] = address
                address += nbytes[layout[slot]]
    return spans, touched[: spans.shape[1], 0].copy(), lane
