"""Catching up with a model, and with groups, that were edited by hand."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from torch import Tensor, nn

from optimgr._edit import Edit
from optimgr._errors import warn
from optimgr._native.modules import NormLayer
from optimgr._results import SyncResult
from optimgr._table import GroupRecord, ParamTable, model as tree, rewriting, roster
from optimgr._verbs import membership, other_managers, replacing, requests, targets
from optimgr._verbs.placement import Placement
from optimgr._verbs.requests import OptimizerRef

Home: TypeAlias = tuple[Edit, GroupRecord | None]  # None stands for the first group.


def sync(edit: Edit, keep_state: bool, optimizer: OptimizerRef | None) -> SyncResult:
    survey = Survey(edit, tree.all_parameters(edit.table.model))
    survey.write(survey.homes_in(requests.chosen(edit, optimizer)), "sync", keep_state)
    return survey.apply()


class Changes:
    """What has become of the tensors of one optimizer, by slot.

    What was listed and unlisted by hand has not been settled yet, so it shows here.
    """

    def __init__(self, edit: Edit) -> None:
        self.edit, self.table = edit, edit.table
        self.listed: list[int] = roster(table := edit.table)[0].tolist()
        self.earlier = sorted({*self.listed, *table.unlisted.values()} - table.arrivals)
        self.heirs: dict[int, Tensor] = {}
        self.left: list[int] = []
        self.replaced: set[int] = set()  # Heirs and the reshaped, once it is written.
        seen, serials = table.names.last_seen, table.columns.serial[self.earlier].tolist()
        names = (seen.get(slot) or table.fallback_name(slot) for slot in self.earlier)
        self._before = dict(zip(serials, names, strict=True))

    def write(self, keep_state: bool) -> None:
        edit, table = self.edit, self.table
        if self.heirs or self.left:
            table.rule.refuse_if_coupled("follow a change of parameters")
        unkept = []
        for slot, heir in self.heirs.items():
            membership.check_trainable(table, [heir])
            keep = keep_state and heir.shape == table.layout_of(slot).shape
            replacing.succeed(edit, slot, heir, None, keep_state=keep)
            unkept += [] if keep else [heir]
        edit.remove(np.array(self.left, np.int64))
        reshaped = edit.restart_reshaped(set(self.listed).difference(self.heirs, self.left))
        self.replaced = {*self.heirs, *reshaped}
        if keep_state and (unkept := [*unkept, *(table.tensors[slot] for slot in reshaped)]):
            edit.then(
                warn,
                f"sync() could not keep the state of {_listing(table, unkept)}, whose shape has "
                "changed. To keep it, make the change inside `with manager.surgery():`.",
            )

    def result(self, present: dict[str, Tensor]) -> tuple[list[str], list[str], list[str]]:
        table, before, slots = self.table, self._before, roster(self.table)[0]
        now = dict(
            zip(table.columns.serial[slots].tolist(), table.names_of(slots, present), strict=True)
        )
        named = zip(slots.tolist(), now.values(), strict=True)
        return (
            [name for serial, name in now.items() if serial not in before],
            [name for serial, name in before.items() if serial not in now],
            [name for slot, name in named if slot in self.replaced],
        )


class Survey:
    """The `Changes` of each optimizer, and the `newcomers` that take no one's place."""

    def __init__(self, edit: Edit, present: dict[str, Tensor], *, lenient: bool = False) -> None:
        """If `lenient`, a successor that the optimizer cannot train counts as a newcomer."""
        self._edit, tables = edit, edit.tables
        self.each = [Changes(each) for each in edit.each]
        self._present = present
        known = {id(each.table.tensors[slot]) for each in self.each for slot in each.earlier}
        unknown = [tensor for tensor in present.values() if id(tensor) not in known]
        for table in tables:
            unknown = [tensor for tensor in unknown if id(tensor) not in table.names.outsiders]
        free = {id(tensor): tensor for tensor in filter(membership.can_train, unknown)}
        self.others = other_managers.around(tables, unknown) if unknown else []
        for key in other_managers.theirs(tables, free.values()):
            del free[key]
        inside = set(map(id, present.values()))
        for each in self.each:
            table = each.table
            for slot, name in _vanished(table, each.earlier, inside):
                successor = rewriting.find_renamed(present, name)
                heir = free.get(id(successor))
                if heir is not None and (lenient or len(tables) > 1) and not _suits(table, heir):
                    heir = None
                owner = next((other for other in tables if other.slot_of(successor)), None)
                if heir is not None and (owner is table if owner else table.columns.group[slot]):
                    each.heirs[slot] = free.pop(id(heir))
                # The model may still hold a tensor that `replace` was told to give up for this one.
                elif id(successor) not in table.names.outsiders or owner not in (None, table):
                    each.left.append(slot)
        for other in (t for t in self.others if other_managers.has_same_model(edit.table, t)):
            for _, name in _vanished(other, other.everything().tolist(), inside):
                free.pop(
                    id(rewriting.find_renamed(present, name)), None
                )  # It is for that one's sync.
        self.newcomers = targets.unmanaged(tables, free.values())

    def leave_out(self, tensors: list[Tensor]) -> None:
        """These newcomers stay unmanaged, in later calls too."""
        out = set(tensors)
        self.newcomers = [tensor for tensor in self.newcomers if tensor not in out]
        for table in self._edit.tables if tensors else ():
            self._edit.then(table.names.forget, [], tensors)

    def suitable(self, homes: Mapping[Tensor, Home], verb: str) -> dict[Tensor, Home]:
        """The others stay unmanaged for now, with a warning."""
        unfit = {p: None for p, (to, _) in homes.items() if not _suits(to.table, p)}
        if unfit:
            self.newcomers = [tensor for tensor in self.newcomers if tensor not in unfit]
            self._edit.then(
                warn,
                f"{verb}() left {_listing(self._edit.table, list(unfit))} unmanaged, which the "
                "optimizer cannot train as it is now. Call add(), which will say why.",
            )
        return {tensor: home for tensor, home in homes.items() if tensor not in unfit}

    def homes_in(self, to: Edit | None) -> dict[Tensor, Home]:
        """The first group of `to`, for each newcomer that is not plainly for another manager."""
        if to is None:
            return {}
        return {p: (to, None) for p in self.newcomers if not self.others or to.table.rule.takes(p)}

    def write(self, homes: Mapping[Tensor, Home], verb: str, keep_state: bool = False) -> None:
        """Newcomers without a home stay unmanaged."""
        for each in self.each:
            each.write(keep_state)
        coming: dict[Home, list[Tensor]] = defaultdict(list)
        for tensor, home in homes.items():
            coming[home].append(tensor)
        for (to, record), tensors in coming.items():
            to.table.rule.refuse_if_coupled("follow a change of parameters")
            membership.check_trainable(to.table, tensors)
            placement = Placement(to)
            placement.take_in(record or placement.for_new(None, {}), tensors, {})
        edit, table = self._edit, self._edit.table
        if (homeless := [p for p in self.newcomers if p not in homes]) and not self.others:
            edit.then(
                warn,
                f"{verb}() left {_listing(table, homeless)} unmanaged, since nothing says which "
                "optimizer is to train that. Call add() or sync() with optimizer=.",
            )
        pairs = ((e.table.tensors[slot], heir) for e in self.each for slot, heir in e.heirs.items())
        hold_successors(edit, {heir: tensor for tensor, heir in pairs})

    def apply(self) -> SyncResult:
        self._edit.apply()
        for store in self._edit.stores:
            store.drop_strangers()
            if store.table.tracker is not None:
                store.table.tracker.watch()  # A swap of tensors drops their hooks.
        by_kind = zip(*(each.result(self._present) for each in self.each), strict=True)
        return SyncResult(*(tuple(name for names in kind for name in names) for kind in by_kind))


