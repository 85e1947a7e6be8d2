"""Parameter lifecycles for Lightning: a callback that manages the optimizers and runs a plan."""

from optimgr.lightning._callback import OptimizerManagerCallback

__all__ = ["OptimizerManagerCallback"]
