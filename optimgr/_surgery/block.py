"""The `with` block itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import attrs
from torch import Tensor

from optimgr._copying import tensors_in
from optimgr._edit import Edit
from optimgr._errors import OptimgrError
from optimgr._native.dispatch import Watching
from optimgr._results import SurgeryResult
from optimgr._state import Stores, catch_up
from optimgr._surgery import catching_up
from optimgr._surgery.graph import views_in
from optimgr._surgery.sources import Sources
from optimgr._surgery.tracing import Trace
from optimgr._table import model as tree
from optimgr._verbs.requests import OptimizerRef

# Makes an edit as a verb does. Ranks must agree on the list.
Finish = Callable[[Callable[[Edit], SurgeryResult], list[Any]], SurgeryResult]
_BARRED = (
    "The manager cannot step or be changed inside `with manager.surgery():`, where it has not yet "
    "caught up with the model. Do it before or after the block."
)


@contextmanager
def following(
    stores: Stores, optimizer: OptimizerRef | None, finish: Finish
) -> Iterator[SurgeryResult]:
    guard, changes = stores[0].guard, SurgeryResult()

    def end() -> None:
        present = tree.all_parameters(stores[0].table.model)
        changed = catching_up.changed_by(trace, sources, present)
        write = partial(catching_up.catch_up, present, sources, changed, optimizer)
        for key, value in attrs.asdict(finish(write, _picks(changed)), recurse=False).items():
            setattr(changes, key, value)

    with guard.turn():
        sources = guard.run(True, _begin, stores)
        trace = Trace(sources)
        with sources.guarding():
            try:
                with guard.barring(_BARRED), Watching(trace.watch):
                    yield changes
            except BaseException as error:
                try:
                    end()
                except OptimgrError as refusal:
                    error.add_note(f"The manager could not catch up with the model: {refusal}")
                raise
            end()


def _begin(stores: Stores) -> Sources:
    for store in stores:
        store.table.rule.refuse_if_coupled("follow a change of parameters")
        catch_up(store.table, store, settling=True)
    return Sources(stores)


def _picks(changed: catching_up.Changed) -> list[Any]:
    """All that decided which elements went where."""
    picks: list[list[Tensor | int]] = []
    for origins in changed.values():
        for node in origins.history:
            offsets = [view.geometry.offset for view in views_in(node.arguments)]
            slots = [source.slot for source in node.sources]
            picks.append([*slots, *offsets, *tensors_in(node.arguments)])
    return picks
