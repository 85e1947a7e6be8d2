"""Leaving alone what another manager has, so that two optimizers never step one tensor unasked."""

import gc
from collections.abc import Collection, Iterable
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from optimgr._edit import Edit
from optimgr._errors import warn
from optimgr._native.modules import peel
from optimgr._state import stores_in_use
from optimgr._table import ParamTable, Tables
from optimgr._verbs import targets

_met = WeakKeyDictionary[ParamTable, WeakSet[ParamTable]]()  # Others that were no garbage then.
_warned = WeakSet[ParamTable]()


def around(tables: Tables, tensors: Collection[Tensor]) -> list[ParamTable]:
    """The tables of other live managers that have one of `tensors`, or this model."""
    met = _met.setdefault(tables[0], WeakSet())
    if not met.issuperset(_candidates(tables, tensors)):
        gc.collect()  # Or the outcome would depend on when Python comes to it.
    met.update(others := _candidates(tables, tensors))
    return others


def theirs(tables: Tables, tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """By id, those that only another manager has."""
    if not (tensors := targets.unmanaged(tables, tensors)):
        return {}
    return {id(p): p for other in around(tables, tensors) for p in filter(other.slot_of, tensors)}


def warn_once(edit: Edit, verb: str, left: Collection[Tensor]) -> None:
    if left and (first := edit.tables[0]) not in _warned:
        more = f" and {len(left) - 1} more" if len(left) > 1 else ""
        edit.then(_warned.add, first)
        edit.then(
            warn,
            f"{verb}() left {first.describe(next(iter(left)))}{more} to another manager. Call that "
            "one too, or manage both as one, with OptimizerManager([first, second], model).",
        )


def has_same_model(table: ParamTable, other: ParamTable) -> bool:
    ours, theirs = table.model, other.model
    return ours is not None and theirs is not None and peel(ours) is peel(theirs)


def _candidates(tables: Tables, tensors: Collection[Tensor]) -> list[ParamTable]:
    others = (store.table for store in stores_in_use() if store.table not in tables)
    return [t for t in others if has_same_model(tables[0], t) or any(map(t.slot_of, tensors))]
