"""The manager's hooks on the wrapped optimizer, which keep its own methods right."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from optimgr._edit import Edit
from optimgr._errors import warn
from optimgr._guard import Guard
from optimgr._native.optimizers import STEPPED, OwnHook, give_hook_tables, is_step_watched
from optimgr._state import StateStore, catch_up, conform, memory, unparked
from optimgr._state.mapping import StateMapping
from optimgr._step.gradients import refuse_extras
from optimgr._step.stepper import Stepper
from optimgr._table import METADATA_KEY, GroupWatch, ParamTable, roster


class Wiring:
    """The optimizer keeps this alive, so it goes on working if the manager itself is dropped."""

    def __init__(
        self, table: ParamTable, store: StateStore, stepper: Stepper, guard: Guard
    ) -> None:
        self._table, self._store, self._stepper, self._guard = table, store, stepper, guard
        self.handles: list[RemovableHandle] = []
        self._watch: GroupWatch | None = None

    def connect(self, add_param_group: Callable[[dict[str, Any]], None]) -> None:
        """Standing in for its `add_param_group` also marks the optimizer as taken."""
        optimizer = self._table.optimizer
        plain = type(optimizer).add_param_group
        give_hook_tables(optimizer)
        vars(optimizer)["add_param_group"] = OwnHook(add_param_group, optimizer, plain)
        self.handles += [
            optimizer.register_step_pre_hook(OwnHook(self._before_step)),
            optimizer.register_load_state_dict_pre_hook(OwnHook(_before_load)),
            optimizer.register_load_state_dict_post_hook(OwnHook(self._after_load)),
        ]
        for inner in self._table.nest.inner.values():  # SAM's two halves bypass its own `step`.
            give_hook_tables(inner)
            self.handles.append(inner.register_step_pre_hook(OwnHook(self._before_inner_step)))
        if not self._table.rule.stock:
            self.handles.append(optimizer.register_step_post_hook(OwnHook(self._after_step)))

    def unwrap(self, edit: Edit, force: bool) -> None:
        """Leave the optimizer with a plain dict of tensors that each own their memory."""
        table, store = self._table, self._store
        if not force:
            refuse_extras(table, store, "unwrap() would lose that. Pass force=True to accept it.")
        slots = unparked(table, *roster(table))
        conform(store, slots, table.tensors_at(slots), values=False)
        for slot, items in memory.own_copies(store).items():
            edit.then(store.amend, slot, items, ())
        edit.then(self.disconnect)
        edit.hold(table.holds.layers(), held=False)

    def disconnect(self) -> None:
        optimizer = self._table.optimizer
        self._store.dissolve()
        if isinstance(optimizer.state, StateMapping):
            optimizer.state = self._store.loose
        self._table.close()
        for handle in self.handles:
            handle.remove()
        vars(optimizer).pop("add_param_group", None)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._stepper.is_stepping:
            return None
        vars(optimizer)[STEPPED] = True
        self._guard.run(True, self._check)

        def checked(closure: Callable[[], Any]) -> Any:
            self._after_step()
            loss = closure()
            self._guard.run(True, self._check)
            return loss

        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(checked, args[1]), *args[2:]), kwargs
        closure = kwargs.get("closure")
        return args, kwargs if closure is None else {**kwargs, "closure": partial(checked, closure)}

    def _before_inner_step(self, *_: Any) -> None:
        if not self._stepper.is_stepping:
            self._guard.run(True, self._stepper.check_for_own_step)

    def _check(self) -> None:
        self._stepper.check_for_own_step()
        # What someone else's hook writes in a group could not be told from what the step does.
        blind = self._table.rule.stock or is_step_watched(self._table.optimizer, post_hooks=1)
        self._watch = None if blind else GroupWatch(self._table.groups)

    def _after_step(self, *_: Any) -> None:
        if self._watch is not None and not self._stepper.is_stepping:
            self._guard.run(False, self._watch.learn, self._table.optimizer.defaults)

    def _after_load(self, _: Optimizer) -> None:
        if not self._guard.is_mine:  # Or it is the manager that loads, and a wrapper has told.
            self._guard.run(True, partial(catch_up, self._table, self._store, settling=True))


def is_managed(optimizer: Any) -> bool:
    """Whether it, or an optimizer that it wraps in turn, has a manager or is one."""
    while isinstance(optimizer, Optimizer):
        held = vars(optimizer)
        if isinstance(held.get("add_param_group"), OwnHook) or type(held.get("_guard")) is Guard:
            return True
        optimizer = held.get("optimizer")
    return False


def _before_load(_: Optimizer, saved: dict[str, Any]) -> None:
    """The wrapped optimizer's own `load_state_dict` stays torch's. This says what that costs."""
    from optimgr._checkpoint.metadata import Metadata

    if METADATA_KEY in saved and Metadata.decode(saved[METADATA_KEY]).clocks:
        warn(
            "This checkpoint has step counts by row or element, which the wrapped optimizer's "
            "load_state_dict replaces with the largest. Call the manager's to keep them."
        )
