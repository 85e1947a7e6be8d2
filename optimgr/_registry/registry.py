"""Identity to slot, and the facts about each slot in columns."""

from collections.abc import Mapping, Sequence
from itertools import chain, compress, repeat
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from optimgr._columns import Columns, Ints, Mask, column, identities, split_by
from optimgr._kernels.layout import Layout
from optimgr._registry import model as tree
from optimgr._registry.groups import GroupRecord, Groups
from optimgr._registry.layouts import Layouts
from optimgr._registry.names import Names, generated

_VACANT = cast(Tensor, None)


class Slots(Columns):
    serial = column(np.int64)  # How many tensors were enrolled before it.
    group = column(np.int32)  # A record's key; 0 for a vacant slot.
    place = column(np.int32)  # See GroupRecord.
    layout = column(np.int32)  # As last seen.
    frozen = column(np.bool_)
    regional = column(np.bool_)  # Whether a region call has ever named it.
    # Packed state. These three belong to `optimgr._state.packing`.
    planes = column(np.uint8)
    block = column(np.int32)
    clock = column(np.int64)


class Registry:
    """Keeps the groups' lists in step with the slots. Its methods refuse nothing."""

    def __init__(self, model: nn.Module | None) -> None:
        self.columns = Slots()
        self.tensors: list[Tensor] = [_VACANT]
        self.groups = Groups()
        self.layouts = Layouts()
        self.names = Names(model)
        self.serials_issued = 0
        self.founders = 0  # How many tensors there were at wrapping.
        self.membership_changed = False  # Since wrapping; generated names are then unreliable.
        self._slots: dict[int, int] = {}
        self._roster: tuple[Ints, list[Tensor]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_slots": None, "_roster": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._slots = {id(t): slot for slot, t in enumerate(self.tensors) if t is not None}

    def __len__(self) -> int:
        return len(self._slots)

    # Looking

    def slot_of(self, tensor: object) -> int:
        """0 if it is not managed."""
        return self._slots.get(id(tensor), 0)

    def slots_of(self, tensors: Sequence[Tensor]) -> Ints:
        found = map(self._slots.get, map(id, tensors), repeat(0))
        return np.fromiter(found, np.int64, len(tensors))

    def tensors_at(self, slots: Ints) -> list[Tensor]:
        tensors = self.tensors
        return [tensors[slot] for slot in slots.tolist()]

    def record_of(self, slot: int) -> GroupRecord:
        return self.groups.by_key[int(self.columns.group[slot])]

    def layout_of(self, slot: int) -> Layout:
        return self.layouts[self.columns.layout[slot]]

    def everything(self) -> Ints:
        return np.flatnonzero(self.columns.group)

    def in_order(self, slots: Ints) -> Ints:
        """The permutation that sorts `slots` as `param_groups` lists them."""
        position = np.zeros(max(self.groups.by_key, default=0) + 1, np.int64)
        position[[record.key for record in self.groups.records]] = range(len(self.groups.records))
        return np.argsort(position[self.columns.group[slots]] << 32 | self.columns.place[slots])

    def roster(self, probe: Any | None) -> tuple[Ints, list[Tensor]] | None:
        """All slots and tensors in order, or None if a list was edited from outside.

        The result is shared between calls. `probe` compares lists without touching their items.
        """
        if self._roster is None:
            slots = self.everything()
            slots = slots[self.in_order(slots)]
            self._roster = slots, self.tensors_at(slots)
        lists, tensors = [record.params for record in self.groups.records], self._roster[1]
        if probe is not None:
            return self._roster if probe.spell_out(lists, tensors) else None
        listed = identities(list(chain.from_iterable(lists)))
        return self._roster if np.array_equal(listed, identities(tensors)) else None

    def are_in_place(self, slots: Ints) -> bool:
        """Whether the groups' lists hold these slots' tensors where they were put. 0 passes."""
        records, tensors, columns = self.groups.by_key, self.tensors, self.columns
        keys, places = columns.group[slots].tolist(), columns.place[slots].tolist()
        for i, slot in enumerate(slots.tolist()):
            record = records.get(keys[i])
            if record and record.params[record.index(places[i])] is not tensors[slot]:
                return False
        return True

    def frozen_now(self, slots: Ints) -> Mask:
        """Frozen by `freeze`, and not since switched on by hand."""
        frozen = self.columns.frozen[slots]
        frozen[frozen] = [not tensor.requires_grad for tensor in self.tensors_at(slots[frozen])]
        return frozen

    # Naming

    def survey(self) -> dict[int, str]:
        """By slot, the first name of each tensor that is in the model now."""
        return self.names.survey(self._slots)

    def names_of(self, slots: Ints) -> list[str]:
        """Costs a walk over the model."""
        present = self.survey()
        return [present.get(slot) or self.fallback_name(slot) for slot in slots.tolist()]

    def fallback_name(self, slot: int) -> str:
        return self.names.given.get(slot) or generated(self.columns.serial[slot])

    def listed_names(self, slots: Ints) -> list[str]:
        """What goes into torch's "param_names"."""
        seen, given = self.names.last_seen, self.names.given
        return [given.get(s) or seen.get(s) or self.fallback_name(s) for s in slots.tolist()]

    def describe(self, tensor: Tensor) -> str:
        """How an error message refers to a tensor, managed or not."""
        if self.names.model is not None:
            for name, candidate in tree.parameters(self.names.model):
                if candidate is tensor:
                    return repr(name)
        if slot := self.slot_of(tensor):
            return repr(self.names.last_seen.get(slot) or self.fallback_name(slot))
        if nn.parameter.is_lazy(tensor):
            return "a lazy parameter"
        return f"a tensor of shape {tuple(tensor.shape)}"

    # Changing

    def enrol(self, tensors: list[Tensor], given: Mapping[int, str]) -> Ints:
        """Slots for new tensors, which `append` or `renumber` must put in a group next."""
        layouts = list(map(self.layouts.intern, map(Layout.of, tensors)))
        slots = self.columns.take(len(tensors))
        self.tensors += repeat(_VACANT, self.columns.end - len(self.tensors))
        new = dict(zip(map(id, tensors), slots.tolist(), strict=True))
        for slot, tensor in zip(new.values(), tensors, strict=True):
            self.tensors[slot] = tensor
        self._slots.update(new)
        self.columns.layout[slots] = layouts
        first, self.serials_issued = self.serials_issued, self.serials_issued + len(slots)
        self.columns.serial[slots] = np.arange(first, self.serials_issued)
        for key, name in given.items():
            if slot := new.get(key, 0):
                self.names.give(slot, name, int(self.columns.serial[slot]))
        self.names.look_for(new)
        self.membership_changed = True
        return slots

    def append(self, slots: Ints, record: GroupRecord) -> None:
        names = self.listed_names(slots) if self.groups.named else None
        self._seat(slots, record, record.append(self.tensors_at(slots), names))

    def rename(self, slot: int, name: str) -> None:
        self.names.give(slot, name, int(self.columns.serial[slot]))
        if self.groups.named:
            record = self.record_of(slot)
            index = record.index(int(self.columns.place[slot]))
            record.options["param_names"][index] = self.names.given[slot]

    def renumber(self, slots: Ints, record: GroupRecord) -> None:
        """Record that `slots` are what the group's list holds, in that order."""
        record.params, record.size, record.gaps = record.options["params"], len(slots), []
        self._seat(slots, record, 0)

    def withdraw(self, slots: Ints) -> None:
        """Take slots out of their groups' lists."""
        for key, picked in split_by(self.columns.group[slots]):
            record = self.groups.by_key[key]
            record.withdraw(self.columns.place[leaving := slots[picked]].tolist())
            self.columns.group[leaving] = 0
            if len(record.gaps) > 1024 + len(self) // 64:
                members = np.flatnonzero(self.columns.group == key)
                places = self.columns.place[members]
                self.columns.place[members] = places - np.searchsorted(record.gaps, places)
                record.gaps = []
        self._roster = None

    def evict(self, slots: Ints) -> None:
        """Vacate slots that no list holds any more."""
        vacated, tensors = slots.tolist(), self.tensors_at(slots)
        if self.names.given or self.names.last_seen:
            founding = (self.columns.serial[slots] < self.founders).tolist()
            notable = (was or not t.requires_grad for was, t in zip(founding, tensors, strict=True))
            self.names.note_departure(list(compress(vacated, notable)))
        self.names.forget(vacated, tensors)
        for slot, tensor in zip(vacated, tensors, strict=True):
            del self._slots[id(tensor)]
            self.tensors[slot] = _VACANT
        self.columns.give_back(slots)
        self.membership_changed, self._roster = True, None
        self._drop_unused_layouts()

    def rebind(self, slot: int, tensor: Tensor) -> None:
        """Put another tensor in a slot, under the same names. The caller edits the list."""
        old, self.tensors[slot] = self.tensors[slot], tensor
        self._slots[id(tensor)] = self._slots.pop(id(old))
        if self.names.model is not None:
            self.names.outsiders[id(old)] = old
        self._roster = None

    def note_layout(self, slot: int) -> None:
        self.columns.layout[slot] = self.layouts.intern(Layout.of(self.tensors[slot]))
        self._drop_unused_layouts()

    def _seat(self, slots: Ints, record: GroupRecord, first: int) -> None:
        self.columns.group[slots] = record.key
        self.columns.place[slots] = np.arange(first, first + len(slots))
        self._roster = None

    def _drop_unused_layouts(self) -> None:
        if len(self.layouts) > 2 * len(self) + 1024:
            self.layouts.keep_only(self.columns.layout)
