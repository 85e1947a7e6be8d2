"""One manager on a model that is, or holds, DistributedDataParallel wrappers."""

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optimgr._distributed.agreement import agree
from optimgr._distributed.calls import Call
from optimgr._distributed.ddp import regions
from optimgr._distributed.ddp.replica import Replica
from optimgr._distributed.lockstep import Lockstep
from optimgr._errors import ConflictError, warn
from optimgr._native import reducer
from optimgr._operations import surgery
from optimgr._operations.core import Core

_RESTRICT_EVERYWHERE = (
    "In a step in which one rank calls restrict(), all must. One that touches nothing passes an "
    "empty index."
)


class Replicated(Lockstep):
    def __init__(self, wrappers: list[DistributedDataParallel]) -> None:
        for wrapper in wrappers:
            reducer.check_rebuildable(wrapper)
        if any(wrapper.process_group is not wrappers[0].process_group for wrapper in wrappers):
            raise ConflictError(
                "This model holds DistributedDataParallel modules on different process groups. "
                "Give each an optimizer and a manager of its own."
            )
        super().__init__([wrappers[0].process_group])
        self._wrappers = wrappers
        self._replicas: list[Replica] = []
        self._guests: dict[str, Tensor] = {}
        self._private: set[Tensor] = set()  # Outside DDP when the manager came, so each rank's own.
        self._unshared = False  # Whether `restrict` was called since ranks last joined regions.

    def attach(self, core: Core) -> None:
        self._replicas = [Replica.of(wrapper) for wrapper in self._wrappers]
        self._replicas[0].guests.append(self._guests)
        self._private = set(self._outside(core))
        if trained := [tensor for tensor in self._outside(core) if tensor.requires_grad]:
            warn(
                f"The optimizer has {core.registry.describe(trained[0])}, which is outside "
                "DistributedDataParallel, so each rank trains a copy of its own. To keep them "
                "equal, put it in the wrapped module, or leave it out and add() it."
            )

    def note_restriction(self, core: Core) -> None:
        self._unshared = True

    def before_reading_gradients(self, core: Core) -> None:
        """Restrictions add up across ranks, as they would in one process."""
        if self._unshared and core.restrictions and dist.is_initialized():
            (group,) = self._groups
            agree(group, "called restrict()", self._progress(), remedy=_RESTRICT_EVERYWHERE)
            slots, tensors = surgery.roster(core)
            ours = [core.restrictions.get(slot, []) for slot in slots.tolist()]
            joined = regions.join(group, self._wrappers[0].device, tensors, ours)
            for slot, theirs in zip(slots.tolist(), joined, strict=True):
                if theirs:
                    core.restrictions[slot] = theirs
                    core.registry.columns.regional[slot] = True
        self._unshared = False

    def _progress(self) -> list[str]:
        return [] if any(map(reducer.has_uneven_inputs, self._wrappers)) else super()._progress()

    def _before_update(self, core: Core) -> None:
        super()._before_update(core)
        for replica in self._replicas:
            replica.before_step()

    def _follow(self, core: Core, call: Call) -> None:
        registry, outside = core.registry, self._outside(core)
        self._private.intersection_update(outside)
        guests = [tensor for tensor in outside if tensor not in self._private]
        self._guests.clear()
        self._guests.update(zip(registry.names_of(registry.slots_of(guests)), guests, strict=True))
        slots = registry.everything()
        frozen = registry.tensors_at(slots[registry.frozen_now(slots)])
        for replica in self._replicas:
            replica.follow(frozen, edited_by_hand=call.verb == "sync")

    def _outside(self, core: Core) -> list[Tensor]:
        inside = {id(tensor) for wrapper in self._wrappers for tensor in wrapper.parameters()}
        return [tensor for tensor in surgery.roster(core)[1] if id(tensor) not in inside]
