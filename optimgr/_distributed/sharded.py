"""One manager on a model that `fully_shard` has sharded."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimgr._distributed.lockstep import Call, Lockstep, T
from optimgr._errors import ConflictError
from optimgr._native import distributed
from optimgr._regions import parts
from optimgr._table import Tables, model as tree, roster
from optimgr._verbs import membership
from optimgr._verbs.spec import Effect

_NO_RESIZING = (
    "Cannot resize under fully_shard, which has fixed the size of every shard. Make a new layer, "
    "shard it and call replace(), or use DistributedDataParallel."
)
_NO_REGIONS = (
    "Cannot treat part of a parameter apart under fully_shard, which gathers and reduces whole "
    "tensors. Use whole tensors, or DistributedDataParallel."
)


class Sharded(Lockstep):
    def __init__(self, tables: Tables, model: nn.Module) -> None:
        shards: list[Any] = [p for unit in distributed.of(model) for p in distributed.shards(unit)]
        super().__init__(tables, shards[0].device_mesh.get_all_groups() if shards else [])
        self._model, self._known = model, set(shards)
        parts.listeners.add(self)

    def first_part_taken(self, tensor: Tensor) -> None:
        """During a pass the model holds gathered copies, which look like plain parameters."""
        if any(tensor is held for held in self._model.parameters()):
            raise ConflictError(_NO_REGIONS)

    def look(self, act: Callable[[], T]) -> T:
        with distributed.showing_shards(self._model):
            return super().look(act)

    def note_restriction(self) -> None:
        raise ConflictError(_NO_REGIONS)

    def _prepare(self) -> None:
        found = distributed.of(self._model)
        if any(map(distributed.is_running, found)):
            raise ConflictError(
                "fully_shard has gathered parameters for a pass that is still running. Make "
                "lifecycle calls outside forward() and backward()."
            )
        for unit in found:
            unit.reshard()

    def _check(self, call: Call) -> None:
        if call.effect is Effect.RESIZES or call.arguments.get("survivors") is not None:
            raise ConflictError(_NO_RESIZING)
        if call.arguments.get("index") is not None:
            raise ConflictError(_NO_REGIONS)
        tables, candidates = self._tables, call.tensors if call.effect is Effect.ADMITS else []
        if call.effect is Effect.SYNCS:
            outsiders = set.intersection(*(set(table.names.outsiders) for table in tables))
            candidates = [p for _, p in tree.parameters(self._model) if id(p) not in outsiders]
        for tensor in candidates:
            new = all(not (slot := t.slot_of(tensor)) or slot in t.arrivals for t in tables)
            if new and membership.can_train(tensor) and not hasattr(tensor, "device_mesh"):
                raise ConflictError(
                    f"Cannot train {tables[0].describe(tensor)}: it is not sharded, so nothing "
                    "would average its gradient over the ranks. Put it in a module, call "
                    "fully_shard on that, and pass the module."
                )

    def _adapt_to(self, call: Call) -> None:
        for unit in distributed.of(self._model):
            distributed.refresh_dtypes(unit)
        tensors = [p for t in self._tables for p in roster(t)[1] if hasattr(p, "device_mesh")]
        for tensor in tensors:
            if tensor not in self._known:
                _equalise_replicas(tensor)
        self._known = set(tensors)


@torch.no_grad()
def _equalise_replicas(shard: Any) -> None:
    """On a mesh that also replicates, copies of a new shard take the values of the first."""
    local: Tensor = shard.to_local()
    for dim, placement in enumerate(shard.placements):
        if placement.is_replicate():
            values = local.to(shard.device_mesh.device_type).contiguous()
            dist.broadcast(values, group=shard.device_mesh.get_group(dim), group_src=0)
            local.copy_(values)
