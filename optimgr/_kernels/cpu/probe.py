"""The probe, where addresses enter a kernel: compiled checks of tensors against their layouts.

It reads no values, so it serves any device.
"""

from typing import Any

import numpy as np
from torch import Tensor

from optimgr._columns import Ints, Rows
from optimgr._kernels.cpu.transfer import order_of
from optimgr._kernels.layout import DEVICE, KIND, SHAPE, STRIDES, is_lazy_view
from optimgr._kernels.tables import COUNT, FIELDS, GRAD, GROUP, PARAM, STATE, STEP
from optimgr._native import objects, tensors as native
from optimgr._native.compiler import kernel, pointer, prefetch, scratch
from optimgr._native.objects import BATCH, CONSTANTS, append, items_of, release
from optimgr._native.subroutines import inlined


def prepare(slots: Rows, layouts: Rows, blocks: Rows, chunks: Rows) -> None:
    """Compile for such tables, or load from the cache. It raises where torch does not fit."""
    if not objects.ARE_READABLE:
        raise NotImplementedError("The probe cannot read the objects of this torch or Python.")
    none = np.zeros(0, np.int64)
    locate([], np.zeros(0, np.int32), layouts)
    spell_out([], [])
    increment_versions([])
    clear([], none)
    delete([], [])
    survey([], none, none, 0, slots, layouts, blocks, chunks)
    # Their types never change, and working them out takes a twentieth of a small step.
    _compiled.update({each: each.get_overload(*each.signatures) for each in _compiled})


def spell_out(lists: list[list[Tensor]], joined: list[Tensor]) -> bool:
    return bool(objects.spell_out(id(lists), id(joined)))


def increment_versions(tensors: list[Tensor]) -> None:
    """As torch's, which on a long list waits for three cache misses per tensor, one by one."""
    if not _compiled[objects.call_on_slices](id(native.increment_versions), id(tensors), CONSTANTS):
        native.increment_versions(tensors)  # To raise what went wrong.


def clear(tensors: list[Tensor], slots: Ints) -> bool:
    """Set the gradients at `slots` to None. If it says False, Python must, to raise the error."""
    return bool(_compiled[objects.clear](id(tensors), slots, CONSTANTS))


def delete(items: list[Any], indices: list[int]) -> None:
    """At distinct, rising indices."""
    assert not indices or 0 <= indices[0] <= indices[-1] < len(items)
    objects.move_to_end(id(items), np.array(indices, np.int64))
    del items[len(items) - len(indices) :]


def locate(tensors: list[Tensor], kinds: Ints, layouts: Rows) -> tuple[Ints, list[int]]:
    """The address of each that has its layout, and the positions of those it cannot vouch for."""
    assert len(tensors) == len(kinds)
    kinds = np.ascontiguousarray(kinds, np.int32)
    found, doubtful = _compiled[_locate](id(tensors), kinds, layouts, CONSTANTS)
    return found, [i for i in doubtful.tolist() if found.item(i) < 0 or is_lazy_view(tensors[i])]


def survey(
    tensors: list[Tensor], candidates: Ints, needed: Ints, largest: int, *tables: Rows
) -> tuple[Any, ...]:
    """The usual tensors, their gradients, and all that the kernel returns."""
    lists: list[list[Tensor]] = [tensors, [], []]
    found = _compiled[_survey](
        tuple(map(id, lists)), candidates, needed, largest, tables, CONSTANTS
    )
    return *lists[1:], *found


@inlined
def _address(tensor: Any, layout: Any, python: Any, found: Any) -> Any:
    """-1 unless it is a plain tensor with that layout and its memory. `found` is six free words."""
    signature, words = layout.signature, pointer(found, 0)
    if signature[DEVICE] == 0 or not objects.describe(tensor, python, found):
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
    return data + offset if objects.room(tensor, itemsize, python, found) >= layout.nbytes else -1


