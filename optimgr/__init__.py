"""Add, remove, freeze and reset the parameters of any PyTorch optimizer while it trains."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from optimgr._checkpoint import version_1 as _version_1
from optimgr._checkpoint.shapes import match_shapes
from optimgr._detached import detached
from optimgr._errors import OptimgrError
from optimgr._manager import OptimizerManager
from optimgr._optimizers.known import register_optimizer
from optimgr._regions.parts import part
from optimgr._table import Group
from optimgr._verbs.snapshots import Snapshot

if _TYPE_CHECKING:
    from optimgr._keyed.embedding import KeyedEmbedding
else:

    def __getattr__(name: str) -> type:
        """It brings numba, which takes longer to import than all the rest."""
        if name != "KeyedEmbedding":
            raise AttributeError(f"module 'optimgr' has no attribute {name!r}")
        from optimgr._keyed.embedding import KeyedEmbedding

        return KeyedEmbedding


_version_1.register()

__all__ = [
    "Group",
    "KeyedEmbedding",
    "OptimgrError",
    "OptimizerManager",
    "Snapshot",
    "detached",
    "match_shapes",
    "part",
    "register_optimizer",
]
