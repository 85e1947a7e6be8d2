"""Name-keyed, versioned checkpoints."""

from optimgr._operations.checkpoints.fitting import LoadResult
from optimgr._operations.checkpoints.loading import load
from optimgr._operations.checkpoints.saving import save
from optimgr._operations.checkpoints.shapes import match_shapes

__all__ = ["LoadResult", "load", "match_shapes", "save"]
