"""Python lists and tensors, read by compiled code that holds the GIL. Objects are passed as ids.

Four C calls for each tensor answer what would take eight attribute look-ups in Python. Nothing
here may run unless `ARE_READABLE`.
"""

import sys
from typing import Any

import numpy as np
from numba import types
from torch import Tensor, nn

from optimgr._native import compiler, symbols
from optimgr._native.compiler import call_c, kernel, pointer, prefetch, scratch
from optimgr._native.subroutines import called, inlined

_GRAD = sys.intern("grad")
_WORDS = {
    "describe": symbols.dlpack_describer(),
    **symbols.storage_readers(),
    **symbols.links(),
    **{"tensor": id(Tensor), "parameter": id(nn.Parameter), "none": id(None), "grad": id(_GRAD)},
}
_NEEDED = ("describe", "storage_size", "storage_offset", "to_body")
ARE_READABLE = all(map(_WORDS.get, _NEEDED)) and symbols.lists_are_readable()
# Passed to each kernel, whose cached code cannot hold an address. Its row is called `python`.
CONSTANTS = np.array([tuple(word or 0 for word in _WORDS.values())], [(n, "i8") for n in _WORDS])
BATCH = 32  # Tensors whose memory is fetched together.

_word = types.int64
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())
_get_attribute = types.ExternalFunction("PyObject_GetAttr", _word(_word, _word))
_set_attribute = types.ExternalFunction("PyObject_SetAttr", types.int32(_word, _word, _word))
_append = types.ExternalFunction("PyList_Append", types.int32(_word, _word))
_get_slice = types.ExternalFunction("PyList_GetSlice", _word(_word, _word, _word))
_call = types.ExternalFunction("PyObject_CallOneArg", _word(_word, _word))
release = types.ExternalFunction("Py_DecRef", types.void(_word))

_HEADER = object.__basicsize__ // 8  # Words. The last is the type; a list's size and items follow.
_STRIDED = np.int32(0)  # The code of that layout.
_BODY_WORDS = 8  # The pointers in a tensor's C++ object come early.


@inlined
def _size(items: Any) -> Any:
    return pointer(items, 0)[_HEADER]


@inlined
def items_of(items: Any) -> Any:
    return pointer(pointer(items, 0)[_HEADER + 1], 0)


@inlined
def append(items: Any, item: Any) -> None:
    if _append(items, item) != 0:
        _clear_error()
        raise MemoryError


@inlined
def _is_plain(tensor: Any, python: Any) -> Any:
    kind = pointer(tensor, 0)[_HEADER - 1]
    return kind == python.tensor or kind == python.parameter


@inlined
def gradient_of(tensor: Any, python: Any) -> Any:
    """To be released. It is 0 for a subclass, whose `grad` may be anything."""
    grad = _get_attribute(tensor, python.grad) if _is_plain(tensor, python) else 0
    if grad == 0:
        _clear_error()
    return grad


@inlined
def is_sparse(tensor: Any, python: Any, found: Any) -> Any:
    """`describe` refuses one too, but by a C++ exception, which takes most of a millisecond."""
    if not (python.layout and _is_plain(tensor, python)):
        return False
    failed = call_c(python.layout, tensor + 8 * python.to_body, found)
    return failed != 0 or pointer(found, _STRIDED)[0] != _STRIDED


@inlined
def describe(tensor: Any, python: Any, found: Any) -> Any:
    """Write a DLTensor to the first six words at `found`, if it is a plain tensor that has one."""
    if not _is_plain(tensor, python):
        return False
    if call_c(python.describe, tensor, found) != 0:
        _clear_error()
        return False
    return True


@inlined
def room(tensor: Any, itemsize: Any, python: Any, found: Any) -> Any:
    """The bytes from the first value of a described tensor to the end of its storage."""
    handle = tensor + 8 * python.to_body
    failed = call_c(python.storage_size, handle, found)
    failed |= call_c(python.storage_offset, handle, found + 8)
    return 0 if failed else pointer(found, 0)[0] - pointer(found, 0)[1] * itemsize


