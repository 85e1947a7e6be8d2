"""The set-ups of a Trainer under which no manager can be right."""

from collections.abc import Iterator
from typing import cast

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.utils import is_sagemaker_mp_enabled

from optimgr._errors import ConflictError
from optimgr._schedules import layers

_USE_DDP = "Train in one process, or in several without sharding."
_USE_ANOTHER = "Choose an optimizer that takes ordinary steps, such as optim='adamw_torch'."
_STEPS_IN_BACKWARD = "updates the weights during backward, where no manager sees it"


def model_of(trainer: Trainer) -> nn.Module:
    """It is None only while the Trainer is being built."""
    return cast(nn.Module, trainer.model)


def check_served(trainer: Trainer) -> None:
    for what, why, remedy in _obstacles(trainer):
        raise ConflictError(f"OptimizerManagerCallback cannot serve {what}, which {why}. {remedy}")


def check_wrapped(trainer: Trainer) -> None:
    """Once the Trainer has prepared its model."""
    wrappers = (
        m for m in trainer.model_wrapped.modules() if isinstance(m, DistributedDataParallel)
    )
    if trainer.args.world_size > 1 and next(wrappers, None) is None:
        raise ConflictError(
            "The Trainer runs in several processes without DistributedDataParallel, as it does "
            "when no parameter trains at the start, so the ranks would drift apart. Leave the "
            "parameters trainable, and freeze them in the plan at step 0."
        )


def _obstacles(trainer: Trainer) -> Iterator[tuple[str, str, str]]:
    args, accelerator = trainer.args, trainer.accelerator
    kind = accelerator.distributed_type.value
    if args.deepspeed or trainer.is_deepspeed_enabled:
        yield "DeepSpeed", "replaces the optimizer with an engine that owns its state", _USE_DDP
    if args.fsdp or trainer.is_fsdp_enabled:
        yield "the Trainer's FSDP", "saves and loads the optimizer by a route of its own", _USE_DDP
    if kind == "XLA" or args.device.type == "xla":
        yield "XLA", "compiles the step into a graph of fixed parameters", "Use a CPU or GPU."
    if kind == "MEGATRON_LM":
        yield "Megatron-LM", "replaces the model and the optimizer", _USE_DDP
    if is_sagemaker_mp_enabled():
        yield "SageMaker model parallelism", "partitions the optimizer", _USE_DDP
    mesh = getattr(accelerator, "parallelism_config", None)
    # By name, because importing that class is slow.
    is_sharded = any(type(p.data).__name__ == "DTensor" for p in model_of(trainer).parameters())
    if is_sharded or (mesh is not None and mesh.total_size != mesh.dp_replicate_size):
        yield "tensor, expert or context parallelism", "gives the ranks unlike shares", _USE_DDP
    if trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None:
        name = str(getattr(args.optim, "value", args.optim))
        if name.endswith(("layerwise", "lomo")):
            yield f"optim={name!r}", _STEPS_IN_BACKWARD, _USE_ANOTHER
    for name in (type(each).__name__ for each in layers(trainer.optimizer, "optimizer")):
        if name in ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo"):
            yield name, _STEPS_IN_BACKWARD, _USE_ANOTHER
