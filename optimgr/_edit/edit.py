"""An edit: all that can fail happens as it is written, and nothing can as it is applied."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import attrs
import numpy as np
from torch import Tensor

from optimgr._columns import Ints
from optimgr._copying import cloned
from optimgr._edit.storage import resize_in_place
from optimgr._errors import postponed, warn
from optimgr._guard import Admits
from optimgr._kernels.layout import facts_of, has_memory, is_raw
from optimgr._optimizers.rule import Group
from optimgr._schedules import Share
from optimgr._state import ParamState, Splice, StateStore, conforming, entries, memory
from optimgr._table import GroupRecord, copy_keys
from optimgr._table.holds import Layers
from optimgr._table.warmups import Progress

P = ParamSpec("P")
T = TypeVar("T")
_Call = tuple[Callable[..., object], tuple[Any, ...]]


class Edit:
    """Each method allocates what its change needs, and queues the change.

    While they are applied, no signal is handled and no call admitted, and warnings wait.

    Its methods are for the optimizer of `store`. Where a manager has `others`, `each` has an edit
    for every one of them. They share one queue, which the first applies.
    """

    def __init__(self, store: StateStore, *others: StateStore) -> None:
        self.table, self.store, self._guard = store.table, store, store.guard
        self.stores = store, *others
        self.tables = [each.table for each in self.stores]
        self.opened: list[GroupRecord] = []  # The groups that are to come.
        self._changes: list[_Call] = []
        self._afterwards: deque[_Call] = deque()
        self._undoing: list[_Call] = []
        self._others = [copy.copy(self) for _ in others]
        for edit, other in zip(self._others, others, strict=False):
            edit.table, edit.store = other.table, other

    @property
    def each(self) -> list["Edit"]:
        return [self, *self._others]

    def run(self, write: Callable[Concatenate["Edit", P], T], *args: P.args, **kw: P.kwargs) -> T:
        """Apply in order what `write` queues, unless it raises."""
        try:
            result = write(self, *args, **kw)
            self.apply()
            return result
        finally:
            self._changes.clear()
            for undo, given in reversed(self._undoing):
                undo(*given)

    def apply(self) -> None:
        """For a verb that reads its result off what it has done."""
        guard, changes = self._guard, self._changes[:]
        del self._changes[:], self._undoing[:]
        warnings: list[Any] = []
        admits, guard.admits, token = guard.admits, Admits.NOTHING, postponed.set(warnings)
        try:
            for change, args in changes:
                change(*args)
            for store in self.stores:
                conforming.settle(store.table, store)
                if store.auto_compact and store.dropped:
                    memory.tidy(store)
        finally:
            guard.admits = admits
            postponed.reset(token)
        if self._afterwards or warnings:
            afterwards = list(self._afterwards)
            self._afterwards.clear()
            with ExitStack() as each:  # Even if one raises.
                for act, args in reversed([*afterwards, *((warn, told) for told in warnings)]):
                    each.callback(act, *args)

    def then(self, change: Callable[..., object], *args: Any) -> None:
        """Queue a change that cannot fail."""
        self._changes.append((change, args))

    def unless_applied(self, undo: Callable[..., object], *args: Any) -> None:
        self._undoing.append((undo, args))

    def unseen(self) -> AbstractContextManager[None]:
        """For changes that are made at once, and undone `unless_applied`."""
        return self._guard.admitting(Admits.REPORTS)

    # Membership

    def open_groups(self, shares: Mapping[GroupRecord, Share]) -> None:
        if shares:
            self.table.nest.check_reached(groups=True)
            self.opened += shares
            self.then(self.table.open_groups, shares)

    def add(
        self, tensors: list[Tensor], to: GroupRecord, names: Mapping[int, str], frozen: bool | None
    ) -> None:
        """`names` goes by id. `frozen` also sets `requires_grad`, unless it is None."""
        self._expect(tensors)
        self._enrol(tensors, to, names, frozen)

    def take_over(self, source: "Edit", slot: int, to: GroupRecord, *, thawed: bool) -> None:
        """From another optimizer, with all that it has there but its state."""
        table, tensor, slots = source.table, source.table.tensors[slot], np.array([slot])
        names = {id(tensor): table.names.given[slot]} if slot in table.names.given else {}
        cells = None if thawed else table.frozen_cells.get(slot)
        state = ParamState(frozen_cells=cells, pending=source.store.pending(slot))
        self.then(source._remove, slots)
        self._enrol([tensor], to, names, (not thawed and bool(table.frozen_now(slots)[0])) or None)
        self.then(lambda: self.store.put(self.table.slot_of(tensor), state))
        self.warm_up([tensor], table.warmups.of(slot))

    def remove(self, slots: Ints) -> None:
        if len(slots):
            self.table.nest.check_reached(groups=False)
            self._release_owners_at(slots)
            self.then(self._remove, slots)

    def rearrange(self, arrange: Callable[[], None]) -> None:
        """Queue a change that lists all members anew. Those that it leaves out are removed."""

        @self.then
        def _() -> None:
            arrange()
            self.table.take_arrivals()
            if len(slots := np.fromiter(self.table.unlisted.values(), np.int64)):
                self._release_owners_at(slots)
                self._remove(slots)

    def replace(self, slot: int, heir: Tensor, state: ParamState, name: str | None) -> None:
        """The heir takes over the slot's place in its group, its names and its frozen status."""
        table, slots = self.table, np.array([slot])
        if heir is table.tensors[slot]:
            state = self._suited(state, heir, table.options_of(slot))
            return self._exchange(slot, state, partial(self._reshape, slot))
        self._expect([heir])
        if other := table.slot_of(heir):
            self.store.entry(other)  # State that it was given by hand outlasts its slot.
        self._release_owners_at(slots)
        change = partial(table.rebind, slot, heir, name, bool(table.frozen_now(slots)[0]))
        return self._exchange(
            slot, self._suited(state, heir, table.options_of(other or slot)), change
        )

    def move(self, slots: Ints, record: GroupRecord) -> None:
        if len(slots := slots[self.table.columns.group[slots] != record.key]):
            self.table.nest.check_reached(groups=True)
            self.then(self.table.move, slots, record)
            for slot in slots.tolist():
                if items := self.store.suited(slot, record.options):
                    self.then(self.store.amend, slot, items)

    # Freezing

    def freeze(self, slots: Ints, *, offload: bool = False) -> None:
        store = self.store
        for slot in slots.tolist() if offload else ():
            if away := store.on_host(slot):
                self.then(store.amend, slot, away, (*store.offloaded.get(slot, ()), *away))
        self.then(self.table.set_frozen, slots, True)

    def thaw(self, slots: Ints) -> None:
        """Frozen regions stay."""
        for slot in slots.tolist() if self.store.offloaded else ():
            self.bring_back(slot)
        self.then(self.store.begin, slots[self.table.columns.frozen[slots]])
        self.then(self.table.set_frozen, slots, False)
        self._release_owners_at(slots)

    def bring_back(self, slot: int) -> None:
        if slot in self.store.offloaded:
            self.then(self.store.amend, slot, self.store.on_device(slot), ())

    def freeze_cells(self, tensor: Tensor, grid: Tensor | None) -> None:
        """Make exactly those frozen. The tensor may be one that this edit adds."""
        table, cells = self.table, grid if grid is not None and grid.any() else None
        self.then(lambda: table.set_frozen_cells(table.slot_of(tensor), cells))
        self.then(lambda: table.mark_regional([table.slot_of(tensor)]))

    def hold(self, layers: Layers, held: bool = True) -> None:
        """It runs last, because it calls each layer's own `train`."""
        if layers:
            holds = self.table.holds
            self._afterwards.append((holds.hold if held else holds.release, (layers,)))

    def release_owners(self, tensors: list[Tensor]) -> None:
        if holds := self.table.holds:
            self._afterwards.appendleft((holds.release_owners, ({id(p): p for p in tensors},)))

    def warm_up(self, tensors: list[Tensor], progress: Progress | list[Any] | None) -> None:
        """One for all or one for each, or None to leave them. This edit may be adding them."""
        if progress is not None and tensors and (any(progress) or self.table.warmups):
            self.table.warmups.reserve(len(self.table.tensors) + len(tensors))
            self.then(lambda: self.table.warmups.set(self.table.slots_of(tensors), progress))

    # State

    def reset(self, slots: Ints, *, begin: bool = True) -> None:
        """With `begin`, an optimizer that makes state in its constructor makes it at once."""
        self.then(self.store.drop, slots)
        for record in self.table.whole_groups(slots) if self.table.groups.state_keys else ():
            self.put_group_state(record, record.start)
        self.then(self.store.begin if begin else self.store.begin_outer, slots)

    def restart_reshaped(self, among: Iterable[int]) -> list[int]:
        """Those whose shape was changed by hand start fresh, without regions. Returns them."""
        table = self.table
        shaped = (slot for slot in among if slot not in table.lazy)
        found = [s for s in shaped if table.tensors[s].shape != table.layout_of(s).shape]
        for slot in found:
            self._exchange(slot, ParamState(), partial(self._reshape, slot))
        return found

    def put(self, slot: int, state: ParamState, values: Tensor | None = None) -> None:
        """`values`, of any shape, become the memory of the slot's tensor."""
        table, tensor = self.table, self.table.tensors[slot]

        def resize() -> None:
            if values is not None:
                resize_in_place(tensor, values)
                table.note_layout(slot)

        suited = self._suited(state, tensor if values is None else values, table.options_of(slot))
        self._exchange(slot, suited, resize)

    def install(
        self,
        tensor: Tensor,
        state: ParamState,
        group: Group,
        *,
        frozen: bool | None,
        regional: bool,
    ) -> None:
        """Give other state to a tensor that this edit may be adding. `frozen` may be left be."""
        table, store, state = self.table, self.store, self._suited(state, tensor, group)

        @self.then
        def _() -> None:
            store.drop(slots := table.slots_of([tensor]))
            table.note_layout(slot := int(slots[0]))
            store.put(slot, state)
            store.begin(slots)
            if frozen or (frozen is not None and table.columns.frozen[slot]):
                table.set_frozen(slots, frozen)
            if regional:
                table.mark_regional(slots)

    def splice(self, slot: int, splice: Splice, fill: Tensor | complex) -> None:
        """Resize by copying the tensor, and all that travels with it."""
        table, tensor = self.table, self.table.tensors[slot]
        before, values = self.store.take(slot), splice.apply(tensor, fill)
        state = before.spliced(splice, tensor, table.options_of(slot), table.rule)
        pending = before.pending and before.pending.spliced(splice, tensor, values)
        self.put(slot, attrs.evolve(state, pending=pending), values)

    def put_group_state(self, record: GroupRecord, options: Mapping[str, Any]) -> None:
        keys = self.table.groups.state_keys
        state = cloned({key: options[key] for key in keys if key in options})
        self.then(copy_keys, keys, state, record.options)

    def _exchange(self, slot: int, state: ParamState, meanwhile: Callable[[], None]) -> None:
        """The one way in which a slot gets other state."""
        self.then(self.store.drop, slots := np.array([slot]))
        self.then(meanwhile)
        self.then(self.store.put, slot, state)
        self.then(self.store.begin, slots)

    def _reshape(self, slot: int) -> None:
        """After `.data` was assigned. While an old loss lives, autograd expects the old shape."""
        self.table.note_new_shape(slot)
        tensor = self.table.tensors[slot]
        if is_raw(tensor) and tensor.is_leaf and has_memory(tensor) and not tensor.is_inference():
            grad = tensor.grad
            resize_in_place(tensor, tensor.data)
            tensor.grad = grad

    def _enrol(
        self, tensors: list[Tensor], to: GroupRecord, names: Mapping[int, str], frozen: bool | None
    ) -> None:
        table, store, layouts = self.table, self.store, list(map(facts_of, tensors))
        table.columns.reserve(len(tensors))

        @self.then
        def _() -> None:
            table.name_new(slots := table.enrol(tensors, layouts), names)
            table.append(slots, to)
            store.begin(slots)
            if frozen is not None:
                table.set_frozen(slots, frozen)

    def _expect(self, tensors: list[Tensor]) -> None:
        """For those that are to get a slot, which one that was just unlisted must first give up."""
        self.table.nest.check_reached(groups=False)
        conforming.check_unclaimed(self.table, tensors)
        if (unlisted := self.table.unlisted) and not unlisted.keys().isdisjoint(map(id, tensors)):
            conforming.settle(self.table, self.store)

    def _suited(self, state: ParamState, tensor: Tensor, group: Group) -> ParamState:
        items = entries.suited(state.entry, tensor, group, self.table.rule)
        return attrs.evolve(state, entry=state.entry | items) if items else state

    def _release_owners_at(self, slots: Ints) -> None:
        if self.table.holds:
            self.release_owners(self.table.tensors_at(slots))

    def _remove(self, slots: Ints) -> None:
        for tensor in (tensors := self.table.tensors_at(slots)):
            tensor.grad = None
        for tensor in tensors if self.store.roomy else ():
            self.store.roomy.pop(tensor, None)
        self.store.drop(slots)
        self.table.evict(slots)
