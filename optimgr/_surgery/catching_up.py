"""The end of a block: what `sync` does, and then each changed tensor's inheritance."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, filterfalse

from torch import Tensor, nn

from optimgr._edit import Edit
from optimgr._results import SurgeryResult
from optimgr._surgery.inheriting import inherit
from optimgr._surgery.origins import Origins
from optimgr._surgery.sources import Source, Sources
from optimgr._surgery.tracing import Trace
from optimgr._table.rewriting import as_known
from optimgr._verbs import requests
from optimgr._verbs.requests import OptimizerRef
from optimgr._verbs.syncing import Home, Survey, hold_successors

Changed = dict[Tensor, Origins]


def changed_by(trace: Trace, sources: Sources, present: dict[str, Tensor]) -> Changed:
    """The tensors of the model and the optimizers that are new, or hold something else."""
    groups = (group for each in sources.kept for group in each.store.table.optimizer.param_groups)
    listed = (p for group in groups for p in group["params"] if isinstance(p, Tensor))
    tensors = {id(p): p for p in chain(present.values(), listed)}.values()
    doubtful = (p for p in filterfalse(trace.is_untouched, tensors) if not nn.parameter.is_lazy(p))
    found = (Origins(p, trace.view_of(p), sources.of(p)) for p in doubtful)
    return {each.tensor: each for each in found if not each.is_unchanged}


def catch_up(
    present: dict[str, Tensor],
    sources: Sources,
    changed: Changed,
    optimizer: OptimizerRef | None,
    edit: Edit,
) -> SurgeryResult:
    survey = Survey(edit, present)
    names = {id(tensor): name for name, tensor in reversed(present.items())}
    outsiders = [p for p in survey.newcomers if p in changed and _stays_out(changed[p], names)]
    survey.leave_out(outsiders)
    homes = _homes(edit, survey, sources, changed, names)
    homes = survey.homes_in(requests.chosen(edit, optimizer)) | homes
    survey.write(homes, "surgery")
    kept, predecessors = dict[Tensor, int](), dict[Tensor, Tensor]()
    for tensor, (to, record) in (_present_homes(survey, changed) | homes).items():
        if (origins := changed.get(tensor)) is None:
            continue
        records = [record] if record else to.table.groups.records
        options = records[0].options if records else to.table.optimizer.defaults
        state, kept[tensor], is_frozen = inherit(origins, to.store, options)
        regional = any(s.store and s.store.table.columns.regional[s.slot] for s in origins.counts)
        to.install(tensor, state, options, frozen=is_frozen, regional=regional)
        if (main := origins.main) is not None:
            to.warm_up([tensor], main.warmup if kept[tensor] else (0, 0))
            predecessors[tensor] = main.tensor
    hold_successors(edit, predecessors)
    for store in edit.stores:  # What was swapped into `param_groups` has lost nothing to warn of.
        edit.then(lambda store: store.begin(store.table.take_arrivals()), store)
    result = survey.apply()
    inherited = dict.fromkeys([*result.added, *result.replaced], 0)
    for table in edit.tables:
        for tensor in filter(table.slot_of, kept):
            if (
                name := names.get(id(tensor)) or table.fallback_name(table.slot_of(tensor))
            ) in inherited:
                inherited[name] = kept[tensor]
    return SurgeryResult(result.added, result.removed, result.replaced, inherited)


def _stays_out(origins: Origins, names: dict[int, str]) -> bool:
    """For a copy of another manager's tensor, or of an unmanaged one that has left the model."""
    if (source := origins.main) is None or source.store is not None:
        return False
    return source.is_another_managers or id(source.tensor) not in names


def _present_homes(survey: Survey, changed: Changed) -> dict[Tensor, Home]:
    """Of those that are listed, or are about to take the place of one."""
    homes: dict[Tensor, Home] = {}
    for each in survey.each:
        table, gone = each.table, {*each.heirs, *each.left}
        for slot, heir in each.heirs.items():
            homes[heir] = each.edit, table.record_of(table.slot_of(heir) or slot)
        for tensor in changed:
            if (slot := table.slot_of(tensor)) and slot not in gone:
                homes[tensor] = each.edit, table.record_of(slot)
    return homes


def _homes(
    edit: Edit, survey: Survey, sources: Sources, changed: Changed, names: dict[int, str]
) -> dict[Tensor, Home]:
    """For the newcomers that have a relative: a source, or one that has left their layer."""
    leavers: dict[str, list[tuple[str, Source]]] = defaultdict(list)
    for each in survey.each:
        for slot in (*each.left, *each.heirs):
            if source := sources.of(each.table.tensors[slot]):
                layer, _, last = as_known(each.table.names.last_seen[slot]).rpartition(".")
                leavers[layer].append((last, source))
    homes = {}
    for tensor in survey.newcomers:
        layer, _, last = as_known(names[id(tensor)]).rpartition(".")
        ranked = sorted(
            leavers.get(layer, ()),
            key=lambda pair: (pair[0] != last, len(pair[1].geometry.shape) != tensor.ndim),
        )
        near = [source for _, source in ranked]
        if len(edit.tables) > 1 or survey.others:  # Matrices and the rest may be kept apart.
            near = [source for source in near if len(source.geometry.shape) == tensor.ndim]
        copied = changed[tensor].counts if tensor in changed else ()
        if home := _first_home(edit, tensor, [*copied, *near]):
            homes[tensor] = home
    return homes


def _first_home(edit: Edit, tensor: Tensor, relatives: Iterable[Source]) -> Home | None:
    for source in relatives:
        for each in edit.each:
            if source.store is each.store and each.table.rule.takes(tensor):
                return each, source.record if source.record in each.table.groups.records else None
    return None
