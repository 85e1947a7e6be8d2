"""Regions of one tensor, and gradients that cover only regions. Nothing here needs a manager."""

from optimgr._regions.geometry import Cells, Masked, Piece, Region, Window, deepened, padded
from optimgr._regions.gradient import (
    RegionGradient,
    as_sparse,
    has_stray_index,
    is_dense,
    pieces_of,
    sparse_piece,
)
from optimgr._regions.indexing import Index, columns_of, pick, positions_along, region_of
from optimgr._regions.merging import as_mask, joined, merged, outside, union, within
