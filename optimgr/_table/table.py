"""The one owner of every fact about a parameter other than its state."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, compress, repeat
from operator import is_
from typing import Any, TypeAlias, cast

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from optimgr._columns import Columns, Ints, Mask, column, split_by
from optimgr._kernels.layout import Facts, Layout, facts_of
from optimgr._optimizers.known import rule_for
from optimgr._optimizers.rule import Rule
from optimgr._regions import Region, coverage
from optimgr._schedules import Schedules, Share
from optimgr._table import model as tree
from optimgr._table.groups import GroupRecord, Groups
from optimgr._table.holds import Holds
from optimgr._table.layouts import Layouts
from optimgr._table.names import Names
from optimgr._table.nest import Nest
from optimgr._table.tracking import Tracker
from optimgr._table.warmups import Warmups

Tables: TypeAlias = Sequence["ParamTable"]  # One for each optimizer of a manager.
_VACANT = cast(Tensor, None)
_FEW = 6  # Tensors. Python checks that many in less time than numpy and the probe need to start.


class Slots(Columns):
    serial = column(np.int64)  # How many tensors were enrolled before it.
    group = column(np.int32)  # A record's key; 0 for a slot that is vacant or unlisted.
    place = column(np.int32)  # See GroupRecord.
    layout = column(np.int32)  # As last seen.
    frozen = column(np.bool_)
    regional = column(np.bool_)  # Whether a region call has ever named it.
    # These three are the `Packer`'s. They lie here, where a step finds them in one cache line.
    planes = column(np.uint8)
    block = column(np.int64)  # It indexes, and numpy would first convert a narrower one.
    clock = column(np.int64)


class ParamTable:
    """Each tensor has a *slot*. The methods that change something refuse nothing and cannot fail.

    A tensor that was taken out of `param_groups` by hand is *unlisted*. It keeps its slot until the
    next call that changes something, so a look in the middle of such an edit loses nothing.
    """

    def __init__(self, optimizer: Optimizer, model: nn.Module | None, *, track_grads: bool) -> None:
        # The optimizer's hooks and state refer to this, and a cycle would keep the weights alive.
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._class, self.nest = type(optimizer), Nest(optimizer)
        self.model, self.columns, self.layouts = model, Slots(), Layouts()
        self.tensors: list[Tensor] = [_VACANT]
        self.groups, self.schedules = Groups(), Schedules(optimizer)
        self.names, self.holds, self.warmups = Names(model), Holds(), Warmups()
        self.key: str | int | None = None  # What its optimizer is called among several.
        self.tracker = Tracker(self.tensors) if track_grads else None
        self.frozen_cells: dict[int, Tensor] = {}  # By slot, a boolean grid.
        self.restrictions: dict[int, list[Region]] = {}  # By slot, for the next step.
        self.unlisted: dict[int, int] = {}  # Slots by id.
        self.arrivals: set[int] = set()  # Slots that were listed by hand in the same time.
        self.lazy: set[int] = set()  # Slots of tensors that had no shape when last seen.
        self.serials_issued = 0
        self.founders = 0  # How many tensors there were at wrapping.
        self.membership_changed = False  # Since wrapping; generated names are then unreliable.
        self.is_closed = False
        self.probe: Any | None = None
        self._slots: dict[int, int] = {}
        self._roster: tuple[Ints, list[Tensor]] | None = None

    def __len__(self) -> int:
        return len(self._slots)

    # Looking

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer()  # type: ignore[no-any-return]

    @property
    def rule(self) -> Rule:
        return self.nest.rule or rule_for(self._class)

    @property
    def title(self) -> str:
        """How a message refers to its optimizer."""
        return self.rule.name + ("" if self.key is None else f" (optimizer {self.key!r})")

    def slot_of(self, tensor: object) -> int:
        """0 if it is not managed."""
        return self._slots.get(id(tensor), 0)

    def slots_of(self, tensors: Sequence[Tensor]) -> Ints:
        found = map(self._slots.get, map(id, tensors), repeat(0))
        return np.fromiter(found, np.int64, len(tensors))

    def tensors_at(self, slots: Ints) -> list[Tensor]:
        return list(map(self.tensors.__getitem__, slots.tolist()))

    def record_of(self, slot: int) -> GroupRecord:
        return self.groups.by_key[self.columns.group.item(slot)]

    def options_of(self, slot: int) -> dict[str, Any]:
        return self.record_of(slot).options if self.columns.group.item(slot) else {}

    def layout_of(self, slot: int) -> Layout:
        return self.layouts[self.columns.layout.item(slot)]

    def locate(self, slots: Ints, tensors: list[Tensor]) -> Ints:
        """The address of each tensor that is laid out like its slot's parameter. See `Layouts`."""
        return self.layouts.locate(tensors, self.columns.layout[slots], self.probe)

    def misfits(self, slots: Ints, tensors: list[Tensor]) -> list[int]:
        """The positions of those that `locate` would not find as expected."""
        doubtful = self.doubtful(slots, tensors)
        return [i for i in doubtful if not self.layout_of(slots.item(i)).holds(tensors[i])]

    def doubtful(self, slots: Ints, tensors: list[Tensor]) -> Sequence[int]:
        """The positions of those that Python has to check, as the probe does not vouch for them."""
        if self.probe is None or len(tensors) <= _FEW:
            return range(len(tensors))
        return self.probe.locate(tensors, self.columns.layout[slots], self.layouts.rows)[1]  # type: ignore[no-any-return]

    def everything(self) -> Ints:
        return np.flatnonzero(self.columns.group)

    def by_group(self, slots: Ints) -> list[tuple[GroupRecord, Ints]]:
        """The listed among `slots`, each group's in the order that they came in."""
        if len(slots) == 1 and self.columns.group.item(slot := slots.item()):
            return [(self.record_of(slot), slots)]
        parts = split_by(self.columns.group[slots])
        return [(self.groups.by_key[key], slots[at]) for key, at in parts if key]

    def whole_groups(self, slots: Ints) -> list[GroupRecord]:
        """Those that have no member outside `slots`. An empty one counts if no group has."""
        if len(slots) == len(self):
            return list(self.groups.records)
        return [record for record, members in self.by_group(slots) if record.size == len(members)]

    def in_order(self, slots: Ints) -> Ints:
        """The permutation that sorts `slots` as `param_groups` lists them."""
        position = np.zeros(max(self.groups.by_key, default=0) + 1, np.int64)
        position[[record.key for record in self.groups.records]] = range(len(self.groups.records))
        return np.argsort(position[self.columns.group[slots]] << 32 | self.columns.place[slots])

    def roster(self) -> tuple[Ints, list[Tensor]] | None:
        """All slots and tensors in order, not to be changed. None if a list was edited by hand."""
        if self._roster is None:
            slots = self.everything()
            slots = slots[self.in_order(slots)]
            self._roster = slots, self.tensors_at(slots)
        lists, tensors = [record.params for record in self.groups.records], self._roster[1]
        if self.probe is not None:
            return self._roster if self.probe.spell_out(lists, tensors) else None
        listed = list(chain.from_iterable(lists))
        is_same = len(listed) == len(tensors) and all(map(is_, listed, tensors))
        return self._roster if is_same else None

    def are_in_place(self, slots: Ints) -> bool:
        """Whether the groups' lists hold these slots' tensors where they were put. 0 passes."""
        records, tensors, columns = self.groups.by_key, self.tensors, self.columns
        keys, places = columns.group[slots].tolist(), columns.place[slots].tolist()
        for i, slot in enumerate(slots.tolist()):
            record = records.get(keys[i])
            if record and record.params[record.index(places[i])] is not tensors[slot]:
                return False
        return True

    def frozen_among(self, slots: Ints) -> list[int]:
        """The positions of those that `freeze` has frozen."""
        frozen = self.columns.frozen
        if len(slots) <= _FEW:
            return [i for i, slot in enumerate(slots.tolist()) if frozen.item(slot)]
        return frozen[slots].nonzero()[0].tolist()

    def frozen_now(self, slots: Ints) -> Mask:
        """Frozen by `freeze`, and not since switched on by hand."""
        frozen = self.columns.frozen[slots]
        frozen[frozen] = [not tensor.requires_grad for tensor in self.tensors_at(slots[frozen])]
        return frozen

    # Naming

    def names_of(self, slots: Ints, present: Mapping[str, Tensor] | None = None) -> list[str]:
        """Costs a walk over the model, unless the caller has its `present` parameters."""
        found = self.survey_names(present)
        return [found.get(slot) or self.fallback_name(slot) for slot in slots.tolist()]

    def survey_names(self, present: Mapping[str, Tensor] | None = None) -> dict[int, str]:
        """By slot, the first name of each tensor that is in the model now."""
        return self.names.survey(self._slots, present or tree.all_parameters(self.model))

    def fallback_name(self, slot: int) -> str:
        return self.names.given.get(slot) or self.names.generated(self.columns.serial[slot])

    def listed_names(self, slots: Ints) -> list[str]:
        """What goes into torch's "param_names"."""
        seen, given = self.names.last_seen, self.names.given
        return [given.get(s) or seen.get(s) or self.fallback_name(s) for s in slots.tolist()]

    def describe(self, tensor: Tensor) -> str:
        """How a message refers to a tensor, managed or not."""
        for name, candidate in chain(tree.parameters(self.model), tree.buffers(self.model)):
            if candidate is tensor:
                return repr(name)
        if slot := self.slot_of(tensor) or self.unlisted.get(id(tensor), 0):
            return repr(self.names.last_seen.get(slot) or self.fallback_name(slot))
        is_lazy = nn.parameter.is_lazy(tensor)
        return "a lazy parameter" if is_lazy else f"a tensor of shape {tuple(tensor.shape)}"

    def rename(self, slot: int, name: str) -> None:
        self.names.give(slot, name, int(self.columns.serial[slot]))
        if self.groups.named:
            index = (record := self.record_of(slot)).index(int(self.columns.place[slot]))
            record.options["param_names"][index] = self.names.given[slot]

    # Changing membership

    def join(self, first: "ParamTable", key: str | int) -> None:
        """For the tables of one manager, while they are empty. Held layers are common to all."""
        self.key, self.holds = key, first.holds
        self.groups.among, self.schedules.among = first.groups.among, first.schedules.among
        if self is not first:
            self.names.prefix = f"optimizer[{key!r}]."
            self.groups.among.add(self.groups)
            self.schedules.among.append(self.schedules)

    def found(self) -> None:
        """Take those that are listed now for the ones that the optimizer came with."""
        self.founders, self.membership_changed = len(self), False
        self.groups.came_trained = any(
            map(len, [self.optimizer.state, *self.nest.states().values()])
        )
        self.survey_names()
        self.names.forget([], (p for _, p in tree.parameters(self.model) if not self.slot_of(p)))

    def note_history(self, departed: Iterable[str], membership_changed: bool) -> None:
        """That of the run that a checkpoint is from."""
        self.names.departed.update(departed)
        self.membership_changed |= membership_changed

    def enrol(self, tensors: list[Tensor], layouts: Iterable[Facts]) -> Ints:
        """Slots for new tensors. They are put in a group next."""
        slots = self.columns.take(len(tensors))
        self.tensors += repeat(_VACANT, self.columns.end - len(self.tensors))
        for slot, tensor in zip(listed := slots.tolist(), tensors, strict=True):
            self.tensors[slot], self._slots[id(tensor)] = tensor, slot
        self.columns.layout[slots] = kinds = list(map(self.layouts.intern, layouts))
        first, self.serials_issued = self.serials_issued, self.serials_issued + len(slots)
        self.columns.serial[slots] = np.arange(first, self.serials_issued)
        self.membership_changed = True
        self.holds.forget_owners()
        if not all(map(self.layouts.lane.item, set(kinds))):
            self.lazy.update(compress(listed, map(nn.parameter.is_lazy, tensors)))
        if self.tracker is not None:
            self.tracker.watch(listed)
        return slots

    def recall(self, slots: Ints, facts: Mapping[str, Any], columns: Mapping[str, Any]) -> None:
        """Give slots that were just enrolled what a pickle says. They are unlisted for now."""
        vars(self).update(facts)
        for key, values in columns.items():
            self.columns.rows[key][slots] = values
        self.unlisted, self._slots = self._slots, {}

    def name_new(self, slots: Ints, given: Mapping[int, str]) -> None:
        """`given` goes by the tensors' ids."""
        if given or self.model is not None:
            new = {id(self.tensors[slot]): slot for slot in slots.tolist()}
            for key in filter(new.__contains__, given):
                self.names.give(new[key], given[key], int(self.columns.serial[new[key]]))
            self.names.look_for(new)

    def append(self, slots: Ints, record: GroupRecord) -> None:
        names = self.listed_names(slots) if self.groups.named else None
        self._put_at(slots, record, record.append(self.tensors_at(slots), names))

    def move(self, slots: Ints, record: GroupRecord) -> None:
        self.withdraw(slots)
        self.append(slots, record)
        self.membership_changed = True

    def withdraw(self, slots: Ints) -> None:
        """Take slots out of their groups' lists."""
        for record, leaving in self.by_group(slots):
            record.withdraw(self.columns.place[leaving].tolist(), self.probe)
            self.columns.group[leaving] = 0
            if len(record.gaps) > 1024 + len(self) // 64:
                members = np.flatnonzero(self.columns.group == record.key)
                places = self.columns.place[members]
                self.columns.place[members] = places - np.searchsorted(record.gaps, places)
                del record.gaps[:]
        self._roster = None

    def evict(self, slots: Ints) -> None:
        """Forget the tensors in these slots, whose state is gone."""
        self._note_departure(slots)
        self.withdraw(slots)
        self.names.forget(slots.tolist(), self.tensors_at(slots))
        self._let_go(slots)
        if self.warmups:
            self.warmups.set(slots, (0, 0))
        self.columns.give_back(slots)
        self.layouts.keep_only(self.columns.layout, len(self))

    def rebind(self, slot: int, tensor: Tensor, name: str | None, frozen: bool) -> None:
        """Put another tensor in a slot, under the same names. One that is listed stays there."""
        old, one, columns = self.tensors[slot], np.array([slot]), self.columns
        if other := self.slot_of(tensor):
            self.withdraw(one)
            columns.group[slot], columns.place[slot] = columns.group[other], columns.place[other]
            self.names.forget([other], [])
            self._let_go(gone := np.array([other]))
            columns.give_back(gone)
        else:
            record = self.record_of(slot)
            record.params[record.index(int(columns.place[slot]))] = tensor
        self._let_go(one)
        columns.frozen[slot], old.grad = False, None
        self.names.forget([], [old])
        self.tensors[slot], self._slots[id(tensor)], self._roster = tensor, slot, None
        self.holds.forget_owners()
        self.note_layout(slot)
        if name:
            self.rename(slot, name)
        if frozen:
            self.set_frozen(one, True)

    def arrange(self, records: list[GroupRecord], given: Mapping[int, str]) -> None:
        """Say what the lists of `records` say, which hold no tensor twice."""
        tensors = [tensor for record in records for tensor in record.options["params"]]
        for key in self.unlisted.keys() & map(id, tensors) if self.unlisted else ():
            self._slots[key] = self.unlisted.pop(key)
        slots = self.slots_of(tensors)
        if (new := slots == 0).any():
            arrivals = list(compress(tensors, new.tolist()))
            distinct: dict[Facts, Facts] = {}  # A tuple for each would leave holes in the heap.
            layouts = [distinct.setdefault(facts, facts) for facts in map(facts_of, arrivals)]
            slots[new] = self.enrol(arrivals, layouts)
            self.name_new(slots[new], given)
            self.arrivals.update(slots[new].tolist())
        if len(self) > len(slots):
            gone = np.setdiff1d(np.fromiter(self._slots.values(), np.int64), slots)
            self._note_departure(gone)
            self.columns.group[gone] = 0
            self.unlisted.update({k: self._slots.pop(k) for k in map(id, self.tensors_at(gone))})
        self.groups.keep(records)
        first, self._roster = 0, None
        for record in records:
            record.params, record.size = record.options["params"], len(record.options["params"])
            del record.gaps[:]
            self._put_at(members := slots[first : first + record.size], record, 0)
            first += record.size
            if self.groups.named and len(record.options.get("param_names", ())) != record.size:
                record.options["param_names"] = self.listed_names(members)

    def take_arrivals(self) -> Ints:
        slots, self.arrivals = np.fromiter(self.arrivals, np.int64), set()
        return slots

    def open_groups(self, shares: Mapping[GroupRecord, Share]) -> None:
        for record in shares:
            record.params = record.options["params"]
            if self.groups.named:
                record.options["param_names"] = []
        self.optimizer.param_groups.extend(record.options for record in shares)
        self.nest.share_groups()
        self.groups.keep([*self.groups.records, *shares])
        self.schedules.admit(list(shares.values()))

    def close_group(self, record: GroupRecord, last_start: dict[str, Any]) -> None:
        """For an empty one."""
        self.schedules.retire(record.position)
        del self.optimizer.param_groups[record.position]
        self.nest.share_groups()
        self.groups.keep([other for other in self.groups.records if other is not record])
        self.groups.last_start = last_start

    def close(self) -> None:
        """Take all hooks off the tensors."""
        self.forget_regions(slots := self.everything())
        if self.tracker is not None:
            self.tracker.unwatch(slots.tolist())
        self.is_closed = True

    # Changing flags

    def set_frozen(self, slots: Ints, frozen: bool) -> None:
        for tensor in self.tensors_at(slots):
            tensor.requires_grad = not frozen
            if frozen:
                tensor.grad = None
        self.columns.frozen[slots] = frozen

    def set_flags(self, slots: Ints, *, frozen: Mask, regional: Mask) -> None:
        """As they were saved. Restrictions stay, since they go with pending gradients."""
        self.columns.frozen[slots], self.columns.regional[slots] = frozen, regional
        self.mark_regional([*self.restrictions, *self.frozen_cells])

    def mark_regional(self, slots: Ints | list[int]) -> None:
        self.columns.regional[slots[0] if len(slots) == 1 else slots] = True  # Far quicker.

    def set_frozen_cells(self, slot: int, grid: Tensor | None) -> None:
        if grid is None:
            self.frozen_cells.pop(slot, None)
        else:
            self.frozen_cells[slot], self.columns.regional[slot] = grid, True

    def restrict(self, slot: int, regions: list[Region], *, instead: bool = False) -> None:
        """Add to what the next step may touch."""
        coverage.restrict(self.tensors[slot], self.restrictions, slot, regions, instead)
        self.columns.regional[slot] = True

    def end_restrictions(self, tensors: list[Tensor] | None) -> None:
        if tensors is None:
            self.restrictions.clear()
        for tensor in tensors if tensors and self.restrictions else ():
            self.restrictions.pop(self.slot_of(tensor), None)

    def forget_regions(self, slots: Ints) -> None:
        for slot in slots[self.columns.regional[slots].nonzero()].tolist():
            self.frozen_cells.pop(slot, None)
            self.restrictions.pop(slot, None)
            coverage.forget(self.tensors[slot])
            self.columns.regional[slot] = False

    def note_layout(self, slot: int) -> None:
        """It also puts back the hook that a swap of tensors has dropped."""
        self.columns.layout[slot] = self.layouts.intern(facts_of(self.tensors[slot]))
        self.layouts.keep_only(self.columns.layout, len(self))
        if self.tracker is not None:
            self.tracker.watch([slot])

    def note_first_shapes(self) -> None:
        """Of the tensors of lazy layers that have run since."""
        slots = [slot for slot in self.lazy if not nn.parameter.is_lazy(self.tensors[slot])]
        self.lazy.difference_update(slots)
        for slot in slots:
            self.note_layout(slot)

    def note_new_shape(self, slot: int) -> None:
        self.forget_regions(np.array([slot]))
        self.note_layout(slot)
        if (tensor := self.tensors[slot]).grad is not None and tensor.grad.shape != tensor.shape:
            tensor.grad = None

    def _put_at(self, slots: Ints, record: GroupRecord, first: int) -> None:
        self.columns.group[slots] = record.key
        self.columns.place[slots] = np.arange(first, first + len(slots), dtype=np.int32)
        self._roster = None

    def _note_departure(self, slots: Ints) -> None:
        self.membership_changed, serials = True, self.columns.serial
        for names in filter(None, (self.names.given, self.names.last_seen)):
            for slot in filter(names.__contains__, slots.tolist()):
                if serials[slot] < self.founders or not self.tensors[slot].requires_grad:
                    self.names.departed.add(names[slot])

    def _let_go(self, slots: Ints) -> None:
        self.forget_regions(slots)
        listed, tensors = slots.tolist(), self.tensors
        if self.tracker is not None:
            self.tracker.unwatch(listed)
        for slot in listed:
            if not self._slots.pop(id(tensors[slot]), 0):
                del self.unlisted[id(tensors[slot])]
            tensors[slot] = _VACANT
        self.arrivals.difference_update(listed)
        self.lazy.difference_update(listed)
