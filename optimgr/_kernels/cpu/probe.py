"""Check tensors against their expected layouts through torch's C interface for DLPack.

One C call per tensor answers what would take six attribute look-ups in Python. The kernels here
read no values, and run with the GIL held. Python objects are passed as their ids.
"""

from typing import Any

import numpy as np
from numba import types

from optimgr._kernels.cpu.compiler import (
    call_c,
    called,
    copy_bytes,
    inlined,
    kernel,
    pointer,
    prefetch,
    scratch,
)
from optimgr._kernels.cpu.sorting import order_of
from optimgr._kernels.signatures import DEVICE, KIND, SHAPE, STRIDES
from optimgr._kernels.tables import COUNT, FIELDS, GRAD, GROUP, PARAM, STATE, STEP

_word = types.int64
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())
_get_attribute = types.ExternalFunction("PyObject_GetAttr", _word(_word, _word))
_set_attribute = types.ExternalFunction("PyObject_SetAttr", types.int32(_word, _word, _word))
_append = types.ExternalFunction("PyList_Append", types.int32(_word, _word))
_get_slice = types.ExternalFunction("PyList_GetSlice", _word(_word, _word, _word))
_call = types.ExternalFunction("PyObject_CallOneArg", _word(_word, _word))
_release = types.ExternalFunction("Py_DecRef", types.void(_word))

_HEADER = object.__basicsize__ // 8  # Words. The last is the type; a list's size and items follow.
_BATCH = 32  # Tensors whose memory is fetched together.
_BODY_WORDS = 8  # The pointers in a tensor's C++ object come early.


@inlined
def _size(items: Any) -> Any:
    return pointer(items, 0)[_HEADER]


@inlined
def _items(items: Any) -> Any:
    return pointer(pointer(items, 0)[_HEADER + 1], 0)


@inlined
def _is_plain(tensor: Any, python: Any) -> Any:
    kind = pointer(tensor, 0)[_HEADER - 1]
    return kind == python.tensor or kind == python.parameter


@inlined
def _address(tensor: Any, signature: Any, python: Any, found: Any) -> Any:
    """-1 unless it is a plain tensor with that signature. `found` has room for a DLTensor."""
    if signature[DEVICE] == 0 or not _is_plain(tensor, python):
        return -1
    if call_c(python.describe, tensor, found) != 0:
        _clear_error()
        return -1
    words = pointer(found, 0)
    data, device, kind, offset = words[0], words[1], words[2], words[5]
    if data == 0 or device != signature[DEVICE] or kind != signature[KIND]:
        return -1
    shape, strides = pointer(words[3], 0), pointer(words[4], 0)
    for dim in range(kind & 0xFF):
        if shape[dim] != signature[SHAPE + dim]:
            return -1
        if shape[dim] != 1 and strides[dim] != signature[STRIDES + dim]:
            return -1
    return data + offset


@inlined
def _follow(address: Any, link: Any, lines: Any) -> Any:
    """The address in word number `link` at `address`, or 0. Starts loading what it points to."""
    target = pointer(address, 0)[link] if address and link else 0
    if target:
        for line in range(lines):
            prefetch(target + 64 * line)
    return target


@inlined
def _body(tensor: Any, python: Any) -> Any:
    """The address of a tensor's C++ object, or 0."""
    return _follow(tensor if _is_plain(tensor, python) else 0, python.to_body, 4)


@called
def _fetch(tensors: Any, slots: Any, start: Any, stop: Any, python: Any, links: Any) -> None:
    """Load the five links from list items to their gradients' storages, one link at a time.

    The cache misses of a batch then overlap, which halves a survey of many small tensors.
    """
    for i in range(stop - start):
        links[i] = _items(tensors)[slots[start + i]]
        prefetch(links[i])
    for i in range(stop - start):
        links[i] = _body(links[i], python)
    for i in range(stop - start):
        _follow(links[i], python.to_storage, 2)
        links[i] = _follow(links[i], python.to_autograd, 2)
    for i in range(stop - start):
        links[i] = _follow(links[i], python.to_grad, 4)
    for i in range(stop - start):
        _follow(links[i], python.to_storage, 2)


@kernel
def spell_out(lists: Any, joined: Any) -> Any:
    """Whether some lists hold, one after another, the very items of the list `joined`."""
    position = 0
    for number in range(_size(lists)):
        items = _items(lists)[number]
        if position + _size(items) > _size(joined):
            return False
        for i in range(_size(items)):
            if _items(items)[i] != _items(joined)[position + i]:
                return False
        position += _size(items)
    return position == _size(joined)


@kernel
def call_on_slices(function: Any, tensors: Any, constants: Any) -> Any:
    """Call `function` on slices of a list, each just fetched into the cache. False on an error."""
    for start in range(0, _size(tensors), 2 * _BATCH):
        stop = min(start + 2 * _BATCH, _size(tensors))
        for i in range(start, stop):
            prefetch(_items(tensors)[i])
        for deep in range(2):
            for i in range(start, stop):
                body = _body(_items(tensors)[i], constants[0])
                for link in range(1, deep * _BODY_WORDS):
                    _follow(body, link, 1)
        some = _get_slice(tensors, start, stop)
        result = _call(function, some) if some else 0
        _release(some)
        _release(result)
        if result == 0:
            _clear_error()
            return False
    return True


