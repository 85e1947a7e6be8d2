"""Where addresses enter a kernel: each tensor is checked against the layout that it should have."""

from typing import Any

import numpy as np

from optimgr._kernels.cpu.sorting import order_of
from optimgr._kernels.signatures import DEVICE, KIND, SHAPE, STRIDES
from optimgr._kernels.tables import COUNT, FIELDS, GRAD, GROUP, PARAM, STATE, STEP
from optimgr._native.compiler import inlined, kernel, pointer, prefetch, scratch
from optimgr._native.objects import (
    BATCH,
    append,
    describe,
    fetch,
    gradient_of,
    items_of,
    release,
    room,
)


@inlined
def _address(tensor: Any, layout: Any, python: Any, found: Any) -> Any:
    """-1 unless it is a plain tensor with that layout and its memory. `found` is six free words."""
    signature, words = layout.signature, pointer(found, 0)
    if signature[DEVICE] == 0 or not describe(tensor, python, found):
        return -1
    data, device, kind, offset = words[0], words[1], words[2], words[5]
    if data == 0 or device != signature[DEVICE] or kind != signature[KIND]:
        return -1
    shape, strides = pointer(words[3], 0), pointer(words[4], 0)
    for dim in range(kind & 0xFF):
        if shape[dim] != signature[SHAPE + dim]:
            return -1
        if shape[dim] != 1 and strides[dim] != signature[STRIDES + dim]:
            return -1
    itemsize = (kind >> 40 & 0xFF) // 8
    return data + offset if room(tensor, itemsize, python, found) >= layout.nbytes else -1


@kernel
def locate(tensors: Any, kinds: Any, layouts: Any, constants: Any) -> Any:
    """The address of each tensor in a list that has its layout, else -1."""
    addresses, found = np.empty(len(kinds), np.int64), scratch(6)
    for i in range(len(kinds)):
        addresses[i] = _address(items_of(tensors)[i], layouts[kinds[i]], constants[0], found)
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
    """Make spans of the `candidates` whose gradient is in no way unusual, in one pass over them.

    `tensors` is a list by slot, and `needed` has each group's planes. The usual ones go into the
    list `stepped`, and their gradients into `grads`, which keeps them alive.

    Returns the spans, their slots, the slots that need a closer look, the spans' lane, how many
    lack packed state, and how many may be lazy views. The lane is 0 if any share memory.
    """
    python, found, links = constants[0], scratch(6), pointer(scratch(BATCH), 0)
    touched, unusual = np.empty(3 * len(candidates), np.int64), np.empty(len(candidates), np.int64)
    total = others = lane = 0
    for i in range(len(candidates)):
        if i % BATCH == 0:
            stop = min(i + BATCH, len(candidates))
            for ahead in range(i, stop):
                prefetch(slots.ctypes.data + candidates[ahead] * slots.itemsize + 16)
            fetch(tensors, candidates, i, stop, python, links)
        tensor, slot = items_of(tensors)[candidates[i]], slots[candidates[i]]
        grad = gradient_of(tensor, python)
        if grad == python.none:
            release(grad)
            continue
        layout, value, gradient = layouts[slot.layout], -1, -1
        usual = not (slot.frozen or slot.regional) and needed[slot.group] >= 0
        if grad and usual and (total == 0 or layout.lane == lane):
            value = _address(tensor, layout, python, found)
            gradient = _address(grad, layout, python, found)
        if value < 0 or gradient < 0:
            unusual[others], others = candidates[i], others + 1
        else:
            append(grads, grad)
            append(stepped, tensor)
            prefetch(blocks.ctypes.data + slot.block * blocks.itemsize)
            touched[3 * total], touched[3 * total + 1] = candidates[i], value
            touched[3 * total + 2] = gradient
            total, lane = total + 1, layout.lane
        release(grad)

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
        if starts[span] < reached:
            lane = 0
        reached = starts[span] + layouts[slots[picked[span]].layout].nbytes
    return spans, picked, unusual[:others], lane, lacking, doubtful
