"""Copies of values, state and buffers that can be written back any number of times."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._copying import cloned, mapped
from optimgr._edit import Edit, check_writable
from optimgr._errors import ConflictError, InvalidTypeError, InvalidValueError
from optimgr._formats import SNAPSHOT
from optimgr._kernels.layout import Facts, Layout
from optimgr._optimizers.rule import Entry, Rule
from optimgr._state import Clocks, ParamState, StateStore, Stores, check_shape, conform, entries
from optimgr._table import ParamTable, keyed, own_options
from optimgr._table.warmups import Progress
from optimgr._verbs import targets
from optimgr._verbs.targets import Target

_Buffer = tuple[nn.Module, str, Tensor]


class _Saved(NamedTuple):
    """Plain data, since it is pickled as it is."""

    tensor: Tensor
    layout: Facts  # The one that the state is for.
    values: Tensor
    state: tuple[Entry, tuple[Tensor, dict[str, Tensor]] | None] | None  # With its clocks.
    devices: dict[str, torch.device]  # Where the tensors of the state were.
    group: dict[str, Any] | None  # The options of its group, if all of that was saved with state.
    ids: dict[str, Tensor] | None = None  # The directory of a keyed table.
    warmup: Progress = (0, 0)
    optimizer: str | int | None = None  # Whose state it is, among several.


class Snapshot:
    """What `OptimizerManager.snapshot` copied. Its only use is to be passed to `restore`."""

    __module__ = "optimgr"

    def __init__(self, saved: list[_Saved], buffers: list[_Buffer]) -> None:
        self._saved, self._kept_buffers = saved, buffers

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self._saved)} parameters, {len(self._kept_buffers)} buffers>"

    def __getstate__(self) -> dict[str, Any]:
        parameters = [item._asdict() for item in self._saved]
        return SNAPSHOT.pickle({"parameters": parameters, "buffers": self._kept_buffers})

    def __setstate__(self, state: Any) -> None:
        fields = SNAPSHOT.unpickle(state)
        self._saved = [_Saved(**item) for item in fields["parameters"]]
        self._kept_buffers = list(fields["buffers"])


def take(stores: Stores, target: "Target | None", device: Any, *, with_state: bool) -> Snapshot:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InvalidValueError(f"Cannot keep a snapshot on {device!r}: {error}") from error
    selection, saved = targets.select(tables := [each.table for each in stores], target), []
    for store, slots in zip(stores, targets.managed(tables, selection), strict=True):
        saved += _copies(store.table, store if with_state else None, slots, device)
    modules = targets.covered_modules(tables[0].model, selection)
    buffers = ((module, *pair) for module in modules for pair in module.named_buffers("", False))
    return Snapshot(saved, [(module, name, cloned(held, device)) for module, name, held in buffers])


def _copies(table: ParamTable, store: StateStore | None, slots: Ints, device: Any) -> list[_Saved]:
    """Without a `store` it leaves the state out."""
    if store and 0 < len(slots) < len(table):
        table.rule.refuse_if_coupled("save the state of only some")
    whole = table.whole_groups(slots) if store and not table.rule.stock else []
    groups = {r: mapped(_copied, own_options(table.optimizer.defaults, r.options)) for r in whole}
    saved, tables = [], keyed.among(table)
    for slot, tensor in zip(slots.tolist(), table.tensors_at(slots), strict=True):
        check_shape(table, slot, values=True)
        entry = store.peek(slot) if store else {}
        clocks = store.clocks(slot, looking=True) if store else None
        devices = {key: value.device for key, value in entry.items() if isinstance(value, Tensor)}
        state = cloned(store and (entry, clocks and (clocks.ticks, clocks.scalars)), device)
        layout, group = table.layout_of(slot)[:], groups.get(table.record_of(slot))
        ids = tables[slot].directory.saved() if slot in tables else None
        facts = devices, group, ids, table.warmups.of(slot), table.key
        saved.append(_Saved(tensor, layout, cloned(tensor, device), state, *facts))
    return saved


def restore(edit: Edit, snapshot: Snapshot) -> None:
    if not isinstance(snapshot, Snapshot):
        raise InvalidTypeError(
            f"restore takes what snapshot() returned, not {type(snapshot).__name__}. "
            "For a checkpoint, call load_state_dict()."
        )
    everything = targets.Selection({id(item.tensor): item.tensor for item in snapshot._saved})
    for each, slots in zip(edit.each, targets.managed(edit.tables, everything), strict=True):
        _restore(each, slots, snapshot)
    for module, name, values in snapshot._kept_buffers:
        buffer = getattr(module, name, None)
        if not isinstance(buffer, Tensor) or buffer.shape != values.shape:
            what = f"the buffer {name!r} of a {type(module).__name__}"
            raise _no_longer_fits(what, values, buffer)
        check_writable(buffer, edit.table.describe, resizing=False)
        edit.then(_write, buffer, values)


def _restore(edit: Edit, slots: Ints, snapshot: Snapshot) -> None:
    table, store = edit.table, edit.store
    saved = {slot: item for item in snapshot._saved if (slot := table.slot_of(item.tensor))}
    for slot, item in saved.items():  # One that has gone to another optimizer starts fresh there.
        if (
            item.state is not None
            and item.optimizer not in (None, table.key)
            and table.key is not None
        ):
            saved[slot] = item._replace(state=({}, None), devices={}, group=None)
    rekeyed = {}
    for slot, each in keyed.among(table).items():
        if slot in saved and (ids := saved[slot].ids) is not None:
            edit.then(each.directory.become, each.directory.following(ids))
            if not each.directory.is_same(ids):
                rekeyed[slot] = each.directory.rows_of(ids)
    for item in (item for slot, item in saved.items() if slot not in rekeyed):
        if item.tensor.shape != item.values.shape:
            raise _no_longer_fits(table.describe(item.tensor), item.values, item.tensor)
        check_writable(item.tensor, table.describe, resizing=False)
        edit.then(_write, item.tensor, item.values)
    conform(store, slots, table.tensors_at(slots), values=False)
    for slot, item in saved.items():
        if item.state is None and slot not in rekeyed:
            continue
        rows, cells = None, table.frozen_cells.get(slot)
        if slot in rekeyed:
            rows = cloned(item.values, item.tensor.device).to(item.tensor.dtype)
            cells = _by_id(cells, rekeyed[slot])
        state = _state_in(item, Layout.of(item.tensor if rows is None else rows), table.rule)
        away = entries.on_host(state.entry) if slot in store.offloaded else {}
        edit.put(slot, ParamState(state.entry | away, state.clocks, cells, tuple(away)), rows)
        edit.warm_up([item.tensor], item.warmup)
    for record in table.whole_groups(slots) if table.groups.state_keys else ():
        if record.params and (options := saved[table.slot_of(record.params[0])].group):
            edit.put_group_state(record, options)


def _state_in(item: _Saved, now: Layout, rule: Rule) -> ParamState:
    """A copy, for the parameter as it will be."""
    if item.state is None:
        return ParamState()
    entry, grids = cloned(item.state, (was := Layout(*item.layout)).device)
    for key in (key for key in item.devices if not entry[key].ndim):
        entry[key] = entry[key].to(item.devices[key])
    return ParamState(entry, grids and Clocks(*grids)).moved(was, now, rule)


def _by_id(cells: Tensor | None, rows: Tensor) -> Tensor | None:
    """What is frozen in these present rows. Row -1 is of an id that has left, and is not."""
    if cells is None or not cells.ndim:
        return cells
    cells = torch.cat([cells, torch.zeros_like(cells[:1])])[rows]
    return cells if cells.any() else None


def _copied(_: object, value: Any) -> Any:
    return cloned(value) if isinstance(value, Tensor | np.ndarray) else value


@torch.no_grad()
def _write(tensor: Tensor, values: Tensor) -> None:
    tensor.copy_(values).grad = None


def _no_longer_fits(what: str, saved: Tensor, present: object) -> ConflictError:
    now = f"has shape {tuple(present.shape)}" if isinstance(present, Tensor) else "is gone"
    return ConflictError(
        f"The snapshot has shape {tuple(saved.shape)} for {what}, which now {now}. "
        "Take a new snapshot after resizing."
    )
