"""A region step in torch operations, for any elementwise optimizer on any device.

Touched cells that agree in every scalar of their state form a *cohort*. Each cohort is gathered
into a stand-in parameter, stepped by the optimizer's own code, and scattered back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from optimgr._copying import tensors_in
from optimgr._errors import ConflictError
from optimgr._kernels.layout import is_raw, require_memory
from optimgr._native.optimizers import hook_tables, step_without_hooks
from optimgr._optimizers.rule import Entry
from optimgr._regions import Cells, Piece
from optimgr._state import Clocks, StateStore, as_grid, entries, show, steps_in
from optimgr._step import warming
from optimgr._table import ParamTable, options


class _Whole(NamedTuple):
    """The parameter, with a draft of its entry."""

    tensor: Tensor
    group: dict[str, Any]
    entry: Entry
    clocks: Clocks
    # Whether a zero count is enough to start afresh, so that state assigned by hand is honoured.
    explicit: bool


class _Cohort(NamedTuple):
    cells: Cells
    stand_in: Tensor
    entry: Entry


@torch.no_grad()
def plan(table: ParamTable, store: StateStore, slot: int, pieces: list[Piece]) -> Callable[[], Any]:
    """Compute the new values and state, and return what writes them."""
    rule, tensor, record = table.rule, table.tensors[slot], table.record_of(slot)
    if rule.stock:
        options.check_usable(record, table.optimizer.defaults)
    group, depth = record.options, max(piece.region.depth for piece in pieces)
    live, clocks = store.loosened(slot), store.open_cells(slot, depth).reopened()
    for held in tensors_in(live):
        require_memory(held, lambda _: f"the state of {table.describe(tensor)}")
    entry = {key: v.to_dense() if isinstance(v, Tensor) else v for key, v in live.items()}
    whole = _Whole(tensor, group, entry, clocks, rule.starts_by_count)
    if whole.explicit:
        entry |= entries.missing(entry, tensor, group, rule)
    listed = [piece.as_cells(clocks.ticks.ndim) for piece in pieces]
    cells = attrs.evolve(listed[0][0], flat=torch.cat([each.flat for each, _ in listed]))
    grads = torch.cat([values for _, values in listed]).to(tensor.dtype)
    cohorts = [
        _gather(table, whole, attrs.evolve(cells, flat=cells.flat[members]), grads[members])
        for members in _alike([cells.read(grid) for grid in clocks.grids])
    ]
    # Apart, because fused SGD cannot take a first step and a later one in the same call.
    batches = [[c for c in cohorts if bool(c.entry) == started] for started in (False, True)]
    for batch in filter(None, batches):
        _step_stand_ins(table, record.position, batch)
    taken, steps = table.warmups.of(slot)
    for cohort in cohorts:
        _make_room(table, whole, cohort)
        if taken + 1 < steps:
            warming.pull_back(cohort.stand_in, cohort.cells.read(tensor), (taken + 1) / steps)

    writes = [each for cohort in cohorts for each in _writes(cohort, whole)]
    eldest = max(cohorts, key=lambda cohort: float(cohort.entry.get("step", 0))).entry
    shown = {key: float(eldest[key]) for key in eldest.keys() & {"step", *clocks.scalars}}

    @torch.no_grad()
    def write() -> None:
        target = store.amend(slot, entry) if entry else live
        for listed, index, values in writes:
            listed[index] = values
        if shown.get("step", 0) >= steps_in(target):
            show(target, shown)
        store.set_clocks(slot, clocks)

    return write


def _alike(columns: list[Tensor]) -> tuple[Tensor, ...]:
    """The positions that agree in every column, class by class."""
    classes = columns[0].long()
    for column in columns[1:]:
        distinct, numbers = column.unique(return_inverse=True)
        classes = (classes * len(distinct) + numbers).unique(return_inverse=True)[1]
    ordered, order = classes.sort(stable=True)
    return tuple(order.split(ordered.unique_consecutive(return_counts=True)[1].tolist()))


def _gather(table: ParamTable, whole: _Whole, cells: Cells, grad: Tensor) -> _Cohort:
    tensor, clocks = whole.tensor, whole.clocks
    stand_in = cells.read(tensor).requires_grad_()
    if table.rule.by_rows:
        rows = torch.arange(len(grad), device=grad.device)[None]
        grad = torch.sparse_coo_tensor(rows, grad, grad.shape, check_invariants=False)
    stand_in.grad = grad
    grids, first = {"step": clocks.ticks, **clocks.scalars}, cells.flat[0]
    state: Entry = {}
    if whole.explicit or clocks.ticks.view(-1)[first]:
        for key, value in whole.entry.items():
            if key in grids:
                state[key] = _like(value, grids[key].view(-1)[first].item())
            elif table.rule.is_plane(key, value, tensor.shape):
                state[key] = cells.read(value)
            elif value is not None:
                raise _unfit(table, tensor, key)
    return _Cohort(cells, stand_in, state)


def _step_stand_ins(table: ParamTable, position: int, cohorts: list[_Cohort]) -> None:
    """On a copy of the optimizer, so that nobody who looks at the real one sees them."""
    real = table.optimizer
    groups = [{**group, "params": [], "param_names": []} for group in real.param_groups]
    groups[position].update(params=[c.stand_in for c in cohorts], param_names=[""] * len(cohorts))
    for group in () if table.groups.named else groups:
        del group["param_names"]
    before, optimizer = list(map(dict, groups)), object.__new__(type(real))
    state = defaultdict(dict, {cohort.stand_in: cohort.entry for cohort in cohorts})
    vars(optimizer).update(vars(real), state=state, param_groups=groups, **hook_tables("step"))
    step_without_hooks(optimizer)
    if not (table.rule.stock or options.same(before, groups)):
        raise ConflictError(
            f"{type(optimizer).__name__} keeps state in its groups, which regions cannot each have "
            "for themselves. Register it with elementwise=False, and use whole tensors."
        )
    for cohort in cohorts:  # The optimizer may have put a new dict in the place of ours.
        cohort.entry.update(state[cohort.stand_in])


def _make_room(table: ParamTable, whole: _Whole, cohort: _Cohort) -> None:
    """Add to the whole tensor's state each item that the cohort has just started to keep."""
    tensor, _, entry, clocks, _ = whole
    with torch.inference_mode(False):
        for key, value in cohort.entry.items():
            if value is None or entry.get(key) is not None:
                continue
            if table.rule.is_scalar(key, value, cohort.stand_in.shape):
                entry[key] = _like(value, 0)
                if key != "step":
                    grid = as_grid(value, tensor.device)
                    clocks.scalars[key] = grid.new_zeros(clocks.ticks.shape)
            elif table.rule.is_plane(key, value, cohort.stand_in.shape) and is_raw(value):
                fresh = table.rule.fresh_value(key, whole.group, value.dtype)
                entry[key] = torch.full_like(tensor, fresh, dtype=value.dtype)
            else:
                raise _unfit(table, tensor, key)


def _writes(cohort: _Cohort, whole: _Whole) -> Iterator[tuple[Tensor, tuple[Tensor, ...], Tensor]]:
    """Targets, each with an index and values that are ready, so that writing takes no memory."""
    (cells, stand_in, state), clocks = cohort, whole.clocks
    pairs = [(whole.tensor, stand_in), (clocks.ticks, int(state.get("step", bool(state))))]
    for key, value in state.items():
        if key != "step" and value is not None:
            pairs.append(
                (clocks.scalars[key] if key in clocks.scalars else whole.entry[key], value)
            )
    for target, values in pairs:
        yield (
            *cells.indexed(target),
            torch.as_tensor(values, dtype=target.dtype, device=target.device),
        )


def _like(item: Any, number: Any) -> Any:
    """`number` with the type, dtype and device of an `item` of state."""
    return torch.full_like(item, number) if isinstance(item, Tensor) else type(item)(number)


def _unfit(table: ParamTable, tensor: Tensor, key: str) -> ConflictError:
    return ConflictError(
        f"The state {key!r} of {table.describe(tensor)} is neither one number nor shaped "
        "like the parameter, so it has no regions. Assign one that is, or call reset_state()."
    )
