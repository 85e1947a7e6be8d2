"""A gradient that holds only some regions, and passes for an ordinary one in `p.grad`.

It has to sit there: GradScaler, clipping and `zero_grad` would silently miss it anywhere else.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import attrs
import torch
from torch import Tensor

from optimgr._errors import ConflictError
from optimgr._kernels.devices import assert_within
from optimgr._native.tensors import never_compiled, sparse_entries, without_memory
from optimgr._regions.geometry import Cells, Piece, Region, Window
from optimgr._regions.merging import merged, thinned

aten = torch.ops.aten

UNSHARED = "_optimgr_unshared"  # On a gradient: its terms for ids that have no row yet.
_FEW = 64
_LINEAR = ("mul", "div", "neg", "amp_foreach_non_finite_check_and_unscale")
_OF_STEPS = ("add", "_foreach_add", "_foreach_neg")


@attrs.define
class _Sum:
    """Shared by a gradient and its aliases. Pieces are merged on demand, not as they come."""

    pieces: list[Piece]
    is_merged: bool
    most: int = _FEW  # How many pieces may wait to be merged.


class RegionGradient(Tensor):
    """The gradient of parts of a parameter: it has its shape, but no memory of that size."""

    _sum: _Sum

    @classmethod
    def of(
        cls, like: Tensor, pieces: Iterable[Piece], *, is_merged: bool = True
    ) -> "RegionGradient":
        """For a parameter `like`, from pieces that nobody changes."""
        return _holding(_Sum(list(pieces), is_merged), like, like.stride(), like.dtype, like.device)

    @property
    def pieces(self) -> list[Piece]:
        """Each element is in at most one."""
        total = self._sum
        if not total.is_merged:
            total.pieces, total.is_merged = merged(total.pieces), True
        return list(total.pieces)

    @property
    def terms(self) -> list[Piece]:
        """As they came. Their sum is the gradient."""
        return list(self._sum.pieces)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Users clip this way, and `model.to(...)` converts this way."""
        if not isinstance(other, RegionGradient):
            raise _unsupported("assigning an ordinary tensor to its data")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._sum = other._sum

    def accumulate(self, pieces: list[Piece]) -> None:
        """They may overlap, and repeat cells."""
        total = self._sum
        total.pieces += pieces
        total.is_merged = len(total.pieces) == 1 and isinstance(total.pieces[0].region, Window)
        if len(total.pieces) > total.most:
            total.pieces = thinned(total.pieces)
            total.most = 2 * len(total.pieces) + _FEW

    def to_dense(self, *_: Any, **__: Any) -> Tensor:
        """An ordinary tensor, with zeros outside the regions."""
        return cast(Tensor, _Densify.apply(self))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        held = sum(piece.values.numel() for piece in self.pieces)
        return f"RegionGradient({held} values of shape {tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        like = torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)
        return _rebuilt, (like, self.stride(), self.pieces)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = _HANDLERS.get(name := op.overloadpacket.__name__)
        result = NotImplemented if handler is None else handler(op, *args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        # A write would be lost, also through a view. The rest would let an unmanaged step pass.
        if op.is_view or name.endswith("_") or "out" in (kwargs or ()) or name in _OF_STEPS:
            raise _unsupported(f"{name} like this")
        return op(*_densely(args), **{key: _densely(v) for key, v in (kwargs or {}).items()})


def _holding(
    total: _Sum, like: Tensor, strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> RegionGradient:
    made: RegionGradient = without_memory(
        RegionGradient, like.shape, strides, dtype=dtype, device=device
    )
    made._sum = total
    return made


class _Densify(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, gradient: RegionGradient) -> Any:
        return _densely(gradient)

    @staticmethod
    def backward(_: Any, outer: Tensor) -> Tensor:
        return outer


class Spread(torch.autograd.Function):
    """The gradient of a region as one of its parameter, where `create_graph` needs its history."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, region: Region, like: Tensor) -> Tensor:
        ctx.region = region
        return RegionGradient.of(like, merged([Piece(region, values.detach().clone())]))

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return ctx.region.read(outer.to_dense()), None, None


def _densely(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_densely, value))
    if not isinstance(value, RegionGradient):
        return value
    dense = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    for piece in pieces_of(value, eager=True):
        if dense.is_cpu:
            piece.region.write(dense, piece.values)
        else:
            piece.add_to(dense)
    return dense


def pieces_of(gradient: Tensor, *, eager: bool = False) -> list[Piece]:
    """Any gradient as pieces, `merged`. A dense one is shared, not copied."""
    if isinstance(gradient, RegionGradient):
        may_wait = not eager or gradient.is_cpu or gradient._sum.is_merged
        return gradient.pieces if may_wait else merged(gradient.terms, eager=True)
    if not gradient.is_sparse:
        return [Piece(Window.whole(gradient.shape), gradient.detach().to_dense())]
    if has_stray_index(gradient):
        shape = tuple(gradient.shape)
        raise ConflictError(f"A sparse gradient has an index outside its shape, {shape}.")
    if not gradient.sparse_dim():
        return pieces_of(gradient.to_dense())
    return merged([sparse_piece(gradient)], eager=eager)


def has_stray_index(gradient: Tensor) -> bool:
    """Whether a sparse one reaches outside its shape. torch does not check when it builds one.

    On CUDA the answer is no, and an assertion there fails if that was wrong.
    """
    if not (indices := sparse_entries(gradient)[0]).numel():
        return False
    if indices.is_cuda:
        for along, size in zip(indices, gradient.shape, strict=False):
            assert_within(along, size)
        return False
    bounds = zip(map(torch.aminmax, indices), gradient.shape, strict=False)
    return any(int(low) < 0 or int(high) >= size for (low, high), size in bounds)


def sparse_piece(gradient: Tensor) -> Piece:
    """Of one with sparse dimensions. Its cells may repeat, and nobody has checked their bounds."""
    (indices, values), shape = sparse_entries(gradient), gradient.shape
    flat, depth = indices[0], indices.shape[0]
    for dim in range(1, depth):
        flat = flat * shape[dim] + indices[dim]
    return Piece(Cells(shape, depth, flat), values)


def as_sparse(pieces: list[Piece], like: Tensor) -> Tensor:
    """The inverse of `pieces_of` for a sparse gradient, which has at most one."""
    if not pieces:
        return torch.zeros_like(like, layout=torch.sparse_coo)
    cells, values = pieces[0].as_cells(pieces[0].region.depth)
    indices = torch.stack(cells.coordinates())
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def _unsupported(what: str) -> ConflictError:
    return ConflictError(
        "This gradient comes from optimgr.part or a KeyedEmbedding and holds only regions, so it "
        f"does not support {what}. Step its parameter with an OptimizerManager, or look at a copy "
        "from to_dense()."
    )


def _rebuilt(like: Tensor, strides: tuple[int, ...], pieces: list[Piece]) -> RegionGradient:
    return _holding(_Sum(pieces, is_merged=True), like, strides, like.dtype, like.device)


def _copy(_: Any, gradient: RegionGradient, **options: Any) -> RegionGradient:
    device, dtype = options.get("device") or gradient.device, options.get("dtype") or gradient.dtype
    pieces = list(gradient._sum.pieces)
    if (device, dtype) != (gradient.device, gradient.dtype):
        regions = (r.cells(r.depth, device) if isinstance(r, Cells) else r for r, _ in pieces)
        pieces = list(map(Piece, regions, (values.to(device, dtype) for _, values in pieces)))
    total = attrs.evolve(gradient._sum, pieces=pieces)
    return _holding(total, gradient, gradient.stride(), dtype, device)


def _blank(_: Any, gradient: RegionGradient, shape: Any, strides: Any, **__: Any) -> Any:
    """Autograd copies a gradient by making a blank one and assigning to it."""
    if tuple(shape) != gradient.shape:
        return NotImplemented
    return _holding(_Sum([], True), gradient, strides, gradient.dtype, gradient.device)


def _assign(_: Any, target: Any, source: Any, *__: Any) -> Any:
    if not (type(target) is type(source) is RegionGradient and target.shape == source.shape):
        return NotImplemented
    target._sum.pieces, target._sum.is_merged = source.terms, source._sum.is_merged
    return target


def _add(op: Any, first: Tensor, second: Tensor, *, alpha: Any = 1) -> Any:
    """Accumulation only. With any other `alpha` this is some optimizer's update."""
    if alpha != 1:
        return NotImplemented
    if not isinstance(second, Tensor) or first.shape != second.shape:
        return op(*_densely((first, second))) if op.overloadpacket is aten.add else NotImplemented
    if op.overloadpacket is aten.add:
        if first.is_sparse or is_dense(second):
            first, second = second, first
        first = first.clone()
    if isinstance(first, RegionGradient):
        first.accumulate(_terms_of(second))
    else:
        for piece in pieces_of(second, eager=True):
            piece.add_to(first)
    return first


def _terms_of(gradient: Tensor) -> list[Piece]:
    if isinstance(gradient, RegionGradient):
        return gradient.terms
    return pieces_of(gradient if gradient.is_sparse else gradient.clone(), eager=True)


def is_dense(gradient: Tensor) -> bool:
    return not (isinstance(gradient, RegionGradient) or gradient.is_sparse)


def _are_numbers(operands: Sequence[Any]) -> bool:
    sizes = (x.numel() if isinstance(x, Tensor) else 1 for x in operands)
    return not any(isinstance(x, list | RegionGradient) for x in operands) and set(sizes) <= {1}


def _pieces_for(op: Any, gradient: RegionGradient, **options: Any) -> list[Piece]:
    """Scaling needs no merging, for which the host would wait on a device."""
    is_linear = op.overloadpacket.__name__.removeprefix("_foreach").strip("_") in _LINEAR
    is_linear &= not options.get("rounding_mode")
    return gradient.terms if is_linear and not gradient.is_cpu else gradient.pieces


def _own_values(op: Any, gradient: Tensor) -> list[Tensor]:
    """Tensors for `op` to change in place, so as to change `gradient`."""
    if not isinstance(gradient, RegionGradient):
        return [gradient]
    gradient._sum.pieces = [Piece(r, values.clone()) for r, values in _pieces_for(op, gradient)]
    return [piece.values for piece in gradient._sum.pieces]


def _change(op: Any, gradient: Tensor, *operands: Any, **options: Any) -> Any:
    return _assign(op, gradient, _changed(op, gradient, *operands, copy=True, **options))


def _change_each(op: Any, gradients: list[Tensor], *operands: Any) -> Any:
    if not _are_numbers(operands):
        return NotImplemented
    if values := [each for gradient in gradients for each in _own_values(op, gradient)]:
        op(values, *operands)
    return None


def _changed(op: Any, gradient: Tensor, *operands: Any, copy: bool = False, **options: Any) -> Any:
    """An operation that leaves zeros as they are leaves the regions too."""
    if op.overloadpacket is aten.mul and not isinstance(gradient, RegionGradient):
        gradient, operands = operands[0], (gradient,)
    shapes = [each.shape for each in operands if isinstance(each, Tensor)]
    fits = torch.broadcast_shapes(gradient.shape, *shapes) == gradient.shape
    if not (isinstance(gradient, RegionGradient) and fits) or "out" in options:
        return NotImplemented
    whole, pieces = _densely(operands), []
    for region, values in _pieces_for(op, gradient, **options):
        parts = [x if _are_numbers([x]) else region.read(x.expand(gradient.shape)) for x in whole]
        pieces.append(Piece(region, op(values.clone() if copy else values, *parts, **options)))
    return RegionGradient.of(gradient, pieces, is_merged=gradient._sum.is_merged)


def _empty(_: Any, gradients: Tensor | list[Tensor]) -> Tensor | None:
    for gradient in gradients if isinstance(gradients, list) else [gradients]:
        if isinstance(gradient, RegionGradient):
            gradient._sum.pieces = []
            vars(gradient).pop(UNSHARED, None)
        else:
            gradient.zero_()
    return None if isinstance(gradients, list) else gradients


def _norm(_: Any, gradient: Tensor, order: Any = 2, dim: Any = None, *rest: Any, **kw: Any) -> Any:
    if not isinstance(gradient, RegionGradient):
        return torch.linalg.vector_norm(gradient, order, **kw)
    if dim or any(rest):
        return NotImplemented
    eager = order is None or order >= 0  # Zeros count only in a norm of negative order.
    values = [piece.values.flatten() for piece in pieces_of(gradient, eager=eager)]
    nothing = torch.zeros(1, dtype=gradient.dtype, device=gradient.device)
    joined = values[0] if len(values) == 1 else torch.cat(values or [nothing])
    return torch.linalg.vector_norm(joined, 2 if order is None else order, **kw)


def _norm_each(op: Any, gradients: list[Tensor], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    return [_norm(op, gradient, order, dtype=dtype) for gradient in gradients]


_SUPPORTED: dict[str, Callable[..., Any]] = {
    "detach alias": lambda _, g: _holding(g._sum, g, g.stride(), g.dtype, g.device),
    "clone _to_copy": _copy,
    "new_empty_strided": _blank,
    "copy_": _assign,
    "add add_": _add,
    "mul div clamp clamp_min clamp_max neg sign sgn nan_to_num": _changed,
    "mul_ div_ clamp_ clamp_min_ clamp_max_ neg_ sign_ nan_to_num_": _change,
    "_foreach_mul_ _foreach_div_ _foreach_clamp_min_ _foreach_clamp_max_": _change_each,
    "_amp_foreach_non_finite_check_and_unscale_": _change_each,
    "masked_fill_": lambda op, g, mask, fill: NotImplemented if fill else _change(op, g, mask, 0),
    "zero_ _foreach_zero_": _empty,
    "linalg_vector_norm norm": _norm,
    "_foreach_norm": _norm_each,
}
_HANDLERS = {op: run for ops, run in _SUPPORTED.items() for op in ops.split()}
