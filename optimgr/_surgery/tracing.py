"""Recording the operators that only move values. It never looks at the values themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from optimgr._copying import mapped
from optimgr._native.dispatch import Arguments, Operator
from optimgr._surgery.graph import Geometry, Node, View, storage_of, views_in
from optimgr._surgery.sources import Source, Sources

_COPIES = {"clone", "_to_copy", "lift_fresh_copy"}
_PICKS = {
    *("cat", "stack", "repeat", "flip", "roll", "rot90", "where", "embedding"),
    *("index", "_unsafe_index", "index_select", "gather", "take", "masked_select"),
    *("index_put", "index_copy", "scatter", "masked_scatter", "put"),
    *("slice_scatter", "select_scatter", "diagonal_scatter"),
    *("pixel_shuffle", "pixel_unshuffle"),
    *(f"{kind}_pad{dims}d" for kind in ("reflection", "replication") for dims in (1, 2, 3)),
}
_FILLS = {
    "constant_pad_nd",
    "masked_fill",
    "index_fill",
    "tril",
    "triu",
    "diag_embed",
    "block_diag",
}
_WRITES = {"index_put_", "_index_put_impl_", "index_copy_", "scatter_", "masked_scatter_", "put_"}
_VALUES = {"self", "tensors", "other", "src", "source", "values", "weight"}  # Names of arguments.


class _Contents(NamedTuple):
    node: Node
    itemsize: int
    is_a_sources: bool


class Trace:
    """It goes by storage, since `.data`, views and `nn.Parameter` make new tensors on the same."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._contents = sources, WeakKeyDictionary[UntypedStorage, _Contents]()
        self._overwritten: set[UntypedStorage] = set()  # Those of sources.

    def is_untouched(self, tensor: Tensor) -> bool:
        """A quick way to tell that most parameters are as they were."""
        is_overwritten = self._overwritten and storage_of(tensor) in self._overwritten
        return not is_overwritten and self._sources.has_stayed(tensor)

    def view_of(self, tensor: Tensor) -> View:
        if (storage := storage_of(tensor)) is None:
            return View(None, Geometry(tensor.shape, (), 0))
        held, size = self._held_in(storage), storage.nbytes() // tensor.itemsize
        if held is None or held.itemsize != tensor.itemsize:
            return View(None, Geometry.of(tensor))
        if held.node.size != size:  # It was resized.
            self._set(tensor, Node(size, held.node))
        return View(self._contents[storage].node, Geometry.of(tensor))

    def watch(self, operator: Operator, arguments: Arguments, run: Callable[[], Any]) -> Any:
        for name in operator.written:
            written = arguments.get(name)
            for storage in map(storage_of, written if isinstance(written, list) else [written]):
                if storage is not None:
                    self._sources.before_write(storage)
        result, name = run(), operator.name
        if arguments.get("accumulate") or arguments.get("reduce"):
            return result
        if name == "copy_":
            self._copy(arguments["self"], arguments["src"])
        elif name == "_foreach_copy_":
            for target, values in zip(arguments["self"], arguments["src"], strict=True):
                self._copy(target, values)
        elif name in _COPIES:
            self._copy(result, arguments["self"])
        elif name in _WRITES:
            self._write(operator, arguments)
        elif name in _PICKS or name in _FILLS or operator.copies_a_view:
            self._pick(operator, arguments, result)
        return result

    def _held_in(self, storage: UntypedStorage) -> _Contents | None:
        if (held := self._contents.get(storage)) is None and (found := self._sources.on(storage)):
            size = storage.nbytes() // (itemsize := found[0][1])
            inside = [s for s, each in found if each == itemsize and s.geometry.is_within(size)]
            sole = inside[0] if len(inside) == 1 and inside[0].geometry.fills(size) else None
            root = Node(size, sources=inside, sole=sole)
            held = self._contents[storage] = _Contents(root, itemsize, True)
        return held

    def _copy(self, target: Tensor, values: Any) -> None:
        if storage_of(target) is None or not isinstance(values, Tensor):
            return
        held = None if (storage := storage_of(values)) is None else self._held_in(storage)
        if held is not None and _are_laid_out_alike(target, values):
            # A storage copies itself as bytes, whatever it holds.
            if values.itemsize in (held.itemsize, target.itemsize):
                self._set(target, held.node, held.itemsize * target.itemsize // values.itemsize)
            return
        view = self.view_of(values)
        if view.node is not None or self._is_overwritten(target, view):
            self._record(target, None, {"src": view}, sole=view.node.sole if view.node else None)

    def _write(self, operator: Operator, arguments: Arguments) -> None:
        others = {name: value for name, value in arguments.items() if name != "self"}
        if storage_of(target := arguments["self"]) is None:
            return
        views = list(views_in(given := self._with_views(others)))
        if any(view.node is not None or self._is_overwritten(target, view) for view in views):
            self._record(target, operator.overloads, given, in_place=True)

    def _pick(self, operator: Operator, arguments: Arguments, result: Any) -> None:
        if storage_of(result) is None:
            return
        given = self._with_views({k: v for k, v in arguments.items() if k not in operator.written})
        if nodes := [view.node for view in views_in(given)]:
            soles = {node.sole if node else None for node in nodes}
            is_mixed = len(soles) > 1 or operator.name in _FILLS or "value" in given
            if any(nodes) or self._is_overwritten(result, View(None, Geometry.of(result))):
                self._record(
                    result, operator.overloads, given, sole=None if is_mixed else soles.pop()
                )

    def _is_overwritten(self, target: Tensor, values: View) -> bool:
        """Whether new values end what a copy had. Anything else is an edit, which keeps state."""
        held = self._held_in(target.untyped_storage())
        return held is not None and not held.is_a_sources and values.geometry.shape.numel() > 1

    def _with_views(self, arguments: Arguments) -> Arguments:
        def convert(name: str, value: Any) -> Any:
            if name == "value":
                return 0  # What a number fills is fresh.
            return self.view_of(value) if name in _VALUES and isinstance(value, Tensor) else value

        return mapped(convert, arguments)  # type: ignore[no-any-return]

    def _record(
        self,
        tensor: Tensor,
        operator: Callable[..., Any] | None,
        arguments: Arguments,
        *,
        in_place: bool = False,
        sole: Source | None = None,
    ) -> None:
        view, size = self.view_of(tensor), tensor.untyped_storage().nbytes() // tensor.itemsize
        is_whole = not in_place and view.geometry.fills(size)
        # The caller may go on to change an index.
        kept = mapped(lambda _, v: v.clone() if isinstance(v, Tensor) else v, arguments)
        base, sole = (None, sole) if is_whole else (view.node, None)
        self._set(tensor, Node(size, base, [], view.geometry, operator, kept, in_place, sole))

    def _set(self, tensor: Tensor, node: Node, itemsize: int = 0) -> None:
        before = self._held_in(storage := tensor.untyped_storage())
        if is_a_sources := before is not None and before.is_a_sources:
            self._overwritten.add(storage)
        self._contents[storage] = _Contents(node, itemsize or tensor.itemsize, is_a_sources)


def _are_laid_out_alike(*tensors: Tensor) -> bool:
    """Whether each fills its storage, in the same order."""
    first, second = map(Geometry.of, tensors)
    sizes = {each.untyped_storage().nbytes() // each.itemsize for each in tensors}
    is_whole = len(sizes) == 1 and first.fills(sizes.pop()) and not second.offset
    return is_whole and first.has_order_of(second)
