"""Giving a newly built model the shapes that a run had grown or pruned it to."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from optimgr._edit import Edit, refit, resize_in_place
from optimgr._errors import ConflictError, InvalidTypeError, InvalidValueError
from optimgr._kernels.layout import PLAIN_TYPES, memory_format_of
from optimgr._native.modules import own_parameters
from optimgr._state import StateStore, catch_up, stores_in_use
from optimgr._table import keyed, model as tree, rewriting


def match_shapes(model: nn.Module, model_state_dict: Mapping[str, Any]) -> None:
    """Resize a model's parameters and buffers so that weights saved after `grow` or `prune` load.

    Each stays the same object, so an optimizer or manager may be built before or after, and tied
    weights stay tied. One that is resized loses its gradient and its state under any manager, and
    holds zeros until the weights are loaded. Size attributes of `Linear`, `Embedding`, convolution
    and normalisation layers follow. Prefixes that wrappers add to names are ignored.
    """
    if not (isinstance(model, nn.Module) and isinstance(model_state_dict, Mapping)):
        raise InvalidTypeError(
            "match_shapes takes an nn.Module and its saved state dict, not "
            f"{type(model).__name__} and {type(model_state_dict).__name__}."
        )
    tensors: dict[str, Tensor] = {}
    owners: dict[Tensor, list[nn.Module]] = defaultdict(list)
    for path, module in tree.modules(model):
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for name, tensor in chain(own_parameters(module).items(), buffers):
            if tensor is not None:
                tensors[tree.join(path, name)] = tensor
                owners[tensor].append(module)
        for weight in rewriting.standing_for(module, "weight"):
            owners[weight].append(module)

    shapes = _new_shapes(tensors, model_state_dict)
    for weight in keyed.of(list(shapes)):  # It resizes itself, together with its ids.
        del shapes[weight]
    if shapes and any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise ConflictError(
            "DistributedDataParallel has fixed the sizes of this model's parameters. Call "
            "match_shapes before wrapping the model."
        )
    with torch.inference_mode(False):
        blanks = {tensor: _blank(tensor, shape) for tensor, shape in shapes.items()}
    for tensor, blank in blanks.items():
        resize_in_place(tensor, blank)
    for module in {module for tensor in shapes for module in owners[tensor]}:
        refit(module)
    for store in stores_in_use():
        if not store.guard.barred and any(map(store.table.slot_of, shapes)):
            store.guard.run(True, _restart, store, list(shapes))


def _restart(store: StateStore, tensors: list[Tensor]) -> None:
    catch_up(store.table, store, settling=False)
    Edit(store).run(Edit.restart_reshaped, filter(None, map(store.table.slot_of, tensors)))
    store.backends.outdate_graph("match_shapes")


def _new_shapes(tensors: dict[str, Tensor], saved: Mapping[str, Any]) -> dict[Tensor, torch.Size]:
    found: dict[Tensor, tuple[str, torch.Size]] = {}
    for key, value in saved.items():
        name = next((each for each in tree.spellings(str(key)) if each in tensors), None)
        if name is not None and isinstance(value, Tensor):
            first, shape = found.setdefault(tensors[name], (name, value.shape))
            if shape != value.shape:
                raise InvalidValueError(
                    f"{first!r} and {name!r} are tied, but were saved with shapes {tuple(shape)} "
                    f"and {tuple(value.shape)}. Build the model as it was when saved."
                )
    if saved and tensors and not found:
        raise InvalidValueError(
            f"None of the keys {list(islice(saved, 5))} names a tensor of the model. Pass what "
            "model.state_dict() returned."
        )
    shapes = {}
    for tensor, (name, shape) in found.items():
        if nn.parameter.is_lazy(tensor) or tensor.shape == shape:
            continue
        if tensor.ndim != len(shape) or type(tensor) not in PLAIN_TYPES:
            raise InvalidValueError(
                f"Cannot resize {name!r}, a {type(tensor).__name__} of shape "
                f"{tuple(tensor.shape)}, to {tuple(shape)}. Only the sizes of plain, unsharded "
                "tensors can change, and not their number of dimensions."
            )
        shapes[tensor] = shape
    return shapes


def _blank(tensor: Tensor, shape: torch.Size) -> Tensor:
    order = memory_format_of(tensor)
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=order).zero_()
