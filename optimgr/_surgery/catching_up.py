"""The end of a block: what `sync` does, and then each changed tensor's inheritance."""

from itertools import chain, filterfalse

from torch import Tensor, nn

from optimgr._edit import Edit
from optimgr._errors import warn
from optimgr._results import SurgeryResult
from optimgr._surgery.inheriting import inherit
from optimgr._surgery.origins import Origins
from optimgr._surgery.relatives import Relatives
from optimgr._surgery.sources import Sources
from optimgr._surgery.tracing import Trace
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
    survey = Survey(edit, present, lenient=True)
    names = {id(tensor): name for name, tensor in reversed(present.items())}
    relatives = Relatives(survey, sources, changed, names)
    survey.leave_out(list(filter(relatives.stays_out, survey.newcomers)))
    homes = survey.homes_in(requests.chosen(edit, optimizer))
    homes |= {tensor: home for tensor in survey.newcomers if (home := relatives.home_of(tensor))}
    survey.write(homes := survey.suitable(homes, "surgery"), "surgery")
    kept = {
        tensor: _bequeath(changed[tensor], home, relatives)
        for tensor, home in (_present_homes(survey, changed) | homes).items()
        if tensor in changed
    }
    mains = ((tensor, changed[tensor].main) for tensor in kept)
    hold_successors(edit, {tensor: main.tensor for tensor, main in mains if main is not None})
    for store in edit.stores:  # What was swapped into `param_groups` has lost nothing to warn of.
        edit.then(lambda store: store.begin(store.table.take_arrivals()), store)
    result = survey.apply()
    by_name = {
        names.get(id(tensor)) or table.fallback_name(table.slot_of(tensor)): kept[tensor]
        for table in edit.tables
        for tensor in filter(table.slot_of, kept)
    }
    inherited = {name: by_name.get(name, 0) for name in (*result.added, *result.replaced)}
    return SurgeryResult(result.added, result.removed, result.replaced, inherited)


def _bequeath(origins: Origins, home: Home, relatives: Relatives) -> int:
    """Queue a tensor's inheritance. Returns how many of its elements keep state."""
    (edit, record), tensor = home, origins.tensor
    records = [record] if record else edit.table.groups.records
    options = records[0].options if records else edit.table.optimizer.defaults
    state, elements, is_frozen = inherit(origins, edit.store, options)
    if is_frozen is None and relatives.stands_for_frozen(tensor):
        is_frozen = True
    regional = any(s.store and s.store.table.columns.regional[s.slot] for s in origins.counts)
    edit.install(tensor, state, options, frozen=is_frozen, regional=regional)
    if origins.main is not None:
        edit.warm_up([tensor], origins.main.warmup if elements else (0, 0))
    cells = state.frozen_cells
    if cells is not None and (cause := edit.table.rule.why_not_regions(cells.ndim)):
        edit.then(
            warn,
            f"Part of {edit.table.describe(tensor)} was copied from what is frozen, so step() will "
            f"refuse until you thaw() or freeze() all of it: {cause}",
        )
    return elements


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
