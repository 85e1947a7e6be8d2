"""Doing to other values what a block did to those of the parameters."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimgr._copying import mapped
from optimgr._kernels.layout import is_raw
from optimgr._native.pages import on_huge_pages
from optimgr._surgery.graph import Geometry, Node, View
from optimgr._surgery.sources import Source

ValuesOf = Callable[[Source], Tensor | None]  # They broadcast to the source. None stands for 0.
# The usual ones write to huge pages, since faults on small ones take longer than the copying.
_INTO_OUT = {torch.ops.aten.index_select, torch.ops.aten.cat}


class Replay:
    """Each node is one flat buffer, which goes, or is reused, after the last node that reads it."""

    def __init__(self, values_of: ValuesOf, dtype: torch.dtype, device: torch.device) -> None:
        self._values_of, self._dtype, self._device = values_of, dtype, device
        self._buffers: dict[Node, Tensor] = {}
        self._borrowed: set[Node] = set()  # Their buffers are the caller's own values.

    def run(self, history: list[Node], geometry: Geometry) -> Tensor:
        """What lies at `geometry` in the last node, in memory of its own. What is fresh is 0."""
        readers = Counter(each for node in history for each in set(node.inputs()))
        for node in history:
            readers.subtract(inputs := set(node.inputs()))
            self._buffers[node] = self._build(node, may_reuse=not readers[node.base])  # type: ignore[index]
            for each in inputs:
                if not readers[each]:
                    del self._buffers[each]
        result = geometry.within(self._buffers.pop(last := history[-1]))
        if last not in self._borrowed and geometry.fills(last.size):
            return result.detach()
        return on_huge_pages(torch.empty_like(result)).copy_(result)

    def _build(self, node: Node, *, may_reuse: bool) -> Tensor:
        if node.sources:
            return self._of_sources(node)
        arguments = mapped(lambda _, value: self._argument(value, node), node.arguments)
        if (target := node.target) is None:
            return self._start(node, may_reuse)
        if node.operator is None:
            (values,) = arguments.values()
        elif node.in_place:
            node.operator(target.within(buffer := self._start(node, may_reuse)), **arguments)
            return buffer
        elif node.operator in _INTO_OUT and node.base is None and target.fills(node.size):
            node.operator(**arguments, out=target.within(buffer := self._empty(node)))
            return buffer
        elif self._is_whole(values := node.operator(**arguments), target, node):
            return values.as_strided((node.size,), (1,))  # type: ignore[no-any-return]
        target.within(buffer := self._start(node, may_reuse)).copy_(values)
        return buffer

    def _of_sources(self, node: Node) -> Tensor:
        given = [(source, self._values_of(source)) for source in node.sources]
        for source, values in given if node.sole else ():
            if values is not None and self._is_whole(values, source.geometry, node):
                self._borrowed.add(node)
                return values.as_strided((node.size,), (1,))
        buffer = self._start(node, False)
        for source, values in given:
            if values is not None:
                source.geometry.within(buffer).copy_(values)
        return buffer

    def _start(self, node: Node, may_reuse: bool) -> Tensor:
        base = node.base
        if base and may_reuse and base.size == node.size and base not in self._borrowed:
            return self._buffers[base]
        buffer, kept = self._empty(node), min(base.size, node.size) if base else 0
        if base:
            buffer[:kept] = self._buffers[base][:kept]
        buffer[kept:] = 0
        return buffer

    def _empty(self, node: Node) -> Tensor:
        return on_huge_pages(torch.empty(node.size, dtype=self._dtype, device=self._device))

    def _argument(self, value: Any, node: Node) -> Any:
        if type(value) is not View:
            return value.to(self._device) if isinstance(value, Tensor) else value
        if value.node is None:
            zero = torch.zeros((), dtype=self._dtype, device=self._device)
            return zero.expand(value.geometry.shape)
        view = value.geometry.within(self._buffers[value.node])
        return view.clone() if value.node is node.base else view  # It may be written to.

    def _is_whole(self, values: Tensor, geometry: Geometry, node: Node) -> bool:
        """Whether `values` can serve as the node's buffer."""
        alike = is_raw(values) and (values.dtype, values.device) == (self._dtype, self._device)
        return alike and geometry.fills(node.size) and geometry.has_order_of(Geometry.of(values))
