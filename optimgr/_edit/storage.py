"""Giving a tensor other values or another size in place, and keeping its layer true to that."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from optimgr._errors import ConflictError, warn
from optimgr._kernels.layout import require_memory
from optimgr._native.modules import NormLayer
from optimgr._native.tensors import may_be_in_a_graph, run_own_gradient_hooks
from optimgr._regions import Piece, RegionGradient
from optimgr._regions.parts import deposit
from optimgr._state import Splice, Swap
from optimgr._table import keyed

_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
_FRESH_STATISTICS = {"running_mean": 0.0, "running_var": 1.0}
REGROUPED = "_optimgr_regrouped"  # How many groups a GroupNorm had, and takes again when it can.


def resize_in_place(tensor: Tensor, values: Tensor) -> None:
    """Make `values` the memory of `tensor`, and clear its gradient. Hooks stay.

    Assigning `.data` would leave autograd expecting the old shape while an old loss is alive.
    """
    tensor.grad = None
    with torch.inference_mode(False):
        if tensor.requires_grad and may_be_in_a_graph(tensor):
            # Graphs made so far end in this node; later ones get a new one. It would broadcast
            # the gradient of a single row over all, and misplace that of reordered rows.
            torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_outdated(tensor))
        with torch.no_grad():
            tensor.set_(values)  # type: ignore[call-overload]


def check_writable(tensor: Tensor, describe: Callable[[Tensor], str], *, resizing: bool) -> None:
    """Refuse now what torch would refuse in the middle of an edit."""
    require_memory(tensor, describe)
    cause = None
    if tensor.is_inference() and (resizing or not torch.is_inference_mode_enabled()):
        cause = "it was made in inference mode"
    elif not resizing and tensor.layout is torch.strided and tensor.numel():
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        cause = "it is expanded" if any(size > 1 and not step for size, step in pairs) else None
    if cause:
        raise ConflictError(f"Cannot write to {describe(tensor)}: {cause}. Use a clone of it.")


def _outdated(tensor: Tensor) -> Callable[[Any], Any]:
    """Only a keyed table knows where the rows of an earlier look-up are now."""
    held = weakref.ref(tensor) if keyed.of([tensor]) else lambda: None

    def deliver(gradients: tuple[Tensor | None]) -> tuple[None]:
        (gradient,), weight = gradients, held()
        if weight is None or not isinstance(gradient, RegionGradient | None):
            raise ConflictError(
                "This loss was computed before one of its parameters was resized. Call backward() "
                "before grow(), prune() or a look-up of new ids, or compute the loss again."
            )
        for region, values in gradient.terms if gradient is not None else ():
            deposit(weight, Piece(attrs.evolve(region, shape=weight.shape), values))
        run_own_gradient_hooks(weight)
        return (None,)

    return deliver


def refit(module: nn.Module) -> None:
    """Set the size attributes of one of torch's layers from the shape that its weight has now."""
    weight = getattr(module, "weight", None)
    if weight is None and isinstance(module, NormLayer):
        weight = module.running_mean
    if not isinstance(weight, Tensor):
        return
    shape = tuple(weight.shape)
    if isinstance(module, nn.Linear) and len(shape) == 2:
        module.out_features, module.in_features = shape
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.num_embeddings, module.embedding_dim = shape
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | _TRANSPOSED):
        if 1 < module.groups == module.in_channels == module.out_channels and shape[1] == 1:
            module.groups = shape[0]  # Depthwise: one group for each channel.
        if shape[0] % max(module.groups, 1):
            warn(
                f"A {type(module).__name__} now has {shape[0]} filters, which do not divide into "
                f"its {module.groups} groups, so it cannot run. Keep as many in each group."
            )
        sizes = shape[0], shape[1] * module.groups
        module.in_channels, module.out_channels = sizes if module.transposed else sizes[::-1]
        module.kernel_size = shape[2:]
    elif isinstance(module, NormLayer):
        module.num_features = shape[0]
    elif isinstance(module, nn.PReLU):
        module.num_parameters = shape[0]
    elif isinstance(module, nn.GroupNorm):
        before, channels = vars(module).get(REGROUPED, module.num_groups), shape[0]
        if math.gcd(before, module.num_channels) != module.num_groups:  # Not our doing.
            before = module.num_groups
        module.num_channels = channels
        if (groups := math.gcd(before, channels)) != module.num_groups:
            vars(module).update({"num_groups": groups, REGROUPED: before})
        if groups != before:
            warn(
                f"A GroupNorm now has {channels} channels, which do not divide into its {before} "
                f"groups, so it takes {module.num_groups}. That changes what it computes. To avoid "
                "it, keep as many channels in each group."
            )
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        module.normalized_shape = shape


def spliced_statistics(module: nn.Module, splice: Splice | Swap) -> list[tuple[Tensor, Tensor]]:
    """Each running statistic of a layer whose weight is being resized, with its new values."""
    return [
        (buffer, splice.as_splice().apply(buffer, fresh, inherit=True))
        for name, fresh in _FRESH_STATISTICS.items()
        if isinstance(module, NormLayer) and (buffer := getattr(module, name)) is not None
        if len(buffer) == splice.size
    ]


def move_padding(module: nn.Module, splice: Splice | Swap) -> None:
    """An embedding's padding row keeps its role at its new position, unless it was pruned."""
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag) or module.padding_idx is None:
        return
    if splice.dim == 0 and (kept := splice.as_splice().kept) is not None:
        positions = (kept == module.padding_idx).nonzero()
        module.padding_idx = int(positions[0]) if len(positions) else None
