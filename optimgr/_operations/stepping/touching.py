"""Which elements a step touches, for the tensors where that is not simply all of them."""

from collections.abc import Iterable

from torch import Tensor

from optimgr._columns import Mask
from optimgr._errors import ConflictError
from optimgr._operations import regions
from optimgr._operations.core import Core
from optimgr._operations.stepping.gradients import Found
from optimgr._regions import coverage
from optimgr._regions.geometry import Piece
from optimgr._regions.gradient import RegionGradient, pieces_of
from optimgr._regions.merging import outside, within


def is_partial(core: Core, slot: int, grad: Tensor) -> bool:
    """Whether the gradient itself stands for only some elements."""
    return (
        isinstance(grad, RegionGradient)
        or grad.is_sparse
        or slot in core.restrictions
        or coverage.of(grad) is not None
    )


def is_regional(core: Core, slot: int, grad: Tensor) -> bool:
    """Whether the tensor needs a region step, as opposed to a stock one."""
    if core.registry.columns.regional[slot]:
        partial = is_partial(core, slot, grad) or slot in core.frozen_cells
        return partial or core.store.clocks(slot) is not None
    if grad.is_sparse:  # An unknown class may well have sparse steps of its own.
        schema = core.schema
        return (schema.stock or schema.elementwise) and not schema.takes_sparse
    return isinstance(grad, RegionGradient)


def known_regional(core: Core, found: Found) -> Mask:
    """`is_regional`, for the tensors that a region call has named before; False for the rest."""
    regional = core.registry.columns.regional[found.slots]
    for i in regional.nonzero()[0].tolist():
        regional[i] = is_regional(core, int(found.slots[i]), found.grads[i])
    return regional


def all_regional(core: Core, found: Found) -> Mask:
    """`is_regional` for each, with a check that its gradient has its shape."""
    regional, registry = known_regional(core, found), core.registry
    doubtful: Iterable[int] = range(len(found))
    if probe := core.store.probe:
        kinds = registry.columns.layout[found.slots]
        doubtful = (probe.locate(found.grads, kinds, registry.layouts.rows) < 0).nonzero()[0]
    for i in doubtful:
        _check_shape(core, found.tensors[i], grad := found.grads[i])
        if type(grad) is not Tensor or grad.is_sparse:
            regional[i] = is_regional(core, int(found.slots[i]), grad)
    return regional


def touched(core: Core, slot: int, grad: Tensor) -> list[Piece]:
    """The gradient of each touched element, once."""
    _check_shape(core, core.registry.tensors[slot], grad)
    pieces = [piece for piece in pieces_of(grad) if not piece.region.is_empty]
    if (covered := coverage.of(grad)) is not None:
        pieces = within(pieces, [covered])
    if slot in core.restrictions:
        pieces = within(pieces, core.restrictions[slot])
    if slot in core.frozen_cells:
        core.frozen_cells[slot] = frozen = core.frozen_cells[slot].to(grad.device)
        pieces = outside(pieces, frozen)
    depth = max((piece.region.depth for piece in pieces), default=0)
    regions.check_supported(core, core.registry.tensors[slot], depth)
    return pieces


def _check_shape(core: Core, tensor: Tensor, grad: Tensor) -> None:
    if grad.shape != tensor.shape:
        raise ConflictError(
            f"The gradient of {core.registry.describe(tensor)} has shape {tuple(grad.shape)}, not "
            f"{tuple(tensor.shape)}: it is from before the shape changed. Call zero_grad(), and "
            "compute the loss again."
        )
