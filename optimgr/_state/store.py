"""All state of one optimizer, by slot, whichever form it is in."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr._arena import ledger
from optimgr._columns import Ints, split_by
from optimgr._errors import warn
from optimgr._kernels.backends import Backends
from optimgr._kernels.layout import Layout
from optimgr._native.tensors import is_unobserved
from optimgr._registry.registry import Registry
from optimgr._schemas import Schema, new_step, schema_for
from optimgr._state import entries, probing
from optimgr._state.cells import Clocks
from optimgr._state.copies import StateCopy
from optimgr._state.gathering import Gatherer
from optimgr._state.mapping import StateMapping
from optimgr._state.packing import Entry, Packer

_PACKED_AT_ONCE = 4096  # Entries are let go batch by batch, so state is never held twice.


class StateStore:
    def __init__(self, optimizer: Optimizer, registry: Registry, backends: Backends) -> None:
        self.optimizer, self.registry, self.backends = optimizer, registry, backends
        self._clocks: dict[int, Clocks] = {}
        self.offloaded: dict[int, list[str]] = {}  # The keys that were sent to the host.
        self.dropped = 0  # Slots, since `upkeep.tidy` last ran.
        self.is_busy = False  # Whether a step has had enough tensors to repay loading the probe.
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the optimizer has all state loose, in a plain dict.
        rebuilt = ("packer", "mapping", "loose", "gatherer")
        return {name: held for name, held in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def schema(self) -> Schema:
        return schema_for(self.optimizer)

    @property
    def probe(self) -> Any | None:
        """It reads no values, so it serves any device and optimizer."""
        wanted = self.backends.loaded or (self.is_busy and self.backends.choice != "torch")
        return probing.load() if wanted else None

    # Taking and giving up `optimizer.state`

    def _start(self) -> None:
        self.packer = Packer(self.registry, self.schema, self.backends)
        self.gatherer = Gatherer()
        self.mapping: Any = self.optimizer.state
        self.loose: dict[Any, Entry] = self.mapping
        if self.backends.enabled:
            self.loose = defaultdict(dict, self.mapping.items())
            self.mapping = StateMapping(self.loose, self.registry, self.packer)
            self.optimizer.state = self.mapping

    def catch_up(self) -> bool:
        """Adopt `optimizer.state` if it was replaced, as `load_state_dict` does. Says whether."""
        if self.optimizer.state is self.mapping:
            return False
        self.dissolve()
        self.offloaded.clear()
        self._start()
        return True

    def dissolve(self) -> None:
        if isinstance(self.mapping, StateMapping):
            self.mapping.dissolve()

    # One parameter's state

    def entry(self, slot: int) -> Entry:
        """The live state, made loose. Without any, an empty dict that belongs to nothing."""
        tensor = self.registry.tensors[slot]
        entry: Entry = self.loose.get(tensor) or self.mapping.get(tensor, {})
        return entry

    def update(self, slot: int, items: Entry) -> Entry:
        entry: Entry = self.mapping.setdefault(self.registry.tensors[slot], {})
        entry.update(items)
        return entry

    def peek(self, slot: int) -> Entry:
        """The state for reading at once, left in the form it has."""
        if self.registry.columns.planes[slot]:
            return self.packer.views(slot)
        return self.loose.get(self.registry.tensors[slot], {})

    def clocks(self, slot: int) -> Clocks | None:
        """The slot's clocks by cell, if it has any, after what the user did to its entry."""
        clocks = self._clocks.get(slot)
        if clocks is None:
            return None
        entry = self.loose.get(self.registry.tensors[slot])
        if not (entry and clocks.describes(entry)):
            del self._clocks[slot]
            if entry and clocks.differ:
                warn(
                    f"The state of {self.registry.describe(self.registry.tensors[slot])} was "
                    "replaced, so its elements, whose step counts differed, now share one. To "
                    "keep them, save and load through the manager."
                )
            return None
        clocks.entry = entry
        clocks.take_assignments()
        return clocks

    def set_clocks(self, slot: int, clocks: Clocks) -> None:
        clocks.attach(self.entry(slot))
        self._clocks[slot] = clocks
        self.registry.columns.regional[slot] = True

    def all_clocks(self) -> dict[int, Clocks]:
        return {slot: clocks for slot in list(self._clocks) if (clocks := self.clocks(slot))}

    def copy_of(self, slot: int, device: torch.device | str | None = None) -> StateCopy:
        return StateCopy(self.peek(slot), self.clocks(slot)).copy(device)

    def install(self, slot: int, state: StateCopy) -> None:
        """Make `state` the slot's, without copying it. Nothing else may hold on to it."""
        self.drop(np.array([slot]))
        if state.entry:
            self.loose[self.registry.tensors[slot]] = state.entry
            if state.clocks is not None:
                self.set_clocks(slot, state.clocks)
            self.suit_group(slot)
        else:
            self.begin(np.array([slot]))

    def follow(self, slot: int) -> None:
        """Convert state to the dtype, device and strides that its parameter has now."""
        old, new = self.registry.layout_of(slot), Layout.of(self.registry.tensors[slot])
        state = StateCopy(self.entry(slot), self.clocks(slot)).moved(old, new, self.schema)
        self.entry(slot).update(state.entry)
        self.registry.note_layout(slot)
        if state.clocks is not None:
            self.set_clocks(slot, state.clocks)
        if old.device != new.device:
            self.suit_group(slot)

    def suit_group(self, slot: int) -> None:
        """Add what the group's options need and existing state lacks, as after `amsgrad=True`."""
        schema, tensor = self.schema, self.registry.tensors[slot]
        group, planes = self.registry.record_of(slot).options, self.registry.columns.planes[slot]
        if not (schema.stock and schema.counts_steps):
            return
        if (planes and not schema.needed(group) & ~int(planes)) or not (entry := self.entry(slot)):
            return
        clocks = self.clocks(slot)
        entry.update(entries.missing(entry, tensor, group, schema))
        if group.get("fused") or group.get("capturable"):
            # `to` keeps a tensor that is right already, which a captured graph may write to.
            entry["step"] = torch.as_tensor(entry["step"]).to(new_step(0, group, tensor.device))
            entry.update({key: entry[key].to(tensor.device) for key in schema.scalars})
        if clocks is not None:
            clocks.attach(entry)

    def offload(self, slot: int) -> None:
        if self.registry.tensors[slot].is_cpu:
            return
        entry = self.entry(slot)
        with torch.inference_mode(False):
            away = {
                key: torch.empty_like(value, device="cpu", pin_memory=value.is_cuda).copy_(value)
                for key, value in entry.items()
                if type(value) is Tensor and value.ndim and not (value.is_cpu or value.is_sparse)
            }
        entry.update(away)
        self.packer.release(np.array([slot]))
        self.offloaded.setdefault(slot, []).extend(away)

    def bring_back(self, slot: int) -> None:
        if keys := self.offloaded.get(slot):
            entry, device = self.entry(slot), self.registry.tensors[slot].device
            with torch.inference_mode(False):
                back = {k: entry[k].to(device, non_blocking=True) for k in keys if k in entry}
            entry.update(back)
        self.offloaded.pop(slot, None)

    # Many at once

    def drop(self, slots: Ints) -> None:
        self.packer.release(slots)
        self.dropped += len(slots)
        if self.loose or self._clocks or self.offloaded:
            for slot in slots.tolist():
                self.loose.pop(self.registry.tensors[slot], None)
                self._clocks.pop(slot, None)
                self.offloaded.pop(slot, None)

    def begin(self, slots: Ints) -> None:
        """Give slots without state what a newly built optimizer would have for them."""
        if not (schema := self.schema).eager:
            return
        with suppress(torch.OutOfMemoryError):  # The next step makes whatever is missing.
            for slot, tensor in zip(slots.tolist(), self.registry.tensors_at(slots), strict=True):
                if not self.loose.get(tensor) and not self.registry.columns.planes[slot]:
                    group = self.registry.record_of(slot).options
                    self.loose[tensor] = entries.missing({}, tensor, group, schema)

    def disown(self, slots: Ints) -> None:
        """Forget slots, but leave their state in `optimizer.state`, as torch would."""
        kept = {tensor: self.mapping.get(tensor) for tensor in self.registry.tensors_at(slots)}
        self.drop(slots)
        self.loose.update({tensor: entry for tensor, entry in kept.items() if entry})

    def pack(self, slots: Ints, *, even_if_observed: bool = False) -> None:
        """Pack the small loose state among `slots`, where a kernel can step it."""
        if not (self.backends.enabled and self.loose):
            return
        layouts = self.registry.layouts
        kinds = self.registry.columns.layout[slots]
        small = layouts.nbytes[kinds] <= ledger.LARGEST_BLOCK
        for index, picked in split_by(layouts.lane[kinds] * small):
            lane = layouts.lanes[index]
            found = [s for s in slots[picked].tolist() if self.registry.tensors[s] in self.loose]
            if found and lane is not None and self.backends.get(lane):
                with suppress(torch.OutOfMemoryError, MemoryError):  # Loose state serves too.
                    for start in range(0, len(found), _PACKED_AT_ONCE):
                        self._pack(found[start : start + _PACKED_AT_ONCE], even_if_observed)

    def _pack(self, candidates: list[int], even_if_observed: bool) -> None:
        def planes_of(slot: int) -> int:
            tensor, group = self.registry.tensors[slot], self.registry.record_of(slot).options
            if slot in self._clocks or group.get("capturable") or group.get("differentiable"):
                return 0
            if not (even_if_observed or is_unobserved(self.loose, tensor)):
                return 0
            return self.packer.planes_of(slot, self.loose[tensor])

        slots, planes = np.array(candidates), np.array(list(map(planes_of, candidates)))
        fit = (planes != 0) & self.packer.are_small(slots, planes)
        if fit.any():
            tensors = self.registry.tensors_at(slots[fit])
            self.packer.absorb(slots[fit], [self.loose[tensor] for tensor in tensors], planes[fit])
            for tensor in tensors:
                del self.loose[tensor]
