"""Whole tensors through the kernels: one launch per device and dtype."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from optimgr._columns import Ints, Mask, split_by
from optimgr._kernels.layout import PLAIN_TYPES
from optimgr._kernels.tables import COUNT, FIELDS, GRAD, GROUP, PARAM, Backend, Lane, Options
from optimgr._operations.core import Core
from optimgr._operations.stepping import layouts
from optimgr._operations.stepping.gradients import Found
from optimgr._state.entries import relaid


@attrs.frozen(eq=False)
class Launch:
    """`spans` has only the state that is packed. `found` keeps alive all that it points to."""

    backend: Backend
    lane: Lane
    found: Found
    spans: Ints
    options: Options
    needed: Ints  # The planes of each span.

    def run(self) -> None:
        self.backend.step(self.spans, self.options, self.lane, clocked=False)
        torch.autograd.graph.increment_version(self.found.tensors)


def obstacle(group: Mapping[str, Any]) -> str | None:
    """Why no kernel can step a group, if none can."""
    if group.get("capturable") or group.get("differentiable"):
        return "capturable=True" if group.get("capturable") else "differentiable=True"
    if isinstance(rate := group["lr"], Tensor) and not rate.is_cpu:
        return "lr is a tensor on a device"
    return None


def read_options(core: Core) -> tuple[Options, Ints]:
    """By group key: the options that a kernel reads, and the planes it needs, or -1 if it can't."""
    schema, groups = core.schema, core.registry.groups.by_key
    size = max(groups, default=0) + 1
    options, needed = np.zeros(size, schema.rule), [-1] * size
    for key, record in groups.items():
        if obstacle(group := record.options) is None:
            options[key], needed[key] = schema.read_options(group), schema.needed(group)
    return options, np.array(needed, np.int64)


def plan(core: Core, found: Found, addresses: Ints, wanted: Mask) -> tuple[list[Launch], Mask]:
    """Launches for what kernels cover among the `wanted`, and a mask of those they take."""
    taken = np.zeros(len(found), np.bool_)
    if not (core.backends.enabled and wanted.any()):
        return [], taken
    columns, table, launches = core.registry.columns, core.registry.layouts, []
    kinds, keys = columns.layout[found.slots], columns.group[found.slots]
    options, planes = read_options(core)
    needed, counts = planes[keys], table.count[kinds]
    lanes = table.lane[kinds] * (wanted & (needed >= 0) & (addresses > 0))
    for index, picked in split_by(lanes):
        lane = table.lanes[index]
        if lane is None or core.backends.route(lane)[0] is None:
            continue
        part = found if len(picked) == len(found) else found.at(picked)
        spans = np.zeros((FIELDS, len(picked)), np.int64)
        spans[PARAM], spans[COUNT], spans[GROUP] = addresses[picked], counts[picked], keys[picked]
        core.store.packer.describe(part.slots, spans)
        spans[GRAD] = _gradient_addresses(core, part)
        fit = (spans[GRAD] > 0) & ~_overlapping(spans, lane)
        if not fit.all():
            part, picked, spans = part.where(fit), picked[fit], np.ascontiguousarray(spans[:, fit])
        if len(picked) and (backend := core.backends.get(lane)):
            launches.append(Launch(backend, lane, part, spans, options, needed[picked]))
            taken[picked] = True
    return launches, taken


def _gradient_addresses(core: Core, found: Found) -> Ints:
    """A dense gradient with other strides than its parameter is replaced, in `found`, by a copy."""
    addresses = layouts.locate(core, found.slots, found.grads)
    for i in np.flatnonzero(addresses <= 0).tolist():
        grad, layout = found.grads[i], core.registry.layout_of(found.slots[i])
        alike = (grad.shape, grad.dtype, grad.device) == (layout.shape, layout.dtype, layout.device)
        if alike and type(grad) in PLAIN_TYPES and grad.layout is torch.strided:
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
