"""Keeping a layer true to its resized weight: sizes, statistics, masks and the like."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from optimgr._errors import warn
from optimgr._native.modules import NormLayer, children
from optimgr._state import Splice, Swap
from optimgr._table import rewriting

_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
_FRESH_STATISTICS = {"running_mean": 0.0, "running_var": 1.0}
REGROUPED = "_optimgr_regrouped"  # How many groups a GroupNorm had, and takes again when it can.

_SPECTRAL = {"_u": True, "_v": False}  # By a vector's name, whether it goes with the outputs.


def _shape_of_weight(module: nn.Module) -> tuple[int, ...]:
    """Without computing it, where a parametrization would."""
    if not (parts := rewriting.standing_for(module, "weight")):
        weight = getattr(module, "weight", None)
        if weight is None and isinstance(module, NormLayer):
            weight = module.running_mean
        parts = [weight] if isinstance(weight, Tensor) else []
    with suppress(RuntimeError):  # They may be factors.
        return tuple(torch.broadcast_shapes(*(part.shape for part in parts)))
    return ()


def refit(module: nn.Module) -> None:
    """Set the size attributes of one of torch's layers from the shape that its weight has now."""
    if not (shape := _shape_of_weight(module)):
        return
    if isinstance(module, nn.Linear) and len(shape) == 2:
        module.out_features, module.in_features = shape
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and len(shape) == 2:
        module.num_embeddings, module.embedding_dim = shape
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | _TRANSPOSED) and len(shape) > 2:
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


def spliced_aids(
    layer: nn.Module, name: str, tensor: Tensor, splice: Splice
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """What a rewriting of the parameter `name` keeps beside `tensor`, with its new values.

    That is a mask, or a spectral norm's vectors. Anything else of the old size gets None.
    """
    if (around := rewriting.parametrization(layer, name)) is not None:
        aids = [
            pair for step in around.children() for pair in step.state_dict(keep_vars=True).items()
        ]
    else:
        own = layer.named_buffers(recurse=False)
        aids = [(key.removeprefix(name), held) for key, held in own if key.startswith(f"{name}_")]
    for key, aid in aids:
        if key in _SPECTRAL and aid.ndim == 1:
            if (values := _spliced_vector(layer, aid, _SPECTRAL[key], tensor, splice)) is not None:
                yield aid, values
        elif key.endswith("mask") and aid.shape == tensor.shape:
            yield aid, splice.apply(aid, 1)
        elif around is not None and splice.size in aid.shape:
            yield aid, None


def _spliced_vector(
    layer: nn.Module, vector: Tensor, of_outputs: bool, weight: Tensor, splice: Splice
) -> Tensor | None:
    """New entries are zero, until the next power iteration."""
    outputs = int(isinstance(layer, _TRANSPOSED))
    sizes = [size if (dim == outputs) == of_outputs else 1 for dim, size in enumerate(weight.shape)]
    if (splice.dim == outputs) != of_outputs or math.prod(sizes) != len(vector):
        return None
    return splice.apply(vector.view(sizes), 0).flatten()


def rewritten_in(layer: nn.Module, among: Collection[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Those of the tensors that stand for one of its parameters, each with that one's name."""
    computed = (name for name, held in vars(layer).items() if isinstance(held, Tensor))
    for name in (*computed, *(children(layer).get("parametrizations") or ())):  # type: ignore[misc]
        yield from ((name, p) for p in rewriting.standing_for(layer, name) if p in among)