@kernel
def clear(tensors: Any, slots: Any, constants: Any) -> Any:
    """Set the gradient of each tensor in a list by slot to None. False on an error."""
    python, links = constants[0], pointer(scratch(_BATCH), 0)
    for i in range(len(slots)):
        if i % _BATCH == 0:
            _fetch(tensors, slots, i, min(i + _BATCH, len(slots)), python, links)
        if _set_attribute(_items(tensors)[slots[i]], python.grad, python.none) != 0:
            _clear_error()
            return False
    return True


@kernel
def move_to_end(items: Any, indices: Any) -> None:
    """Reorder a list so that the items at some rising indices come last, in one pass."""
    held, moved = _items(items), np.empty(len(indices), np.int64)
    for rank in range(len(indices)):
        moved[rank], start = held[indices[rank]], indices[rank] + 1
        stop = indices[rank + 1] if rank + 1 < len(indices) else _size(items)
        first = pointer(items, 0)[_HEADER + 1] + 8 * start
        copy_bytes(first - 8 * (rank + 1), first, 8 * (stop - start))
    for rank in range(len(indices)):
        held[_size(items) - len(indices) + rank] = moved[rank]


@kernel
def locate(tensors: Any, kinds: Any, layouts: Any, constants: Any) -> Any:
    """The address of each tensor in a list that has its layout's signature, else -1."""
    addresses, found = np.empty(len(kinds), np.int64), scratch(6)
    for i in range(len(kinds)):
        signature = layouts[kinds[i]].signature
        addresses[i] = _address(_items(tensors)[i], signature, constants[0], found)
    return addresses


@kernel
def survey(
    tensors: Any,
    candidates: Any,
    needed: Any,
    slots: Any,
    layouts: Any,
    blocks: Any,
    chunks: Any,
    stepped: Any,
    grads: Any,
    constants: Any,
) -> Any:
    """The spans of a step in which nothing is out of the ordinary, in one pass over the tensors.

    `tensors` is a list by slot, and `needed` has each group's planes. Those `candidates` that have
    a gradient go into the list `stepped`, and their gradients into `grads`, which keeps them alive.

    Returns the spans, their slots, their lane, how many lack packed state, and how many may be
    lazy views. The lane is 0 if any tensor needs a closer look.
    """
    python, found, links = constants[0], scratch(6), pointer(scratch(_BATCH), 0)
    touched, total, lane = np.empty(3 * len(candidates), np.int64), 0, 0
    for i in range(len(candidates)):
        if i % _BATCH == 0:
            stop = min(i + _BATCH, len(candidates))
            for ahead in range(i, stop):
                prefetch(slots.ctypes.data + candidates[ahead] * slots.itemsize + 16)
            _fetch(tensors, candidates, i, stop, python, links)
        tensor, slot = _items(tensors)[candidates[i]], slots[candidates[i]]
        grad = _get_attribute(tensor, python.grad) if _is_plain(tensor, python) else 0
        if grad == python.none:
            _release(grad)
            continue
        kept = grad != 0 and _append(grads, grad) == 0 and _append(stepped, tensor) == 0
        _release(grad)
        layout, value, gradient = layouts[slot.layout], -1, -1
        usual = not (slot.frozen or slot.regional) and needed[slot.group] >= 0
        if kept and usual and (total == 0 or layout.lane == lane):
            value = _address(tensor, layout.signature, python, found)
            gradient = _address(grad, layout.signature, python, found)
        if value < 0 or gradient < 0:
            _clear_error()
            total = lane = 0
            break
        prefetch(blocks.ctypes.data + slot.block * blocks.itemsize)
        touched[3 * total], touched[3 * total + 1] = candidates[i], value
        touched[3 * total + 2] = gradient
        total, lane = total + 1, layout.lane

    spans, picked = np.zeros((FIELDS, total), np.int64), np.empty(total, np.int64)
    starts, lacking, doubtful = np.empty(total, np.int64), 0, 0
    for span in range(total):
        picked[span], starts[span] = touched[3 * span], touched[3 * span + 1]
        slot = slots[picked[span]]
        layout, block = layouts[slot.layout], blocks[slot.block]
        spans[PARAM, span], spans[GRAD, span] = starts[span], touched[3 * span + 2]
        spans[COUNT, span], spans[GROUP, span] = layout.count, slot.group
        spans[STEP, span] = slot.clock + 1
        address = chunks[block.chunk].base + block.offset
        for plane in range(COUNT - STATE):
            if slot.planes >> plane & 1:
                spans[STATE + plane, span] = address
                address += layout.nbytes
        lacking += needed[slot.group] & ~np.int64(slot.planes) != 0
        doubtful += layout.may_be_lazy

    reached, order = 0, order_of(starts)
    for span in order:
        if starts[span] < reached:  # Parameters that share memory.
            lane = 0
        reached = starts[span] + layouts[slots[picked[span]].layout].nbytes
    return spans, picked, lane, lacking, doubtful
