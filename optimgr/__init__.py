"""Add, remove, freeze and reset the parameters of any PyTorch optimizer while it trains."""

from optimgr._detached import detached
from optimgr._errors import OptimgrError
from optimgr._manager import OptimizerManager
from optimgr._registry.groups import Group

__all__ = ["Group", "OptimgrError", "OptimizerManager", "detached"]
