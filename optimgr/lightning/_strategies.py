"""Which of Lightning's strategies the callback serves."""

from lightning.pytorch import strategies

from optimgr._errors import ConflictError

_XLA = "compiles the step into a graph of fixed parameters"

# The first match counts, so subclasses come before their bases.
_OBSTACLES: tuple[tuple[type[strategies.Strategy], str | None], ...] = (
    (strategies.DeepSpeedStrategy, "replaces the optimizer with an engine that owns its state"),
    (strategies.FSDPStrategy, "flattens and shards the parameters"),
    (strategies.ModelParallelStrategy, "shards the parameters"),
    (strategies.XLAStrategy, _XLA),
    (strategies.SingleDeviceXLAStrategy, _XLA),
    (strategies.DDPStrategy, None),
    (strategies.ParallelStrategy, "trains in several processes, which would drift apart"),
    (strategies.SingleDeviceStrategy, None),
    (strategies.Strategy, "treats optimizers in a way that is unknown here"),
)


def check_served(strategy: strategies.Strategy) -> None:
    if obstacle := next(why for kind, why in _OBSTACLES if isinstance(strategy, kind)):
        raise ConflictError(
            f"OptimizerManagerCallback cannot serve {type(strategy).__name__}, which {obstacle}. "
            "Use strategy='ddp', or train on one device with strategy='auto' and devices=1."
        )
