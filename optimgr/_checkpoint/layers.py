"""What a checkpoint says of layers: which are held, and what resizing did beside shapes."""

from typing import TYPE_CHECKING, Any

from torch import nn

from optimgr._checkpoint.metadata import Metadata
from optimgr._edit import Edit
from optimgr._edit.layers import REGROUPED
from optimgr._table import ParamTable, model as tree

if TYPE_CHECKING:
    from optimgr._checkpoint.fitting import Fit


def held_by_name(table: ParamTable) -> dict[str, nn.Module]:
    """A layer outside the model has no path, so it goes by its class and the order of freezing."""
    held, paths = table.holds.layers(), dict[nn.Module, str]()
    for path, module in tree.modules(table.model if held else None):
        paths.setdefault(module, path)
    outside = [layer for layer in held if layer not in paths]
    paths |= {layer: f"<{type(layer).__name__} {i}>" for i, layer in enumerate(outside)}
    return {paths[layer]: layer for layer in held}


def find(table: ParamTable, names: list[str]) -> dict[str, tuple[nn.Module, nn.Module | None]]:
    """Those of the named layers that there are, each with its parent."""
    if not names:
        return {}
    parents, modules = table.holds.layers(), dict(tree.modules(table.model))
    known = {name: (layer, parents[layer]) for name, layer in held_by_name(table).items()}
    for name in names:
        if (path := next((p for p in tree.spellings(name) if p in modules), None)) is not None:
            known[name] = modules[path], modules[path.rpartition(".")[0]] if path else None
    return {name: known[name] for name in names if name in known}


def describe(model: nn.Module | None) -> dict[str, Any]:
    rows, groups = {}, {}
    for path, layer in tree.modules(model):
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            rows[path] = layer.padding_idx
        elif isinstance(layer, nn.GroupNorm) and REGROUPED in vars(layer):
            groups[path] = layer.num_groups
    return {"padding_rows": rows, "norm_groups": groups}


def restore_sizes(edit: Edit, metadata: Metadata, fit: "Fit") -> None:
    loaded, rows, groups = set(fit.loaded.values()), metadata.padding_rows, metadata.norm_groups
    for path, layer in tree.modules(edit.table.model if rows or groups else None):
        if (path in rows or path in groups) and loaded.intersection(tree.direct_parameters(layer)):
            if path in rows and isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                edit.then(setattr, layer, "padding_idx", rows[path])
            elif path in groups and isinstance(layer, nn.GroupNorm):
                edit.then(vars(layer).setdefault, REGROUPED, layer.num_groups)
                edit.then(setattr, layer, "num_groups", groups[path])


def restore_holds(edit: Edit, fits: "list[Fit]") -> None:
    """Layers whose parameters the checkpoint does not know stay as they are."""
    wanted, pairs = (
        dict(item for fit in fits for item in fit.held),
        zip(edit.tables, fits, strict=True),
    )
    strangers = {tensor for table, fit in pairs for tensor in table.tensors_at(fit.missing)}
    spare = (item for item in edit.table.holds.layers().items() if item[0] not in wanted)
    edit.hold({k: v for k, v in spare if strangers.isdisjoint(tree.direct_parameters(k))}, False)
    edit.hold(wanted)
