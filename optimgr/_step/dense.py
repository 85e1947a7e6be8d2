"""Whole tensors through the kernels: one launch per device and dtype."""

from collections.abc import Callable

import attrs
import numpy as np
import torch

from optimgr._arena import ledger
from optimgr._columns import Ints, Mask, split_by
from optimgr._kernels.layout import PLAIN_TYPES, has_memory, is_lazy_view
from optimgr._kernels.tables import COUNT, FIELDS, GRAD, GROUP, PARAM, Backend, Lane
from optimgr._native import tensors as native
from optimgr._optimizers.rule import Reading
from optimgr._state import StateStore
from optimgr._state.binding import Binding
from optimgr._state.entries import relaid
from optimgr._step import warming
from optimgr._step.gradients import Found
from optimgr._table import ParamTable


@attrs.define(eq=False)
class Launch:
    """Until `bind`, `spans` has only packed state. `found` keeps alive all that it points to."""

    store: StateStore
    backend: Backend
    lane: Lane
    found: Found
    spans: Ints
    reading: Reading
    loose: Ints | None = None  # As `Binding` takes it. Empty if all state is packed.
    binding: Binding | None = None
    _step: Callable[[], None] = attrs.field(init=False)

    def bind(self) -> None:
        if self.loose is None or len(self.loose):
            needed = self.reading.needed[self.spans[GROUP]]
            self.binding = Binding(self.store, self.found.slots, needed, self.spans, self.loose)
        options, table = self.reading.options, self.store.table
        if table.warmups:
            options, self.spans[GROUP] = warming.in_kernels(table, self.found.slots, options)
        self._step = self.backend.plan_spans(self.spans, options, self.lane)

    def run(self) -> None:
        store = self.store
        (store.table.probe or native).increment_versions(self.found.tensors)
        self._step()
        if self.binding is not None:
            self.binding.commit(self.spans)
        store.packer.set_clocks(self.found.slots, self.spans)

    def cancel(self) -> None:
        if self.binding is not None:
            self.binding.cancel()


def plan_usual(
    table: ParamTable, store: StateStore, slots: Ints, reading: Reading | None, into: list[Launch]
) -> Ints:
    """The probe's share of `plan`, in one pass. Returns the slots that need a closer look."""
    if reading is None or table.probe is None or not table.rule.packs:
        return slots
    layouts = table.layouts
    tables = table.columns.rows, layouts.rows, *store.packer.arena.tables
    tensors, grads, spans, picked, index, lacking, large, doubtful = table.probe.survey(
        table.tensors, slots, reading.needed, ledger.LARGEST_BLOCK, *tables
    )
    picked, unusual = picked[: len(tensors)], picked[len(tensors) :]
    if tensors:
        if (lane := layouts.lanes[index]) is None or not (backend := store.backends.get(lane)):
            return slots
        for i in doubtful.tolist():
            if is_lazy_view(tensors[i]) or is_lazy_view(grads[i]):
                return slots
        found = Found(picked, tensors, grads)
        store.packer.describe_scalars(picked, spans)
        into.append(Launch(store, backend, lane, found, spans, reading, None if lacking else large))
    return unusual  # type: ignore[no-any-return]


def plan(
    store: StateStore, found: Found, apart: list[int], reading: Reading | None, into: list[Launch]
) -> Mask:
    """Add launches for what kernels cover, except at the positions `apart`. Returns their mask."""
    table, taken = store.table, np.zeros(len(found), np.bool_)
    if reading is None or not table.rule.packs:
        return taken
    kinds, keys = table.columns.layout[found.slots], table.columns.group[found.slots]
    counts = table.layouts.count[kinds]
    lanes = table.layouts.lane[kinds] * (reading.needed[keys] >= 0)
    lanes[apart] = 0
    for index, picked in split_by(lanes):
        lane = table.layouts.lanes[index]
        if lane is None or store.backends.route(lane)[0] is None:
            continue
        part = found if len(picked) == len(found) else found.at(picked)
        is_located = (addresses := table.locate(part.slots, part.tensors)) > 0
        part, picked, addresses = part.where(is_located), picked[is_located], addresses[is_located]
        spans = np.zeros((FIELDS, len(picked)), np.int64)
        spans[PARAM], spans[COUNT], spans[GROUP] = addresses, counts[picked], keys[picked]
        store.packer.describe(part.slots, spans)
        spans[GRAD] = _gradient_addresses(table, part)
        fit = (spans[GRAD] > 0) & ~_overlapping(spans, lane)
        if not fit.all():
            part, picked, spans = part.where(fit), picked[fit], np.ascontiguousarray(spans[:, fit])
        if len(picked) and (backend := store.backends.get(lane)):
            into.append(Launch(store, backend, lane, part, spans, reading))
            taken[picked] = True
    return taken


def _gradient_addresses(table: ParamTable, found: Found) -> Ints:
    """A dense gradient with other strides than its parameter is replaced, in `found`, by a copy."""
    addresses = table.locate(found.slots, found.grads)
    for i in np.flatnonzero(addresses <= 0).tolist():
        grad, layout = found.grads[i], table.layout_of(found.slots[i])
        alike = (grad.shape, grad.dtype, grad.device) == (layout.shape, layout.dtype, layout.device)
        plain = type(grad) in PLAIN_TYPES and grad.layout is torch.strided
        if alike and plain and has_memory(grad):
            found.grads[i] = relaid(grad, layout)
            addresses[i] = found.grads[i].data_ptr()
    return addresses


def _overlapping(spans: Ints, lane: Lane) -> Mask:
    """Distinct parameters can share memory. Threads would race on those, and torch would not."""
    order, shared = np.argsort(spans[PARAM]), np.zeros(spans.shape[1], np.bool_)
    starts = spans[PARAM, order]
    ends = starts + spans[COUNT, order] * lane.dtype.itemsize
    reached = starts[1:] < np.maximum.accumulate(ends)[:-1]
    shared[order[1:][reached]] = shared[order[:-1][reached]] = True
    return shared
