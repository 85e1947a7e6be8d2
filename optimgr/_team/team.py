"""The parts that a manager has for each of its optimizers, and those that they share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Concatenate, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from optimgr._checkpoint import pickling
from optimgr._distributed.ranks import Ranks
from optimgr._edit import Edit, P, T
from optimgr._errors import ConflictError, InvalidTypeError, InvalidValueError
from optimgr._guard import Guard
from optimgr._kernels.routing import Backends
from optimgr._state import StateStore, catch_up, check_unclaimed, settle
from optimgr._step.stepper import Stepper
from optimgr._table import ParamTable, follow_groups
from optimgr._verbs import freezing
from optimgr._wiring import Wiring, is_managed

Wrapped: TypeAlias = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


def optimizers_in(wrapped: Wrapped) -> dict[Any, Optimizer]:
    """By name or position. A lone one has the key None."""
    found: dict[Any, Any] = {None: wrapped}
    if isinstance(wrapped, Mapping) and wrapped and all(isinstance(key, str) for key in wrapped):
        found = dict(wrapped)
    elif isinstance(wrapped, list | tuple) and wrapped:
        found = dict(enumerate(wrapped))
    for optimizer in found.values():
        if not isinstance(optimizer, Optimizer):
            raise InvalidTypeError(
                "OptimizerManager wraps a torch.optim.Optimizer instance, a list of them or a dict "
                f"of them by name, not {optimizer!r:.80}."
            )
        _check_served(optimizer)
    if len(set(map(id, found.values()))) < len(found):
        raise InvalidValueError(
            "An optimizer is given twice, so it would step twice. Give it once."
        )
    return found


def _check_served(optimizer: Optimizer) -> None:
    if any(cls.__name__ == "AcceleratedOptimizer" for cls in type(optimizer).__mro__):
        raise InvalidTypeError(
            "This is accelerate's proxy, which decides by itself when to step. Wrap the optimizer "
            "first, and give prepare() or the Trainer the manager. From a Trainer's callback, use "
            "optimgr.transformers.OptimizerManagerCallback."
        )
    for name in "param_groups", "state", "defaults":
        if not hasattr(optimizer, name):
            raise InvalidTypeError(
                f"This {type(optimizer).__name__} has no {name!r}, which every Optimizer needs. If "
                "it only holds another optimizer, build it around that one's manager instead."
            )


class Team:
    """The optimizers keep it alive, so it refers to them weakly. Its lists go in their order."""

    def __init__(self, wrapped: Wrapped, model: nn.Module | None, *, track_grads: bool) -> None:
        """It leaves the optimizers as they are."""
        self.model, self.guard, self.ranks = model, Guard(), Ranks()
        self.tables: list[ParamTable] = []
        self.stores: list[StateStore] = []
        self.steppers: list[Stepper] = []
        self.wirings: list[Wiring] = []
        for key, optimizer in optimizers_in(wrapped).items():
            self.tables.append(ParamTable(optimizer, model, track_grads=track_grads))
            if key is not None:
                self.tables[-1].join(self.tables[0], key)

    @property
    def is_several(self) -> bool:
        return len(self.tables) > 1

    @property
    def is_closed(self) -> bool:
        return self.tables[0].is_closed

    @property
    def optimizers(self) -> list[Optimizer]:
        return [table.optimizer for table in self.tables]

    def as_given(self) -> Any:
        if (key := self.tables[0].key) is None:
            return self.tables[0].optimizer
        return (
            {t.key: t.optimizer for t in self.tables} if isinstance(key, str) else self.optimizers
        )

    # Coming together

    def check_free(self) -> None:
        for table in self.tables:
            if is_managed(optimizer := table.optimizer):
                raise ConflictError(
                    f"This {type(optimizer).__name__} already has a manager. Use that one, or call "
                    "its unwrap() first."
                )
            check_unclaimed(table, (p for group in optimizer.param_groups for p in group["params"]))

    def take_over(self, backends: list[Backends], auto_compact: bool) -> None:
        for table in self.tables:
            follow_groups(table)
        self.check_disjoint()
        for table in self.tables:
            table.found()
        self.assemble(backends, auto_compact)
        for store in self.stores:
            settle(store.table, store)
        self.edit(freezing.restart_unattended)

    def assemble(self, backends: list[Backends], auto_compact: bool) -> None:
        for table, backend in zip(self.tables, backends, strict=True):
            self.stores.append(
                store := StateStore(table, backend, self.guard, auto_compact=auto_compact)
            )
            self.steppers.append(Stepper(table, store, self.guard))
            self.wirings.append(Wiring(table, store, self.steppers[-1], self.guard))

    def connect(self, add_param_group: Callable[..., None]) -> None:
        """`add_param_group` is the manager's, which stands in for each optimizer's own."""
        for table, wiring in zip(self.tables, self.wirings, strict=True):
            wiring.connect(partial(self._add_group_to, add_param_group, table))

    def unwrap(self, edit: Edit, force: bool) -> Any:
        for each, wiring in zip(edit.each, self.wirings, strict=True):
            wiring.unwrap(each, force)
        return self.as_given()

    def give_up(self) -> None:
        """After a failure on the way. The caller gets no manager, so the optimizers go back."""
        if self.wirings:
            del self.stores[len(self.wirings) :]
            self.guard.run(True, self.edit, self.unwrap, True)
        for table in self.tables:
            table.close()

    # In each call

    def catch_up(self, *, settling: bool) -> None:
        if settling and len(self.stores) > 1:
            self.catch_up(settling=False)
            self.check_disjoint()
        for store in self.stores:
            catch_up(store.table, store, settling=settling)

    def check_disjoint(self) -> None:
        """Of the tensors that were listed by hand."""
        for table in self.tables if self.is_several else ():
            arrivals: list[Tensor] = [table.tensors[slot] for slot in table.arrivals]
            for other in (other for other in self.tables if other is not table):
                for tensor in filter(other.slot_of, arrivals):
                    raise InvalidValueError(
                        f"{table.describe(tensor)} is in {table.title} and in {other.title}, so it "
                        "would be stepped twice. List each parameter in one of them."
                    )

    def edit(self, write: Callable[Concatenate[Edit, P], T], *args: P.args, **kw: P.kwargs) -> T:
        return Edit(*self.stores).run(write, *args, **kw)

    # Pickles

    def settings(self) -> dict[str, Any]:
        return {
            "optimizer": self.as_given(),
            "model": self.model,
            "backend": self.stores[0].backends.choice,
            "track_grads": self.tables[0].tracker is not None,
            "auto_compact": self.stores[0].auto_compact,
            "unwrapped": self.is_closed,
        }

    def facts(self) -> dict[str, Any]:
        first, *others = (pickling.to_fields(store.table, store) for store in self.stores)
        return first | {"others": others} if others else first

    @classmethod
    def unpickled(cls, fields: dict[str, Any]) -> "Team":
        team = cls(fields["optimizer"], fields["model"], track_grads=fields["track_grads"])
        backend = "torch" if fields["unwrapped"] else fields["backend"]
        team.assemble([Backends(backend, t.rule) for t in team.tables], fields["auto_compact"])
        for store, facts in zip(team.stores, [fields, *fields.get("others", ())], strict=False):
            if not fields["unwrapped"]:
                pickling.from_fields(store.table, store, facts)
        for table in team.tables if fields["unwrapped"] else ():
            table.close()
        return team

    def _add_group_to(self, add: Callable[..., None], table: ParamTable, param_group: Any) -> None:
        # An optimizer may have outlived the manager and the others.
        for i in reversed([i for i, each in enumerate(self.optimizers) if each is None]):
            del self.tables[i], self.stores[i], self.steppers[i], self.wirings[i]
        if self.guard.barred:  # It counts as an edit by hand, which the end of a surgery follows.
            type(table.optimizer).add_param_group(table.optimizer, param_group)
        else:
            add(param_group, optimizer=self.tables.index(table))
