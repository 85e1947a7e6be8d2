"""Changing the rows of a keyed table's weight, with their state if a manager has it."""

from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints
from optimgr._copying import cloned
from optimgr._edit import Edit, InPlace, resize_in_place
from optimgr._kernels.devices import CPU, sent
from optimgr._native import signals
from optimgr._native.tensors import has_aliases
from optimgr._regions import Cells, Piece, RegionGradient, pieces_of
from optimgr._state import (
    ParamState,
    Splice,
    Swap,
    catch_up,
    conform,
    owner_of,
)
from optimgr._verbs.regions import check_supported

T = TypeVar("T")
Done = Callable[[], None]  # Tells the directory, as part of the same change.
_ON_HOST = "_optimgr_rows"


def on_device(rows: Ints, device: torch.device) -> Tensor:
    """It remembers them, so that nobody need wait to read them back."""
    tensor = torch.from_numpy(rows) if device == CPU else sent(torch.from_numpy(rows), device)
    vars(tensor)[_ON_HOST] = rows
    return tensor


class Weights:
    """For one call. Each change is whole or not at all."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.store = weight, owner_of(weight)
        self._slot = self.store.table.slot_of(weight) if self.store else 0

    def run(self, changes: bool, act: Callable[..., T], *args: Any) -> T:
        """As one moment for other threads and for signals."""
        if self.store is None:
            return signals.put_off(act, self, *args)
        return self.store.guard.run(changes, act, self, *args)

    @property
    def frozen_cells(self) -> Tensor | None:
        return self.store.table.frozen_cells.get(self._slot) if self.store else None

    @property
    def is_frozen(self) -> bool:
        return bool(self.store and self.store.table.frozen_now(np.array([self._slot]))[0])

    def check(self) -> None:
        """Before the first change."""
        if store := self.store:
            catch_up(store.table, store, settling=True)
            if not (slot := store.table.slot_of(self.weight)):  # It was unlisted by hand.
                self.store = None
                return
            check_supported(store.table, self.weight, 1)
            conform(store, np.array([slot]), [self.weight], values=True)

    def resize(
        self, change: Splice | Swap, fill: Tensor | int, most: int | None, done: Done
    ) -> None:
        def write(then: Callable[..., None], edit: Edit | None) -> None:
            weight, store, slot = self.weight, self.store, self._slot
            if store is not None and edit is not None:
                if not InPlace(then, most).resize_managed(store, slot, change, fill):
                    edit.splice(slot, change.as_splice(), fill)
            else:
                InPlace(then, most).resize(weight, change, fill)

        self._change(write, done)

    def overwrite(self, rows: Ints, values: Tensor, done: Done) -> None:
        """They start afresh, and lose their pending gradient."""

        def write(then: Callable[..., None], edit: Edit | None) -> None:
            weight, store, slot = self.weight, self.store, self._slot
            if has_aliases(weight):  # As in a state_dict, whose ids would not follow.
                weight.data = cloned(weight)
            cells = Cells(weight.shape, 1, on_device(rows, weight.device))
            if isinstance(grad := weight.grad, RegionGradient) and _may_touch(grad, rows):
                then(
                    grad.copy_,
                    RegionGradient.of(weight, [_without(p, cells) for p in pieces_of(grad)]),
                )
            elif grad is not None and not isinstance(grad, RegionGradient):
                then(setattr, weight, "grad", grad.to_dense().index_fill(0, cells.flat, 0))
            if store is not None and edit is not None and store.loosened(slot):
                clocks = store.open_cells(slot, 1)
                edit.bring_back(slot)
                then(store.restart_cells, slot, cells, clocks, False)
                then(store.set_clocks_ahead, slot, clocks)
            then(cells.write, weight, values)

        self._change(write, done)

    def exchange(self, values: Tensor, done: Done) -> None:
        """All rows are other ids' now."""

        def write(then: Callable[..., None], edit: Edit | None) -> None:
            if edit is None:
                then(resize_in_place, self.weight, values)
            else:
                edit.put(self._slot, ParamState(), values)

        self._change(write, done)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _change(
        self, write: Callable[[Callable[..., None], Edit | None], None], done: Done
    ) -> None:
        def write_all(edit: Edit) -> None:
            write(edit.then, edit)
            edit.then(done)

        if (store := self.store) is not None:
            Edit(store).run(write_all)
            return
        queue: list[tuple[Any, ...]] = []
        write(lambda *call: queue.append(call), None)
        for change, *args in [*queue, (done,)]:
            change(*args)


def _may_touch(grad: RegionGradient, rows: Ints) -> bool:
    for region, _ in grad.terms:
        if not (isinstance(region, Cells) and region.depth == 1):
            return True
        theirs = vars(region.flat).get(_ON_HOST)
        if np.isin(
            region.flat.cpu().numpy() if theirs is None else theirs, rows, kind="sort"
        ).any():
            return True
    return False


def _without(piece: Piece, rows: Cells) -> Piece:
    cells, values = piece.as_cells(max(piece.region.depth, 1))
    keep = ~torch.isin(cells.coordinates()[0], rows.flat)
    return Piece(attrs.evolve(cells, flat=cells.flat[keep]), values[keep])
