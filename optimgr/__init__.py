"""Add, remove, freeze and reset the parameters of any PyTorch optimizer while it trains."""

from optimgr._detached import detached
from optimgr._errors import OptimgrError
from optimgr._manager import OptimizerManager
from optimgr._operations.checkpoints.shapes import match_shapes
from optimgr._regions.parts import part
from optimgr._registry.groups import Group
from optimgr._schemas import register_optimizer

__all__ = [
    "Group",
    "OptimgrError",
    "OptimizerManager",
    "detached",
    "match_shapes",
    "part",
    "register_optimizer",
]
