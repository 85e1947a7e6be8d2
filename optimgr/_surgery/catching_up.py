"""The end of a block: what `sync` does, and then each changed tensor's inheritance."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from torch import Tensor, nn

from optimgr._edit import Edit
from optimgr._results import SurgeryResult
from optimgr._surgery.inheriting import inherit
from optimgr._surgery.origins import Origins
from optimgr._surgery.sources import Source, Sources
from optimgr._surgery.tracing import Trace
from optimgr._table import Tables, model as tree, roster
from optimgr._table.rewriting import as_known
from optimgr._verbs import requests
from optimgr._verbs.requests import OptimizerRef
from optimgr._verbs.syncing import Home, Survey, hold_successors

Changed = dict[Tensor, Origins]


def changed_by(trace: Trace, sources: Sources, tables: Tables) -> Changed:
    """The tensors of the model and the optimizers that are new, or hold something else."""
    listed = (p for t in tables for group in t.optimizer.param_groups for p in group["params"])
    tensors = dict.fromkeys(chain((p for _, p in tree.parameters(tables[0].model)), listed))
    shaped = (p for p in tensors if isinstance(p, Tensor) and not nn.parameter.is_lazy(p))
    found = (Origins(p, trace.view_of(p), sources.by_tensor.get(p)) for p in shaped)
    return {each.tensor: each for each in found if not each.is_unchanged}


def catch_up(
    edit: Edit, sources: Sources, changed: Changed, optimizer: OptimizerRef | None
) -> SurgeryResult:
    survey = Survey(edit)
    names = {tensor: name for name, tensor in reversed(survey.present.items())}
    outsiders = [p for p in survey.newcomers if p in changed and _stays_out(changed[p], names[p])]
    survey.leave_out(outsiders)
    homes = _homes(edit, survey, sources, changed, names)
    homes = survey.homes_in(requests.chosen(edit, optimizer)) | homes
    survey.write(homes, "surgery")
    kept, predecessors = dict[Tensor, int](), dict[Tensor, Tensor]()
    for tensor, (to, record) in (_present_homes(survey) | homes).items():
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
                name := names.get(tensor) or table.fallback_name(table.slot_of(tensor))
            ) in inherited:
                inherited[name] = kept[tensor]
    return SurgeryResult(result.added, result.removed, result.replaced, inherited)


def _stays_out(origins: Origins, name: str) -> bool:
    """For a copy of another manager's tensor, or one that stands where its unmanaged source did."""
    if (source := origins.main) is None or source.store is not None:
        return False
    return source.is_another_managers or as_known(source.name or "") == as_known(name)


def _present_homes(survey: Survey) -> dict[Tensor, Home]:
    """Of those that are listed, or are about to take the place of one."""
    homes: dict[Tensor, Home] = {}
    for each in survey.each:
        table, gone = each.table, {*each.heirs, *each.left}
        for slot, heir in each.heirs.items():
            homes[heir] = each.edit, table.record_of(table.slot_of(heir) or slot)
        for slot, tensor in zip(each.listed, roster(table)[1], strict=True):
            if slot not in gone:
                homes[tensor] = each.edit, table.record_of(slot)
    return homes


def _homes(
    edit: Edit, survey: Survey, sources: Sources, changed: Changed, names: dict[Tensor, str]
) -> dict[Tensor, Home]:
    """For the newcomers that have a relative: a source, or one that has left their layer."""
    leavers: dict[str, list[Source]] = defaultdict(list)
    for tensor, source in sources.by_tensor.items() if survey.newcomers else ():
        if source.name is not None and tensor not in names:
            leavers[_layer(source.name)].append(source)
    homes = {}
    for tensor in survey.newcomers:
        known = as_known(names[tensor])
        near = sorted(
            leavers.get(_layer(known), ()),
            key=lambda s: (
                as_known(s.name or "") != known,
                s.geometry.shape != tensor.shape,
                len(s.geometry.shape) != tensor.ndim,
            ),
        )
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


def _layer(name: str) -> str:
    return as_known(name).rpartition(".")[0]
