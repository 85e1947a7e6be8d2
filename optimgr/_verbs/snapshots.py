"""Copies of values, state and buffers that can be written back any number of times."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn

from optimgr._copying import cloned
from optimgr._edit.edit import Edit
from optimgr._edit.storage import check_writable
from optimgr._errors import ConflictError, InvalidTypeError, InvalidValueError
from optimgr._formats import SNAPSHOT
from optimgr._kernels.layout import Layout
from optimgr._state.clocks import Clocks
from optimgr._state.conforming import conform, require_values
from optimgr._state.param_state import ParamState
from optimgr._state.state_store import StateStore
from optimgr._table.options import own_options
from optimgr._table.table import ParamTable
from optimgr._verbs import targets
from optimgr._verbs.targets import Target

_Buffer = tuple[nn.Module, str, Tensor]


@attrs.frozen(eq=False)
class _Saved:
    tensor: Tensor
    layout: Layout  # The one that the state is for.
    values: Tensor
    state: ParamState | None
    devices: dict[str, torch.device]  # Where the tensors of the state were.
    group: dict[str, Any] | None  # The options of its group, if all of that was saved with state.

    def to_plain(self) -> dict[str, Any]:
        state = self.state
        grids = state and state.clocks and (state.clocks.ticks, state.clocks.scalars)
        fields = attrs.asdict(self, recurse=False)
        return fields | {"layout": tuple(self.layout), "state": state and (state.entry, grids)}

    @classmethod
    def from_plain(cls, layout: Any, state: Any, **fields: Any) -> "_Saved":
        state = state and ParamState(state[0], state[1] and Clocks(*state[1]))
        return cls(layout=Layout(*layout), state=state, **fields)


class Snapshot:
    """What `OptimizerManager.snapshot` copied. Its only use is to be passed to `restore`."""

    __module__ = "optimgr"

    def __init__(self, saved: list[_Saved], buffers: list[_Buffer]) -> None:
        self._saved, self._kept_buffers = saved, buffers

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self._saved)} parameters, {len(self._kept_buffers)} buffers>"

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        parameters = [item.to_plain() for item in self._saved]
        return SNAPSHOT.encode({"parameters": parameters, "buffers": self._kept_buffers})

    def __setstate__(self, state: Any) -> None:
        fields = SNAPSHOT.unpickle(state)
        self._saved = [_Saved.from_plain(**item) for item in fields["parameters"]]
        self._kept_buffers = list(fields["buffers"])


def take(
    table: ParamTable,
    store: StateStore | None,
    target: "Target | None",
    device: torch.device | str | None,
) -> Snapshot:
    """Without a `store` it leaves the state out."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InvalidValueError(f"Cannot keep a snapshot on {device!r}: {error}") from error
    selection = targets.select(table, target)
    slots = targets.managed(table, selection)
    if store and 0 < len(slots) < len(table):
        table.rule.refuse_if_coupled("save the state of only some")
    whole = table.whole_groups(slots) if store and not table.rule.stock else []
    groups = {r: cloned(own_options(table.optimizer.defaults, r.options)) for r in whole}
    saved = []
    for slot, tensor in zip(slots.tolist(), table.tensors_at(slots), strict=True):
        require_values(table, slot)
        live = ParamState(store.peek(slot), store.clocks(slot)) if store else None
        items = live.entry.items() if live else ()
        devices = {key: value.device for key, value in items if isinstance(value, Tensor)}
        state, group = live and live.copy(device), groups.get(table.record_of(slot))
        values = cloned(tensor, device)
        saved.append(_Saved(tensor, table.layout_of(slot), values, state, devices, group))
    buffers = [
        (module, name, cloned(buffer, device))
        for module in targets.covered_modules(table.model, selection)
        for name, buffer in module.named_buffers(recurse=False)
    ]
    return Snapshot(saved, buffers)


def restore(table: ParamTable, store: StateStore, edit: Edit, snapshot: Snapshot) -> None:
    if not isinstance(snapshot, Snapshot):
        raise InvalidTypeError(
            f"restore takes what snapshot() returned, not {type(snapshot).__name__}. "
            "For a checkpoint, call load_state_dict()."
        )
    everything = targets.Selection({id(item.tensor): item.tensor for item in snapshot._saved})
    slots = targets.managed(table, everything)
    saved = {slot: item for item in snapshot._saved if (slot := table.slot_of(item.tensor))}
    for item in saved.values():
        if item.tensor.shape != item.layout.shape:
            raise _no_longer_fits(table.describe(item.tensor), item.values, item.tensor)
        check_writable(item.tensor, table.describe, resizing=False)
        edit.then(_write, item.tensor, item.values)
    for module, name, values in snapshot._kept_buffers:
        buffer = getattr(module, name, None)
        if not isinstance(buffer, Tensor) or buffer.shape != values.shape:
            what = f"the buffer {name!r} of a {type(module).__name__}"
            raise _no_longer_fits(what, values, buffer)
        check_writable(buffer, table.describe, resizing=False)
        edit.then(_write, buffer, values)
    conform(store, slots, table.tensors_at(slots), values=False)
    for slot, item in saved.items():
        if item.state is not None:
            state = _on_its_device(item, item.state)
            state = state.moved(item.layout, Layout.of(item.tensor), table.rule)
            edit.put(slot, attrs.evolve(state, frozen_cells=table.frozen_cells.get(slot)))
    for record in table.whole_groups(slots) if table.groups.state_keys else ():
        if record.params and (options := saved[table.slot_of(record.params[0])].group):
            edit.put_group_state(record, options)


@torch.no_grad()
def _write(tensor: Tensor, values: Tensor) -> None:
    tensor.copy_(values).grad = None


def _on_its_device(item: _Saved, state: ParamState) -> ParamState:
    """A copy. State that was offloaded at the time comes back too."""
    home = item.layout.device
    entry = {
        key: cloned(value, item.devices[key] if key in item.devices and not value.ndim else home)
        for key, value in state.entry.items()
    }
    return ParamState(entry, state.clocks and state.clocks.copy(home))


def _no_longer_fits(what: str, saved: Tensor, present: object) -> ConflictError:
    now = f"has shape {tuple(present.shape)}" if isinstance(present, Tensor) else "is gone"
    return ConflictError(
        f"The snapshot has shape {tuple(saved.shape)} for {what}, which now {now}. "
        "Take a new snapshot after resizing."
    )
