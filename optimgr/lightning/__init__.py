"""Parameter lifecycles for Lightning: a callback that manages the optimizers and runs a plan."""

try:
    import lightning.pytorch  # noqa: F401
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lightning":
        raise
    raise ModuleNotFoundError(
        "optimgr.lightning needs Lightning. Install it with: pip install 'optimgr[lightning]'",
        name="lightning",
    ) from error

from optimgr.lightning._callback import OptimizerManagerCallback

__all__ = ["OptimizerManagerCallback"]
