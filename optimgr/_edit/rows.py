"""Resizing rows where they lie, at the cost of those that come or go.

Making room changes no value. So it is done at once, a tensor at a time, and is never undone.
"""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from optimgr._copying import cloned
from optimgr._edit.storage import resize_in_place
from optimgr._kernels.layout import WORDS, require_memory
from optimgr._native.tensors import other_holders
from optimgr._regions import deepened, is_dense
from optimgr._state import Clocks, ParamState, Pending, Splice, StateStore, Swap, capacity, steps_in

Then = Callable[..., None]  # Queues a change, as `Edit.then` does.
Fill = Tensor | complex


class InPlace:
    """For the tensors of one edit."""

    def __init__(self, then: Then, most_rows: int | None = None) -> None:
        self._then, self._most = then, most_rows
        self._scratch: dict[torch.device, Tensor] = {}  # For the rows that move, of any one tensor.

    def resize(
        self, tensor: Tensor, change: Splice | Swap, fill: Fill, *, copy: bool = False
    ) -> None:
        """One that has no state, which is copied if need be. Its gradient follows."""
        if copy or change.dim or not capacity.can_have_room(tensor):
            splice = change.as_splice()
            values = splice.apply(tensor, fill)
            pending = Pending.of(tensor).spliced(splice, tensor, values)
        else:
            values = self._resized(tensor, change, fill, inherit=False)
            if tensor.grad is not None and is_dense(tensor.grad):
                tensor.grad = cloned(tensor.grad)
            pending = self._pending(Pending.of(tensor), tensor, values, change)
        self._then(resize_in_place, tensor, values)
        self._then(setattr, tensor, "grad", pending.grad)

    def resize_managed(
        self, store: StateStore, slot: int, change: Splice | Swap, fill: Fill
    ) -> bool:
        """False if it must be copied instead."""
        table, tensor = store.table, store.table.tensors[slot]
        if change.dim or slot in store.offloaded or not capacity.can_have_room(tensor):
            return False
        rule, entry, shape = table.rule, store.loosened(slot), tensor.shape
        keys = [key for key in entry if rule.is_plane(key, entry[key], shape)]
        if not all(capacity.can_have_room(entry[key]) for key in keys):
            return False
        store.roomy[tensor], planes = None, {}
        for key in keys:
            if other_holders(entry, key):
                require_memory(entry[key])
                entry[key] = capacity.rehomed(entry[key], change.size_after, self._most)
            fresh = rule.fresh_value(key, table.options_of(slot), entry[key].dtype)
            planes[key] = self._resized(entry[key], change, fresh, inherit=True)
        clocks, cells = self._clocks(store, slot, change), table.frozen_cells.get(slot)
        if cells is not None and (cells.ndim or isinstance(change, Splice)):
            cells = self._resized(deepened(cells, shape, 1), change, False, inherit=False)
        values = self._resized(tensor, change, fill, inherit=False)
        if (pending := store.pending(slot)).grad is not None and is_dense(pending.grad):
            # Nothing tells whether someone holds it. So it is copied, and the original let go.
            store.put_pending(slot, pending := attrs.evolve(pending, grad=cloned(pending.grad)))
        state = ParamState(entry, clocks, cells, (), self._pending(pending, tensor, values, change))
        self._then(resize_in_place, tensor, values)
        self._then(table.note_layout, slot)
        self._then(entry.update, planes)
        self._then(store.put, slot, state)
        if isinstance(change, Swap):
            self._then(store.after_cut, slot, _takes_the_oldest(store, slot, change))
        elif not change.size:  # A count or a flag for all rows can outlast them.
            self._then(store.after_cut, slot, True)
        return True

    def _clocks(self, store: StateStore, slot: int, change: Splice | Swap) -> Clocks | None:
        is_uneven = store.table.rule.elementwise and (change.adds_fresh or store.has_clocks(slot))
        if not (is_uneven and store.loosened(slot)):
            return None
        before = store.open_cells(slot, 1)
        ticks, *scalars = (self._resized(grid, change, 0, inherit=True) for grid in before.grids)
        return Clocks(ticks, dict(zip(before.scalars, scalars, strict=True)))

    def _pending(self, before: Pending, old: Tensor, new: Tensor, change: Splice | Swap) -> Pending:
        if (grad := before.grad) is None and before.restrictions is None:
            return before
        dense = None
        if grad is not None and capacity.can_have_room(grad):
            dense = self._resized(grad, change, 0, inherit=False)
        return before.spliced(change.as_splice(), old, new, dense)

    def _resized(
        self, tensor: Tensor, change: Splice | Swap, fill: Fill, *, inherit: bool
    ) -> Tensor:
        """What `tensor` will be, over its memory. Until the edit is applied, it is as it was."""
        if not capacity.has_room(tensor, rows := change.size_after):
            require_memory(tensor)
            tensor.data = capacity.rehomed(tensor, rows, self._most)
        result = capacity.with_rows(tensor, rows)
        if isinstance(change, Splice):
            change.fill_tail(result[change.size :], tensor, fill, inherit=inherit)
        elif size := len(change.sources) * (tensor.nbytes // max(change.size, 1)):
            if len(self._scratch.get(device := tensor.device, ())) < size:
                self._scratch[device] = torch.empty(size, dtype=torch.uint8, device=device)
            moves = change.sources.to(device), change.destinations.to(device)
            self._then(self._move, capacity.with_rows(tensor, change.size), *moves)
        return result

    def _move(self, tensor: Tensor, sources: Tensor, destinations: Tensor) -> None:
        """As integers, since torch does not index every dtype."""
        width, word = tensor.shape[1:].numel(), WORDS.get(tensor.itemsize, torch.int64)
        rows = tensor.as_strided((len(tensor), width), (width, 1)).view(word)
        moving = self._scratch[tensor.device][: len(sources) * width * tensor.itemsize]
        moving = moving.view(word).view(len(sources), -1)
        rows.index_copy_(0, destinations, torch.index_select(rows, 0, sources, out=moving))


def _takes_the_oldest(store: StateStore, slot: int, cut: Swap) -> bool:
    if (clocks := store.clocks(slot)) is None or not len(cut.removed):
        return not cut.survivors
    leaving = clocks.ticks[cut.removed.to(clocks.ticks.device)]
    return int(leaving.max()) >= steps_in(store.entry(slot))
