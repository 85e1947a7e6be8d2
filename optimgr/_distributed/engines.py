"""Telling which engine a model runs on, and refusing those that no manager can serve."""

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optimgr._errors import ConflictError
from optimgr._native import fsdp
from optimgr._operations.core import Engine


def engine_for(optimizer: Optimizer, model: nn.Module | None) -> Engine | None:
    """None in a single process, and for a model in no wrapper. It changes nothing."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if not isinstance(optimizer, Optimizer):  # Wrapping refuses it.
        return None
    # Only now, so that a single process never loads them.
    from optimgr._distributed.ddp.engine import Replicated
    from optimgr._distributed.sharded import Sharded

    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    _check_served(optimizer, modules)
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if model is not None and any(map(fsdp.is_sharded, modules)):
        if wrappers:
            raise ConflictError(
                "This model holds both DistributedDataParallel and fully_shard modules. Give "
                "each an optimizer and a manager of its own."
            )
        return Sharded(model)
    return Replicated(wrappers) if wrappers else None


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
    if "FullyShardedDataParallel" in kinds or any(map(fsdp.is_flattened, tensors)):
        raise ConflictError(
            "FullyShardedDataParallel (FSDP1) joins parameters into flat ones, whose members "
            "cannot come, go or freeze on their own. Use fully_shard (FSDP2) instead."
        )
