"""One manager on a model that `fully_shard` has sharded."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimgr._distributed.agreement import agree
from optimgr._distributed.lockstep import Call, Lockstep, T
from optimgr._errors import ConflictError
from optimgr._native import distributed
from optimgr._regions import parts
from optimgr._table import Tables, model as tree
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
        self._model, self._device = model, shards[0].device_mesh.device_type if shards else "cpu"
        self._known = WeakSet(model.modules())  # Those that every rank has alike.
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
        if call.effect in (Effect.ADMITS, Effect.SYNCS):
            self._equalise([self._model, *call.modules])

    @torch.no_grad()
    def _equalise(self, roots: list[nn.Module]) -> None:
        """Whatever several ranks hold of a new module takes the values of the first of them."""
        modules = (each for root in roots for each in root.modules())
        new = list(dict.fromkeys(each for each in modules if each not in self._known))
        self._known.update(new)
        held = (p for each in new for p in (*each.parameters(False), *each.buffers(False)))
        tensors: list[Any] = [p for p in dict.fromkeys(held) if not nn.parameter.is_lazy(p)]
        facts = [f"a new {p.dtype} tensor of shape {tuple(p.shape)}" for p in tensors]
        for group in self._groups:
            agree(group, "has new modules", facts)
        for tensor in tensors:
            if not hasattr(tensor, "device_mesh"):
                copies = [(tensor, group) for group in self._groups]
            else:
                dims = (dim for dim, how in enumerate(tensor.placements) if how.is_replicate())
                copies = [(tensor.to_local(), tensor.device_mesh.get_group(dim)) for dim in dims]
            for local, group in copies:
                values = local.to(self._device).contiguous()
                dist.broadcast(values, group=group, group_src=0)
                local.copy_(values)
