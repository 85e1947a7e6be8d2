"""What a checkpoint says of layers: which are held, and where pruning left padding rows."""

from collections.abc import Container, Iterator, Mapping

from torch import nn

from optimgr._operations.core import Core
from optimgr._registry import model as tree


def held_by_name(core: Core) -> dict[str, nn.Module]:
    """A layer outside the model has no path, so it goes by its class and the order of freezing."""
    paths: dict[nn.Module, str] = {}
    if core.holds and core.model is not None:
        for path, module in tree.modules(core.model):
            paths.setdefault(module, path)
    held = [layer for layer, _ in core.holds.items()]
    outside = [layer for layer in held if layer not in paths]
    paths |= {layer: f"<{type(layer).__name__} {i}>" for i, layer in enumerate(outside)}
    return {paths[layer]: layer for layer in held}


def find(core: Core, names: list[str]) -> dict[str, tuple[nn.Module, nn.Module | None]]:
    """Those of the named layers that there are, each with its parent."""
    if not names:
        return {}
    parents = dict(core.holds.items())
    known = {name: (layer, parents[layer]) for name, layer in held_by_name(core).items()}
    modules = {} if core.model is None else dict(tree.modules(core.model))
    for path in modules.keys() & names:
        known[path] = modules[path], modules[path.rpartition(".")[0]] if path else None
    return {name: known[name] for name in names if name in known}


def padding_rows(core: Core) -> dict[str, int | None]:
    return {path: layer.padding_idx for path, layer in _embeddings(core)}


def restore_padding(core: Core, rows: Mapping[str, int | None], loaded: Container[int]) -> None:
    """For the embeddings whose weight has one of the ids in `loaded`."""
    for path, layer in _embeddings(core) if rows else ():
        if path in rows and any(id(tensor) in loaded for tensor in tree.direct_parameters(layer)):
            layer.padding_idx = rows[path]


def _embeddings(core: Core) -> Iterator[tuple[str, nn.Embedding | nn.EmbeddingBag]]:
    for path, layer in () if core.model is None else tree.modules(core.model):
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            yield path, layer
