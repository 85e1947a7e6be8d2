"""What a call says of where tensors go: which optimizer and group, and with what warm-up."""

from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from optimgr._edit import Edit
from optimgr._errors import (
    InvalidTypeError,
    InvalidValueError,
    OutOfRangeError,
    UnknownNameError,
    suggest,
)
from optimgr._regions import Index
from optimgr._table import Tables, groups, options as opts
from optimgr._table.warmups import Progress
from optimgr._verbs.placement import GroupRef, Options, name_in
from optimgr._verbs.targets import records_of

OptimizerRef: TypeAlias = str | int
_LONGEST_WARMUP = 1 << 53


class Request(NamedTuple):
    group: GroupRef | None
    optimizer: OptimizerRef | None
    options: Options
    warmup: Any = None

    def as_meant(self, edit: Edit, concerned: Tables) -> "Request":
        """A word that is an option of the optimizers that are `concerned` keeps meaning that."""
        asked = self
        if self.optimizer is not None and all(opts.has_option(t, "optimizer") for t in edit.tables):
            asked = asked._as_option("optimizer")
        if self.warmup is not None:
            to = asked.destination(edit)
            concerned = [to.table] if to else concerned or edit.tables
            if any(opts.has_option(table, "warmup") for table in concerned):
                asked = asked._as_option("warmup")
        return asked

    def destination(self, edit: Edit) -> Edit | None:
        """The edit of the optimizer that it names, by itself or through a group."""
        to, owners = chosen(edit, self.optimizer), edit.each
        if self.group is None or len(owners) == 1:
            return to
        if name := name_in(self.group):
            owners = [each for each in owners if each.table.groups.by_name(name)]
        else:
            record = groups.find(records_of(edit.tables), self.group)
            owners = [each for each in owners if record in each.table.groups.records]
        if not owners or to in owners:
            return to
        if to or len(owners) > 1:
            raise InvalidValueError(
                f"Group {self.group!r} is in {' and in '.join(each.table.title for each in owners)}"
                ". Pass optimizer= to match, or name another group."
            )
        return owners[0]

    def _as_option(self, word: str) -> "Request":
        options = {**self.options, word: getattr(self, word)}
        return self._replace(options=options, **{word: None})


def chosen(edit: Edit, optimizer: OptimizerRef | None) -> Edit | None:
    """The edit of the optimizer that is named, or else of the only one."""
    if optimizer is None:
        return edit if len(edit.tables) == 1 else None
    return edit.each[position_of(edit.tables, optimizer)]


def position_of(tables: Tables, optimizer: OptimizerRef) -> int:
    if isinstance(optimizer, str):
        if optimizer in (names := [table.key for table in tables if isinstance(table.key, str)]):
            return names.index(optimizer)
        known = f" The names are {names}." if names else " They have none, so pass a position."
        raise UnknownNameError(
            f"There is no optimizer named {optimizer!r}.{suggest(optimizer, names) or known}"
        )
    if not isinstance(optimizer, int) or isinstance(optimizer, bool):
        raise InvalidTypeError(f"optimizer= takes a position or a name, not {optimizer!r:.80}.")
    if not -len(tables) <= optimizer < len(tables):
        raise OutOfRangeError(f"There is no optimizer {optimizer}: there are {len(tables)}.")
    return optimizer % len(tables)


def ambiguous(tables: Tables, what: str) -> InvalidValueError:
    return InvalidValueError(
        f"It is ambiguous whether {what} goes to {' or '.join(table.title for table in tables)}. "
        "Pass optimizer=, or a group that exists."
    )


def warmup_in(tables: Tables, steps: Any, index: Index = None) -> Progress | None:
    """The start of the warm-up that was asked for, if any."""
    if steps is None:
        return None
    is_number = isinstance(steps, Real) and not isinstance(steps, bool)
    if not (is_number and 0 < steps <= _LONGEST_WARMUP and steps % 1 == 0):
        raise InvalidValueError(f"warmup must be a positive whole number of steps, not {steps!r}.")
    if index is not None:
        raise InvalidValueError("A warmup is for whole tensors. Leave either it or index out.")
    if any(table.optimizer.defaults.get("differentiable") for table in tables):
        raise InvalidValueError("A warmup cannot be differentiated. Use a scheduler instead.")
    return 0, int(steps)
