"""One manager on a model that is, or holds, DistributedDataParallel wrappers."""

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optimgr._distributed.agreement import agree
from optimgr._distributed.ddp import averaging
from optimgr._distributed.ddp.replica import Replica
from optimgr._distributed.lockstep import Call, Lockstep
from optimgr._errors import ConflictError, warn
from optimgr._native import reducer
from optimgr._table import ParamTable, Tables, roster
from optimgr._verbs.spec import Effect

_RESTRICT_EVERYWHERE = (
    "In a step in which one rank calls restrict(), all must. One that touches nothing passes an "
    "empty index."
)


class Replicated(Lockstep):
    def __init__(self, tables: Tables, wrappers: list[DistributedDataParallel]) -> None:
        for wrapper in wrappers:
            reducer.check_rebuildable(wrapper)
        if any(wrapper.process_group is not wrappers[0].process_group for wrapper in wrappers):
            raise ConflictError(
                "This model holds DistributedDataParallel modules on different process groups. "
                "Give each an optimizer and a manager of its own."
            )
        super().__init__(tables, [wrappers[0].process_group])
        self._wrappers = wrappers
        self._replicas: list[Replica] = []
        self._guests: dict[str, Tensor] = {}
        self._private: set[Tensor] = set()  # Outside DDP when the manager came, so each rank's own.
        self._unshared = False  # Whether `restrict` was called since ranks last joined regions.

    def attach(self) -> None:
        self._replicas = [Replica.of(wrapper) for wrapper in self._wrappers]
        self._replicas[0].guests.append(self._guests)
        self._private = set(self._outside())
        if trained := [tensor for tensor in self._outside() if tensor.requires_grad]:
            warn(
                f"The optimizer has {self._tables[0].describe(trained[0])}, which is outside "
                "DistributedDataParallel, so each rank trains a copy of its own. To keep them "
                "equal, put it in the wrapped module, or leave it out and add() it."
            )

    def note_restriction(self) -> None:
        for replica in self._replicas:
            replica.refuse_under_join("the regions of restrict()")
        self._unshared = True

    def before_reading_gradients(self) -> None:
        """Restrictions add up across ranks, as they would in one process."""
        if (
            self._unshared
            and any(table.restrictions for table in self._tables)
            and dist.is_initialized()
        ):
            (group,) = self._groups
            agree(group, "called restrict()", self._progress(), remedy=_RESTRICT_EVERYWHERE)
            for table in self._tables:
                self._join_restrictions(table)
        self._unshared = False

    def _join_restrictions(self, table: ParamTable) -> None:
        slots, tensors = roster(table)
        ours = [table.restrictions.get(slot, []) for slot in slots.tolist()]
        joined = averaging.join(self._groups[0], self._wrappers[0].device, tensors, ours)
        for slot, theirs in zip(slots.tolist(), joined, strict=True):
            if theirs:
                table.restrict(slot, theirs, instead=True)

    def _progress(self) -> list[str]:
        return [] if any(map(reducer.has_uneven_inputs, self._wrappers)) else super()._progress()

    def before_update(self) -> None:
        super().before_update()
        for replica in self._replicas:
            replica.before_step()

    def _adapt_to(self, call: Call) -> None:
        self._private.intersection_update(outside := self._outside())
        self._guests.clear()
        frozen: list[Tensor] = []
        for table in self._tables:
            guests = [p for p in outside if p not in self._private and table.slot_of(p)]
            self._guests.update(zip(table.names_of(table.slots_of(guests)), guests, strict=True))
            frozen += table.tensors_at((slots := table.everything())[table.frozen_now(slots)])
        for replica in self._replicas:
            replica.adapt(frozen, edited_by_hand=call.effect is Effect.SYNCS)

    def _outside(self) -> list[Tensor]:
        inside = {id(tensor) for wrapper in self._wrappers for tensor in wrapper.parameters()}
        return [p for table in self._tables for p in roster(table)[1] if id(p) not in inside]