@inlined
def _prefetch_link(address: Any, link: Any, lines: Any) -> Any:
    """The address in word number `link` at `address`, or 0. Starts loading what it points to."""
    target = pointer(address, 0)[link] if address and link else 0
    if target:
        for line in range(lines):
            prefetch(target + 64 * line)
    return target


@inlined
def _body(tensor: Any, python: Any) -> Any:
    """The address of a tensor's C++ object, or 0."""
    return _prefetch_link(tensor if _is_plain(tensor, python) else 0, python.to_body, 4)


@called
def fetch(tensors: Any, slots: Any, start: Any, stop: Any, python: Any, links: Any) -> None:
    """Load the five links from list items to their gradients' storages, one link at a time.

    The cache misses of a batch then overlap, which halves a survey of many small tensors.
    """
    for i in range(stop - start):
        links[i] = items_of(tensors)[slots[start + i]]
        prefetch(links[i])
    for i in range(stop - start):
        links[i] = _body(links[i], python)
    for i in range(stop - start):
        _prefetch_link(links[i], python.to_storage, 2)
        links[i] = _prefetch_link(links[i], python.to_autograd, 2)
    for i in range(stop - start):
        links[i] = _prefetch_link(links[i], python.to_grad, 4)
    for i in range(stop - start):
        _prefetch_link(links[i], python.to_storage, 2)


@kernel
def spell_out(lists: Any, joined: Any) -> Any:
    """Whether some lists hold, one after another, the very items of the list `joined`."""
    position = 0
    for number in range(_size(lists)):
        items = items_of(lists)[number]
        if position + _size(items) > _size(joined):
            return False
        for i in range(_size(items)):
            if items_of(items)[i] != items_of(joined)[position + i]:
                return False
        position += _size(items)
    return position == _size(joined)


@kernel
def call_on_slices(function: Any, tensors: Any, constants: Any) -> Any:
    """Call `function` on slices of a list, each just fetched into the cache. False on an error."""
    for start in range(0, _size(tensors), 2 * BATCH):
        stop = min(start + 2 * BATCH, _size(tensors))
        for i in range(start, stop):
            prefetch(items_of(tensors)[i])
        for deep in range(2):
            for i in range(start, stop):
                body = _body(items_of(tensors)[i], constants[0])
                for link in range(1, deep * _BODY_WORDS):
                    _prefetch_link(body, link, 1)
        some = _get_slice(tensors, start, stop)
        result = _call(function, some) if some else 0
        release(some)
        release(result)
        if result == 0:
            _clear_error()
            return False
    return True


@kernel
def clear(tensors: Any, slots: Any, constants: Any) -> Any:
    """Set the gradient of each tensor in a list by slot to None. False on an error."""
    python, links = constants[0], pointer(scratch(BATCH), 0)
    for i in range(len(slots)):
        if i % BATCH == 0:
            fetch(tensors, slots, i, min(i + BATCH, len(slots)), python, links)
        if _set_attribute(items_of(tensors)[slots[i]], python.grad, python.none) != 0:
            _clear_error()
            return False
    return True


@kernel
def move_to_end(items: Any, indices: Any) -> None:
    """Reorder a list so that the items at some rising indices come last, in one pass.

    This moves memory inside the list, and stays because `optimgr bench churn` needs it. The best
    that `del` can do is one shift for every two items, and that makes the workload 12% slower.
    """
    held, moved = items_of(items), np.empty(len(indices), np.int64)
    for rank in range(len(indices)):
        moved[rank], start = held[indices[rank]], indices[rank] + 1
        stop = indices[rank + 1] if rank + 1 < len(indices) else _size(items)
        first = pointer(items, 0)[_HEADER + 1] + 8 * start
        compiler.copy_bytes(first - 8 * (rank + 1), first, 8 * (stop - start))
    for rank in range(len(indices)):
        held[_size(items) - len(indices) + rank] = moved[rank]
