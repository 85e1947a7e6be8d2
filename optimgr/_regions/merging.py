"""Turning pieces that may overlap into pieces that do not."""

from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from optimgr._kernels import reference
from optimgr._regions.geometry import Cells, Masked, Piece, Region, Window, padded

_PIECE_OVERHEAD, _HELD_ANYWAY = 256, 1 << 22  # In values.
_MOST_WINDOWS = 256  # Cutting compares every pair. Beyond this many, sorting cells is cheaper.


def merged(pieces: Sequence[Piece], *, eager: bool = False) -> list[Piece]:
    """The same sum, with each element in at most one piece.

    The host would wait to learn how many cells are left on a device. If it is `eager`, repeats stay
    there, with zeros for values.
    """
    pieces = [piece for piece in pieces if all(piece.region.extent)]
    windows = [region for region, _ in pieces if isinstance(region, Window)]
    if len(windows) == len(pieces) <= 1:
        return pieces
    depth = max(piece.region.depth for piece in pieces)
    if whole := [piece for piece in pieces if piece.region.depth == 0]:
        total = whole[0].values.reshape(whole[0].region.shape).clone()
        for piece in merged([piece for piece in pieces if piece is not whole[0]], eager=True):
            piece.add_to(total)
        return [Piece(Window.whole(total.shape), total)]
    solid = all(picked.step == 1 for window in windows for picked in window.ranges)
    if len(windows) == len(pieces) <= _MOST_WINDOWS and solid and depth > 1:
        return _cut(windows, [piece.values for piece in pieces])
    cells, values = zip(*(piece.as_cells(depth) for piece in pieces), strict=True)
    flat = joined([each.flat for each in cells])
    if eager and not flat.is_cpu:
        flat, sums = reference.summed_with_repeats(flat, joined(values))
    else:
        flat, sums = reference.summed(flat, joined(values), cells[0].shape.numel())
    return [Piece(Cells(cells[0].shape, depth, flat), sums)]


def thinned(pieces: Sequence[Piece]) -> list[Piece]:
    """The same sum, so that pieces do not pile up. A reused slice is one piece again.

    Others are merged only once they take far more memory than a dense gradient would.
    """
    sums: dict[Region, Tensor] = {}
    for region, values in pieces:
        sums[region] = sums[region] + values if region in sums else values
    held = sum(values.numel() + _PIECE_OVERHEAD for values in sums.values())
    thin = list(map(Piece, sums, sums.values()))
    return merged(thin) if held > 8 * pieces[0].region.shape.numel() + _HELD_ANYWAY else thin


def union(regions: Sequence[Region], device: torch.device) -> list[Region]:
    """The same elements, each in at most one region."""
    return [piece.region for piece in merged([Piece.blank(region, device) for region in regions])]


def as_mask(regions: Sequence[Region], shape: torch.Size, device: torch.device) -> Tensor:
    """Their union as a boolean grid, which must not be changed."""
    if len(regions) == 1 and isinstance(regions[0], Masked):
        return regions[0].grid.to(device)
    depth = max((region.depth for region in regions), default=0)
    grid = torch.zeros(shape[:depth], dtype=torch.bool, device=device)
    for region in regions:
        region.write(grid, True)
    return grid


def within(pieces: Sequence[Piece], regions: Sequence[Region]) -> list[Piece]:
    """What lies in any of `regions`, of pieces that do not overlap."""
    if not pieces or not regions:
        return []
    device = pieces[0].values.device
    if pieces[0].region.depth == 0:
        dense = pieces[0].values
        return [Piece(region, region.read(dense)) for region in union(regions, device)]
    depth = max(region.depth for region in (*regions, *(piece.region for piece in pieces)))
    allowed = joined([region.cells(depth, device).flat for region in regions])
    listed = (piece.as_cells(depth) for piece in pieces)
    return _filtered([(cells, values, torch.isin(cells.flat, allowed)) for cells, values in listed])


def outside(pieces: Sequence[Piece], excluded: Tensor) -> list[Piece]:
    """What lies where the boolean grid `excluded` is False."""
    clear, mixed = [], []
    for piece in pieces:
        shape, depth = piece.region.shape, max(piece.region.depth, excluded.ndim)
        grid = padded(excluded, depth).expand(shape[:depth])
        if (hit := piece.region.read(grid)).any():
            mixed.append((*piece.as_cells(depth), ~hit.flatten()))
        else:
            clear.append(piece)
    return clear + _filtered(mixed)


def _filtered(listed: Sequence[tuple[Cells, Tensor, Tensor]]) -> list[Piece]:
    pieces = (Piece(attrs.evolve(c, flat=c.flat[keep]), values[keep]) for c, values, keep in listed)
    return [piece for piece in pieces if not piece.region.is_empty]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _cut(windows: list[Window], values: list[Tensor]) -> list[Piece]:
    """Each window keeps what no earlier one covers, and takes in what later ones add there."""
    pieces = []
    for number, window in enumerate(windows):
        total, remains = values[number], [window]
        for other, theirs in zip(windows[number + 1 :], values[number + 1 :], strict=True):
            if common := _common(window, other):
                total = total.clone() if total is values[number] else total
                _inside(common, window).read(total).add_(_inside(common, other).read(theirs))
        for earlier in windows[:number]:
            if _common(window, earlier):
                remains = [rest for box in remains for rest in _without(box, earlier)]
        pieces += [Piece(box, _inside(box, window).read(total)) for box in remains]
    return pieces


def _common(first: Window, second: Window) -> Window | None:
    pairs = zip(first.ranges, second.ranges, strict=True)
    ranges = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return Window(first.shape, ranges) if all(ranges) else None


def _inside(box: Window, window: Window) -> Window:
    """`box` counted from the corner of `window`."""
    pairs = zip(box.ranges, window.ranges, strict=True)
    ranges = tuple(range(a.start - b.start, a.stop - b.start) for a, b in pairs)
    return Window(torch.Size(window.extent), ranges)


def _without(box: Window, hole: Window) -> Iterator[Window]:
    if (common := _common(box, hole)) is None:
        yield box
        return
    for dim, (full, cut) in enumerate(zip(box.ranges, common.ranges, strict=True)):
        for side in filter(None, (range(full.start, cut.start), range(cut.stop, full.stop))):
            yield Window(box.shape, (*common.ranges[:dim], side, *box.ranges[dim + 1 :]))
