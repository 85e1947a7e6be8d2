"""`part(p)[index]`: values whose gradient has the size of the region."""

import copy
import operator
from typing import Any
from weakref import WeakSet, ref

import attrs
import torch
from torch import Tensor

from optimgr._errors import ConflictError, InvalidTypeError, InvalidValueError, OptimgrError
from optimgr._kernels.layout import Facts, facts_of, is_raw, require_memory
from optimgr._native import tensors as native
from optimgr._native.tensors import never_compiled, version_of
from optimgr._regions.geometry import Cells, Piece, Window
from optimgr._regions.gradient import RegionGradient, Spread, pieces_of
from optimgr._regions.indexing import Index, pick

_MARK = "_optimgr_has_parts"
# Told by `first_part_taken(tensor)`, which may refuse, that a gradient will not be dense.
listeners: WeakSet[Any] = WeakSet()


def has_any(parameter: Tensor) -> bool:
    """Whether a part of it was ever taken."""
    return _MARK in vars(parameter)


def announce(parameter: Tensor) -> None:
    """Say that its gradient will not be dense."""
    if not has_any(parameter):
        for listener in listeners:
            listener.first_part_taken(parameter)
        vars(parameter)[_MARK] = True


def part(parameter: Tensor) -> "Parts":
    """`part(p)[index]` has the values of `p[index]`, and trains that region at its own cost.

    Its backward leaves in `p.grad` a gradient that holds only the region, which the next step of
    an `OptimizerManager` applies to the region alone. Parts may overlap, repeat an index, be used
    beside all of `p` and accumulate over several backward passes.

    A part made from ints and slices is a view, and can be made once and reused until `p` is
    resized or moved. Any other is a copy, valid until `p` next changes. Backward raises for a part
    that has gone stale.
    """
    if not isinstance(parameter, Tensor):
        raise InvalidTypeError(f"part takes a parameter, not {type(parameter).__name__}.")
    if not is_raw(parameter):
        why = " fully_shard reduces whole tensors." if hasattr(parameter, "device_mesh") else ""
        raise InvalidTypeError(f"part takes a plain dense tensor, not this {type(parameter)}.{why}")
    if not (parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())):
        raise InvalidValueError("part takes a floating-point leaf: pass the parameter, then index.")
    return Parts(parameter)


part.__module__ = "optimgr"  # For pickles.


class Parts:
    """Index it to get a part."""

    __iter__ = None  # Python would otherwise iterate by indexing.

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def __reduce__(self) -> tuple[Any, ...]:
        return part, (self._parameter,)

    @never_compiled
    def __getitem__(self, index: Index) -> Tensor:
        require_memory(parameter := self._parameter)
        if native.is_transformed():
            raise ConflictError(
                "A part cannot be taken inside torch.vmap or another of torch.func's transforms. "
                "Take it outside, and pass it in."
            )
        try:
            region, shape = pick(index, parameter.shape, parameter.device, eager=True)
        except OptimgrError as error:
            what = f"a parameter of shape {tuple(parameter.shape)}"
            raise type(error)(f"Cannot take that part of {what}: {error}") from None
        announce(parameter)
        if isinstance(region, Window):
            return _view(parameter, region, shape)
        return _look_up(parameter, region, shape)


def _view(parameter: Tensor, window: Window, shape: tuple[int, ...]) -> Tensor:
    """A leaf of its own, since a view that comes out of a custom Function dies with a step."""
    values = window.read(parameter.detach())
    leaf = (values if values.shape == shape else values.view(shape)).detach()
    origin = _Origin(parameter, window, shape, _whereabouts(parameter))
    if not leaf.is_inference():
        origin.leaf = ref(leaf)
        native.hook_new_leaf(leaf.requires_grad_(), origin.drop_leftover, origin.hand_over)
    # A copy of a model that keeps this part needs a part of its own parameter, not a bare leaf.
    vars(leaf).update(__reduce_ex__=origin.reduced, __deepcopy__=origin.copied)
    return leaf


