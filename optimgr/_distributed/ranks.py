"""A manager's dealings with other ranks: which engine it runs on, and its calls through that."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optimgr._errors import ConflictError, warn
from optimgr._native import distributed
from optimgr._table import Tables
from optimgr._verbs.spec import Effect, VerbSpec

if TYPE_CHECKING:
    from optimgr._distributed.lockstep import Lockstep


class Ranks:
    def __init__(self) -> None:
        self.engine: Lockstep | None = None
        self._warns = True

    def run_on(self, engine: "Lockstep | None") -> None:
        self.engine = engine
        if engine is not None:
            engine.attach()

    def go_alone(self) -> None:
        """For a manager that knows that no other rank depends on it."""
        self.engine, self._warns = None, False

    def carry_out(self, spec: VerbSpec, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.engine is None:
            result = method(*args, **kwargs)
            concerns = self._warns and spec.effect >= Effect.LIMITS and _is_running()
            if concerns and dist.get_world_size() > 1:
                self._warns = False
                warn(
                    f"{spec.name}() was called in a process group, but the manager was not given a "
                    "DistributedDataParallel or fully_shard model. If this one is wrapped, the "
                    "ranks will drift apart: build the manager after the wrapper, and pass that as "
                    "model."
                )
            return result
        if spec.effect is Effect.LOOKS:
            return self.engine.look(partial(method, *args, **kwargs))
        bound = inspect.signature(method).bind(*args, **kwargs)
        bound.apply_defaults()
        return self.engine.carry_out(spec, method, bound)


def _is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def engine_for(tables: Tables, model: nn.Module | None) -> "Lockstep | None":
    """None in a single process, and for a model in no wrapper. It changes nothing."""
    if not _is_running():
        return None
    # Only now, so that a single process never loads them.
    from optimgr._distributed.ddp.engine import Replicated
    from optimgr._distributed.sharded import Sharded

    modules = list(model.modules()) if model is not None else []
    for table in tables:
        _check_served(table.optimizer, modules)
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if model is not None and any(map(distributed.is_sharded, modules)):
        if wrappers:
            raise ConflictError(
                "This model holds both DistributedDataParallel and fully_shard modules. Give "
                "each an optimizer and a manager of its own."
            )
        return Sharded(tables, model)
    return Replicated(tables, wrappers) if wrappers else None


def _check_served(optimizer: Optimizer, modules: list[nn.Module]) -> None:
    # By name, because importing these classes is slow.
    if any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(optimizer).__mro__):
        raise ConflictError(
            "ZeroRedundancyOptimizer deals the parameters out to the ranks once, and keeps their "
            "state where a manager cannot reach it. To shard state, use fully_shard with a plain "
            "optimizer."
        )
    kinds = {cls.__name__ for kind in set(map(type, modules)) for cls in kind.__mro__}
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    if "FullyShardedDataParallel" in kinds or any(map(distributed.is_flattened, tensors)):
        raise ConflictError(
            "FullyShardedDataParallel (FSDP1) joins parameters into flat ones, whose members "
            "cannot come, go or freeze on their own. Use fully_shard (FSDP2) instead."
        )
