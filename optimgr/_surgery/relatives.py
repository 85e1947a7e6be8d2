"""Whom a tensor under a new name takes after: its sources, or those that have left its layer."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from optimgr._edit import Edit
from optimgr._surgery.origins import Origins
from optimgr._surgery.sources import Source, Sources
from optimgr._table.rewriting import as_known
from optimgr._verbs.syncing import Home, Survey


class Relatives:
    """`names` has the model's present parameters, by id."""

    def __init__(
        self,
        survey: Survey,
        sources: Sources,
        changed: Mapping[Tensor, Origins],
        names: dict[int, str],
    ) -> None:
        self._edits, self._changed, self._names = [e.edit for e in survey.each], changed, names
        self._is_shared = len(self._edits) > 1 or bool(survey.others)
        self._leavers: dict[str, list[tuple[str, Source]]] = defaultdict(list)  # By layer.
        for each in survey.each:
            for slot in (*each.left, *each.heirs):
                if source := sources.of(each.table.tensors[slot]):
                    layer, _, last = as_known(each.table.names.last_seen[slot]).rpartition(".")
                    self._leavers[layer].append((last, source))

    def stays_out(self, tensor: Tensor) -> bool:
        """For a copy of another manager's tensor, or of an unmanaged one that has left."""
        source = self._changed[tensor].main if tensor in self._changed else None
        if source is None or source.store is not None:
            return False
        return source.is_another_managers or id(source.tensor) not in self._names

    def home_of(self, tensor: Tensor) -> Home | None:
        namesakes, others = self._in_its_layer(tensor)
        near = sorted([*namesakes, *others], key=lambda s: (s in others, _differs(s, tensor)))
        if self._is_shared:  # Matrices and the rest may be kept apart.
            near = [source for source in near if not _differs(source, tensor)]
        for source in *(self._changed[tensor].counts if tensor in self._changed else ()), *near:
            if (edit := self._edit_of(source)) and edit.table.rule.takes(tensor):
                return edit, source.record if source.record in edit.table.groups.records else None
        return None

    def stands_for_frozen(self, tensor: Tensor) -> bool:
        """As the magnitude that `weight_norm` computes from a frozen weight does."""
        namesakes = self._in_its_layer(tensor)[0] if id(tensor) in self._names else []
        return bool(namesakes) and all(source.is_frozen for source in namesakes)

    def _in_its_layer(self, tensor: Tensor) -> tuple[list[Source], list[Source]]:
        """Those that stood for the same weight, and the others."""
        layer, _, last = as_known(self._names[id(tensor)]).rpartition(".")
        leavers = self._leavers.get(layer, ())
        return [s for name, s in leavers if name == last], [
            s for name, s in leavers if name != last
        ]

    def _edit_of(self, source: Source) -> Edit | None:
        return next((edit for edit in self._edits if edit.store is source.store), None)


def _differs(source: Source, tensor: Tensor) -> bool:
    return len(source.geometry.shape) != tensor.ndim
