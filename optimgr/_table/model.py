"""Reading a model's tree by the names that its author gave it, without wrappers' prefixes."""

from collections.abc import Iterator
from itertools import chain

from torch import Tensor, nn

from optimgr._native.modules import WRAPPED_UNDER, children, own_parameters, peel


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def spellings(name: str) -> Iterator[str]:
    """`name`, then what it may have been before wrappers added to it."""
    yield name
    name = ".".join(step for step in name.split(".") if step not in WRAPPED_UNDER)
    yield name
    while name.startswith("module."):
        yield (name := name.removeprefix("module."))


def modules(
    root: nn.Module | None, path: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """Every module under every one of its paths, in the order of declaration."""
    if root is not None and id(root := peel(root)) not in above:  # One may refer to its parent.
        yield path, root
        for name, child in children(root).items():
            yield from modules(child, join(path, name), (*above, id(root)))


def parameters(root: nn.Module | None, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Every parameter under every one of its names."""
    for prefix, module in modules(root, path):
        for name, tensor in own_parameters(module).items():
            if tensor is not None:
                yield join(prefix, name), tensor


def all_parameters(root: nn.Module | None) -> dict[str, Tensor]:
    """What `parameters` yields, for a caller that wants all, and faster."""
    found: dict[str, Tensor] = {}
    if root is not None:
        _collect(root, "", found, set())
    return found


def _collect(module: nn.Module, prefix: str, found: dict[str, Tensor], above: set[int]) -> None:
    if (is_parent := bool(children(module))) and id(module := peel(module)) in above:
        return
    for name, tensor in own_parameters(module).items():
        if tensor is not None:
            found[prefix + name] = tensor
    if is_parent:
        above.add(id(module))
        for name, child in children(module).items():
            if child is not None:
                _collect(child, f"{prefix}{name}.", found, above)
        above.remove(id(module))


def buffers(root: nn.Module | None) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in modules(root):
        for name, tensor in module.named_buffers(recurse=False):
            yield join(prefix, name), tensor


def parents_within(root: nn.Module | None) -> dict[nn.Module, nn.Module]:
    pairs = ((child, up) for _, up in modules(root) for child in children(up).values())
    return {peel(child): up for child, up in pairs if child is not None}


def direct_parameters(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in own_parameters(module).values() if tensor is not None]


def look_up(root: nn.Module, path: str) -> nn.Module | Tensor | None:
    """What stands at `path`, in time that does not depend on the model's size."""
    (*steps, last), module = path.split("."), peel(root)
    for step in steps:
        if (child := children(module).get(step)) is None:
            return None
        module = peel(child)
    if (child := children(module).get(last)) is not None:
        return peel(child)
    return own_parameters(module).get(last)


def newest_first(root: nn.Module, limit: int) -> Iterator[tuple[str, Tensor]]:
    """Parameters in reverse order of declaration, from at most `limit` entries of the tree."""

    def entries(path: str, module: nn.Module) -> Iterator[tuple[str, object]]:
        tables = own_parameters(module).items(), children(module).items()
        return ((join(path, name), item) for name, item in chain(*map(reversed, tables)))

    stack = [entries("", peel(root))]
    while stack and (limit := limit - 1) >= 0:
        path, item = next(stack[-1], ("", ...))
        if item is ...:
            del stack[-1]
            limit += 1
        elif isinstance(item, nn.Module):
            stack.append(entries(path, peel(item)))
        elif isinstance(item, Tensor):
            yield path, item