def hold_successors(edit: Edit, predecessors: Mapping[Tensor, Tensor]) -> None:
    """Hold the normalisation layers whose parameters take over from those of held ones."""
    if not (predecessors and (table := edit.table).holds):
        return
    held = {p for layer in table.holds.layers() for p in tree.direct_parameters(layer)}
    heirs = {heir for heir, tensor in predecessors.items() if tensor in held}
    layers: dict[nn.Module, nn.Module] = {
        layer: parent
        for layer, parent in tree.parents_within(table.model).items()
        if isinstance(layer, NormLayer) and not heirs.isdisjoint(tree.direct_parameters(layer))
    }
    edit.hold(layers)


def _suits(table: ParamTable, tensor: Tensor) -> bool:
    is_leaf = tensor.is_leaf or table.optimizer.defaults.get("differentiable", False)
    return is_leaf and not nn.parameter.is_lazy(tensor) and table.rule.takes(tensor)


def _vanished(table: ParamTable, slots: list[int], inside: set[int]) -> list[tuple[int, str]]:
    """Those that were in the model and are no longer, with the names that they had."""
    seen, tensors = table.names.last_seen, table.tensors
    return [
        (slot, seen[slot]) for slot in slots if slot in seen and id(tensors[slot]) not in inside
    ]


def _listing(table: ParamTable, tensors: list[Tensor]) -> str:
    more = f" and {len(tensors) - 3:,} more" if len(tensors) > 3 else ""
    return ", ".join(map(table.describe, tensors[:3])) + more
