"""The state and frozen status that a tensor takes from the sources of its elements."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from optimgr._copying import cloned
from optimgr._kernels.layout import Layout
from optimgr._optimizers.rule import Entry, Group, Rule
from optimgr._regions import padded
from optimgr._state import Clocks, ParamState, StateStore, entries
from optimgr._surgery.origins import Origins
from optimgr._surgery.sources import Source


class Inheritance(NamedTuple):
    state: ParamState
    elements: int  # Those that kept state.
    is_frozen: bool | None  # None where no source has a say.


@torch.inference_mode(False)
@torch.no_grad()
def inherit(origins: Origins, store: StateStore, group: Group) -> Inheritance:
    """State comes only from sources under the same optimizer."""
    managed = [source for source in origins.counts if source.store is not None]
    is_frozen = all(source.is_frozen for source in managed) if managed else None
    states = {source: source.state() for source in managed if source.store is store}
    rule = store.table.rule
    if (state := _by_element(origins, states, rule, group) if states else None) is not None:
        elements = sum(origins.counts[source] for source in states)
    elif states and (source := origins.original()) in states:
        old = store.table.layout_of(source.slot)
        state = states[source].copy().moved(old, Layout.of(origins.tensor), rule)
        elements = origins.tensor.numel()
    else:
        state, elements = ParamState(), 0
    away = next((each.offloaded for each in states.values()), ()) if is_frozen else ()
    entry = state.entry | entries.on_host({k: v for k, v in state.entry.items() if k in away})
    cells = _frozen_cells(origins, bool(is_frozen))
    return Inheritance(
        attrs.evolve(state, entry=entry, frozen_cells=cells, offloaded=away), elements, is_frozen
    )


def _frozen_cells(origins: Origins, is_frozen: bool) -> Tensor | None:
    """Where the whole is frozen, the regions that will stay so after a thaw."""
    everything = torch.ones((), dtype=torch.uint8)
    grids = {
        source: everything if source.is_frozen and not is_frozen else source.frozen_cells
        for source in origins.counts
    }
    if all(grid is None for grid in grids.values()):
        return None
    cells = origins.grid(grids.get, torch.uint8).bool()
    return cells if cells.any() else None


def _by_element(
    origins: Origins, states: dict[Source, ParamState], rule: Rule, group: Group
) -> ParamState | None:
    """None unless each element has state that is its own."""
    if not (rule.elementwise or rule.has_only_momentum):
        return None
    if not (states := {source: state for source, state in states.items() if state.entry}):
        return ParamState()
    if not all(rule.divides(state.entry, s.geometry.shape) for s, state in states.items()):
        return None
    (first, state), *_ = states.items()
    is_even = origins.counts[first] == origins.tensor.numel() and state.clocks is None
    clocks = None if is_even else _clocks(origins, states, rule)
    if clocks and rule.why_not_regions(clocks.ticks.ndim) and not rule.has_only_momentum:
        return None
    entry = Entry()
    for source, state in states.items():
        for key, item in state.entry.items():
            if entry.get(key) is not None:
                continue
            if not rule.is_plane(key, item, source.geometry.shape):
                entry[key] = cloned(item)
                continue
            dtype = origins.tensor.dtype if item.dtype == source.dtype else item.dtype
            entry[key] = _plane(origins, states, key, dtype, rule.fresh_value(key, group, dtype))
    if clocks and not clocks.recount(entry):
        return ParamState()
    return ParamState(entry, clocks if clocks and clocks.ticks.ndim and rule.elementwise else None)


def _clocks(origins: Origins, states: dict[Source, ParamState], rule: Rule) -> Clocks:
    def of(source: Source, state: ParamState) -> Clocks:
        shaped = torch.empty((), device=origins.tensor.device).expand(source.geometry.shape)
        return state.clocks or Clocks.of(state.entry, shaped, rule)

    before = {source: of(source, state) for source, state in states.items()}
    ticks = origins.grid({s: each.ticks for s, each in before.items()}.get, torch.int32)
    dtypes = {key: grid.dtype for each in before.values() for key, grid in each.scalars.items()}
    scalars = {
        key: origins.grid({s: each.scalars.get(key) for s, each in before.items()}.get, dtype)
        for key, dtype in dtypes.items()
    }
    clocks = Clocks(ticks, scalars)
    return clocks.deepened(origins.tensor.shape, max(grid.ndim for grid in clocks.grids))


def _plane(
    origins: Origins, states: dict[Source, ParamState], key: str, dtype: torch.dtype, fresh: complex
) -> Tensor:
    held = {s: item for s, state in states.items() if (item := state.entry.get(key)) is not None}
    plane = origins.plane({s: item.to_dense() for s, item in held.items()}.get, dtype)
    if fresh:
        kept = origins.grid(dict.fromkeys(held, torch.ones(())).get, torch.uint8)
        plane.masked_fill_(padded(kept == 0, plane.ndim), fresh)
    return plane