@kernel
def _locate(tensors: Any, kinds: Any, layouts: Any, constants: Any) -> Any:
    addresses, doubtful = np.empty(len(kinds), np.int64), np.empty(len(kinds), np.int64)
    found, count = scratch(6), 0
    for i in range(len(kinds)):
        tensor, python, addresses[i] = items_of(tensors)[i], constants[0], -1
        if not objects.is_sparse(tensor, python, found):
            addresses[i] = _address(tensor, layouts[kinds[i]], python, found)
        doubtful[count] = i
        count += addresses[i] < 0 or layouts[kinds[i]].may_be_lazy
    return addresses, doubtful[:count]


@kernel
def _survey(
    lists: Any, candidates: Any, needed: Any, largest: Any, tables: Any, constants: Any
) -> Any:
    """Make spans of the `candidates` whose gradient is in no way unusual, in one pass over them.

    `tensors` is a list by slot, and `needed` has each group's planes. The usual ones go into the
    list `stepped`, and their gradients into `grads`, which keeps them alive.

    Returns the spans, their slots and then those that need a closer look, the spans' lane, how many
    lack the packed state that they could have, which need more than the `largest` block, and which
    may be lazy views. The lane is 0 if any share memory.
    """
    (tensors, stepped, grads), (slots, layouts, blocks, chunks) = lists, tables
    python, found, links = constants[0], scratch(6), pointer(scratch(BATCH), 0)
    touched, unusual = np.empty(3 * len(candidates), np.int64), np.empty(len(candidates), np.int64)
    total = others = lane = 0
    for i in range(len(candidates)):
        if i % BATCH == 0:
            stop = min(i + BATCH, len(candidates))
            for ahead in range(i, stop):
                prefetch(slots.ctypes.data + candidates[ahead] * slots.itemsize + 16)
            objects.fetch(tensors, candidates, i, stop, python, links)
        tensor, slot = items_of(tensors)[candidates[i]], slots[candidates[i]]
        grad = objects.gradient_of(tensor, python)
        if grad == python.none:
            release(grad)
            continue
        layout, value, gradient = layouts[slot.layout], -1, -1
        usual = not (slot.frozen or slot.regional) and needed[slot.group] >= 0
        usual = usual and grad != 0 and not objects.is_sparse(grad, python, found)
        if usual and (total == 0 or layout.lane == lane):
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

    spans, picked = np.zeros((FIELDS, total), np.int64), np.empty(total + others, np.int64)
    for i in range(others):
        picked[total + i] = unusual[i]
    starts, doubtful = np.empty(total, np.int64), np.empty(total, np.int64)
    large, lacking, outsized, doubts = np.empty(total, np.int64), 0, 0, 0
    for span in range(total):
        picked[span], starts[span] = touched[3 * span], touched[3 * span + 1]
        slot = slots[picked[span]]
        layout, block = layouts[slot.layout], blocks[slot.block]
        spans[PARAM, span], spans[GRAD, span] = starts[span], touched[3 * span + 2]
        spans[COUNT, span], spans[GROUP, span] = layout.count, slot.group
        spans[STEP, span] = slot.clock + 1
        address, size = chunks[block.chunk].base + block.offset, 0
        for plane in range(COUNT - STATE):
            size += layout.pitch * (needed[slot.group] >> plane & 1)
            if slot.planes >> plane & 1:
                spans[STATE + plane, span] = address
                address += layout.pitch
        if needed[slot.group] & ~np.int64(slot.planes):
            large[outsized] = span
            outsized, lacking = outsized + (size > largest), lacking + (size <= largest)
        doubtful[doubts], doubts = span, doubts + layout.may_be_lazy

    reached, order = 0, order_of(starts)
    for span in order:
        if starts[span] < reached:
            lane = 0
        reached = starts[span] + layouts[slots[picked[span]].layout].nbytes
    return spans, picked, lane, lacking, large[:outsized], doubtful[:doubts]


_compiled = {each: each for each in (_survey, _locate, objects.clear, objects.call_on_slices)}
