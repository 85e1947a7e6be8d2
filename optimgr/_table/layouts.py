"""The distinct layouts among the managed tensors, so that a tensor's own is one small integer."""

import functools
import importlib
from typing import Any

import numpy as np
from torch import Tensor

from optimgr._arena.ledger import Blocks, Chunks, pitch_of
from optimgr._columns import Columns, Ints, collector_paused, column
from optimgr._kernels.layout import WIDTH, Facts, Layout, signature
from optimgr._kernels.tables import Lane


class Layouts(Columns):
    nbytes = column(np.int64)
    pitch = column(np.int64)  # From one plane of packed state to the next.
    count = column(np.int64)  # Real numbers.
    lane = column(np.int64)  # An index into `lanes`.
    signature = column(np.int64, WIDTH)
    # A conjugated view keeps its strides, and so can a negated view of one element.
    may_be_lazy = column(np.bool_)
    is_contiguous = column(np.bool_)  # Among those that have a lane.

    def __init__(self) -> None:
        super().__init__()
        self.lanes: list[Lane | None] = [None]
        self._ids: dict[Facts, int] = {}
        self._layouts: dict[int, Layout] = {}

    def __getitem__(self, index: int | np.integer[Any]) -> Layout:
        return self._layouts[int(index)]

    def intern(self, facts: Facts) -> int:
        if index := self._ids.get(facts):
            return index
        index, lane = int(self.take(1)[0]), (layout := Layout(*facts)).lane
        if lane not in self.lanes:
            self.lanes.append(lane)
        self.nbytes[index], self.lane[index] = layout.nbytes, self.lanes.index(lane)
        self.pitch[index] = pitch_of(layout.nbytes, layout.device)
        if lane is not None:
            self.count[index] = layout.nbytes // lane.dtype.itemsize
            self.signature[index] = signature(layout)
            self.is_contiguous[index] = layout.is_contiguous
            self.may_be_lazy[index] = layout.dtype.is_complex or self.count[index] == 1
        self._ids[layout], self._layouts[index] = index, layout
        return index

    def keep_only(self, used: Ints, tensors: int) -> None:
        """Once there are many more than so many `tensors` can have."""
        if len(self) > 2 * tensors + 1024:
            self.give_back(unused := np.setdiff1d(np.fromiter(self._layouts, np.int64), used))
            for index in unused.tolist():
                del self._ids[self._layouts.pop(index)]

    def locate(self, tensors: list[Tensor], expected: Ints, probe: Any | None) -> Ints:
        """Each tensor's address; 0 if it has no raw memory; -1 if it is not as expected.

        That includes storage that was freed. `probe` vouches for most faster than Python.
        """
        if probe is None:
            layouts = map(self._layouts.__getitem__, expected.tolist())
            return np.array(list(map(_address, tensors, layouts)), np.int64)
        addresses, doubtful = probe.locate(tensors, expected, self.rows)
        for i in doubtful:
            addresses[i] = _address(tensors[i], self._layouts[expected.item(i)])
        return addresses  # type: ignore[no-any-return]


def _address(tensor: Tensor, layout: Layout) -> int:
    if not layout.holds(tensor):
        return -1
    return 0 if layout.strides is None else tensor.data_ptr()


@functools.cache
@collector_paused()
def load_probe(slot: np.dtype[np.void]) -> Any | None:
    """None if it cannot run here. Python makes the same checks, so there is nothing to warn of."""
    try:
        probe = importlib.import_module("optimgr._kernels.cpu.probe")
        probe.prepare(np.zeros(1, slot), Layouts().rows, Blocks().rows, Chunks().rows)
    except Exception:  # A compiler can fail in any way.
        return None
    return probe
