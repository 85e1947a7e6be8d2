"""Regions of one tensor, and gradients that cover only regions. Nothing here needs a manager."""

from optimgr._regions.geometry import Cells, Piece, Region, Window, deepened
from optimgr._regions.gradient import RegionGradient, as_sparse, pieces_of
from optimgr._regions.indexing import Index, pick, positions_along
from optimgr._regions.merging import merged, outside, union, within