@attrs.define(eq=False, weakref_slot=False)
class _Origin:
    """What a view was made from. Closures would give the garbage collector twice the objects."""

    parameter: Tensor
    window: Window
    shape: tuple[int, ...]
    whereabouts: object
    leaf: "ref[Tensor]" = attrs.field(init=False)  # For the hooks, if it has any.

    def reduced(self, _: int) -> tuple[Any, ...]:
        return operator.getitem, (Parts(self.parameter), _index_of(self.window, self.shape))

    def copied(self, memo: dict[int, Any]) -> Tensor:
        return _view(copy.deepcopy(self.parameter, memo), self.window, self.shape)

    @never_compiled
    def drop_leftover(self, _: Tensor) -> None:
        """Ctrl-C in the last backward pass may have kept a gradient from being handed over."""
        if (leaf := self.leaf()) is not None:
            leaf.grad = None

    @never_compiled
    def hand_over(self, leaf: Tensor) -> None:
        parameter, window, values, leaf.grad = self.parameter, self.window, leaf.grad, None
        if _whereabouts(parameter) != self.whereabouts:
            raise _stale("was resized, moved or converted")
        if not parameter.requires_grad or values is None:
            return
        if values.requires_grad and torch.is_grad_enabled():  # Under `create_graph`.
            values = values.to_dense().reshape(window.extent)
            more = Spread.apply(values, window, parameter.detach())
            parameter.grad = more if parameter.grad is None else parameter.grad + more
        elif type(values) is RegionGradient or values.is_sparse:  # From a part of this part.
            among = window.cells(parameter.ndim, parameter.device)
            for cells, each in (piece.as_cells(leaf.ndim) for piece in pieces_of(values)):
                deposit(parameter, Piece(attrs.evolve(among, flat=among.flat[cells.flat]), each))
        elif all(extent := window.extent):
            if values.shape != extent or values.requires_grad:
                values = values.detach().reshape(extent)
            deposit(parameter, Piece(window, values))
        native.run_own_gradient_hooks(parameter)


def _index_of(window: Window, shape: tuple[int, ...]) -> tuple[Any, ...]:
    ranges, index = list(window.ranges), list[Any]()
    for size in shape:
        while size != 1 and len(ranges[0]) == 1:
            index.append(ranges.pop(0)[0])
        index.append(None if size == 1 else slice((r := ranges.pop(0)).start, r.stop, r.step))
    return (*index, *(picked[0] for picked in ranges))


def deposit(parameter: Tensor, piece: Piece) -> None:
    held = parameter.grad
    if held is None or held.is_sparse:
        earlier = [] if held is None else pieces_of(held, eager=True)
        parameter.grad = held = RegionGradient.of(parameter, earlier, is_merged=not earlier)
    if isinstance(held, RegionGradient):
        held.accumulate([piece])
    else:
        piece.add_to(held)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, cells: Cells, shape: tuple[int, ...]) -> Tensor:
        ctx.parameter, ctx.cells = parameter, cells
        ctx.made_from = _whereabouts(parameter), version_of(parameter)
        values = cells.read(parameter)
        return values if values.shape == shape else values.reshape(shape).detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        parameter, cells = ctx.parameter, ctx.cells
        if (_whereabouts(parameter), version_of(parameter)) != ctx.made_from:
            raise _stale("was stepped, resized or otherwise changed")
        if gradient.layout is not torch.strided or gradient.shape != cells.extent:
            gradient = gradient.to_dense().reshape(cells.extent)
        if gradient.requires_grad and torch.is_grad_enabled():
            return Spread.apply(gradient, cells, parameter.detach()), None, None
        # A copy, as autograd may still be using the values elsewhere.
        piece = Piece(cells, native.lazy_copy(gradient))
        return RegionGradient.of(parameter, [piece], is_merged=False), None, None


_look_up = native.applying(_Lookup)


def _whereabouts(parameter: Tensor) -> tuple[Facts, int]:
    return facts_of(parameter), parameter.data_ptr()


def _stale(cause: str) -> ConflictError:
    return ConflictError(
        f"This part is stale: its parameter {cause} after it was made. Take it again with "
        "optimgr.part(p)[index]."
    )
