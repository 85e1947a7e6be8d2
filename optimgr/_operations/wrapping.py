"""Taking over an optimizer, and giving it back."""

from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from optimgr import _collector
from optimgr._errors import ConflictError, InvalidTypeError
from optimgr._kernels.backends import Backends
from optimgr._operations import admission, membership, surgery
from optimgr._operations.checkpoints.hooks import before_own_load
from optimgr._operations.core import Core
from optimgr._operations.stepping import layouts, step
from optimgr._registry import model as tree
from optimgr._registry.registry import Registry
from optimgr._registry.tracking import Tracker
from optimgr._schedules import Schedules
from optimgr._schemas import schema_for
from optimgr._state import upkeep
from optimgr._state.store import StateStore


class _Wiring:
    """The manager's hooks on the wrapped optimizer. As its `add_param_group`, it marks it taken."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def __call__(self, param_group: dict[str, Any]) -> None:
        core, verb = surgery.catch_up(self._core), "add_param_group"
        add = partial(membership.add_param_group, core, param_group)
        if core.engine is None:
            add()
            core.warn_if_one_of_many(verb)
        else:
            core.engine.carry_out(core, verb, {"param_group": param_group}, add, structural=True)

    def before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 and callable(args[1]):
            return (args[0], step.before_own_step(self._core, args[1]), *args[2:]), kwargs
        closure = step.before_own_step(self._core, kwargs.get("closure"))
        return args, kwargs if closure is None else {**kwargs, "closure": closure}

    def after_load(self, _: Optimizer) -> None:
        surgery.catch_up(self._core)


@_collector.paused()
def wrap(
    optimizer: Optimizer,
    model: nn.Module | None,
    *,
    schedulers: list[Any],
    backend: str,
    track_grads: bool,
    auto_compact: bool,
) -> Core:
    if not isinstance(optimizer, Optimizer):
        raise InvalidTypeError(
            f"OptimizerManager wraps a torch.optim.Optimizer instance, not {optimizer!r:.80}."
        )
    if model is not None and not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be an nn.Module or None, not {type(model).__name__}.")
    if is_managed(optimizer):
        raise ConflictError(
            f"This {type(optimizer).__name__} already has a manager. Use that one, or call its "
            "unwrap() first."
        )
    backends, schedules = Backends(backend, schema_for(optimizer).rule), Schedules(optimizer)
    for scheduler in schedulers:
        schedules.attach(scheduler, owners=(optimizer,))
    registry, state = Registry(model), optimizer.state
    store = StateStore(optimizer, registry, backends)
    core = Core(optimizer, registry, store, backends, schedules, None, auto_compact)
    try:
        surgery.follow_groups(core)
    except BaseException:
        optimizer.state = state
        raise
    registry.founders, registry.membership_changed = len(registry), False
    if model is not None:
        registry.survey()
        outsiders = (p for _, p in tree.parameters(model) if not registry.slot_of(p))
        registry.names.outsiders.update({id(tensor): tensor for tensor in outsiders})
    core.tracker = Tracker(registry) if track_grads else None
    connect(core)
    store.pack(registry.everything(), even_if_observed=True)
    return core


def is_managed(optimizer: Any) -> bool:
    """Whether it, or an optimizer that it wraps in turn, has a manager or is one."""
    while isinstance(optimizer, Optimizer):
        held = vars(optimizer)
        if isinstance(held.get("add_param_group"), _Wiring) or isinstance(held.get("_core"), Core):
            return True
        optimizer = held.get("optimizer")
    return False


def connect(core: Core) -> None:
    """Install the hooks on the optimizer and its tensors."""
    optimizer, wiring = core.optimizer, _Wiring(core)
    vars(optimizer)["add_param_group"] = wiring
    core.handles += [
        optimizer.register_step_pre_hook(wiring.before_step),
        optimizer.register_load_state_dict_pre_hook(before_own_load),
        optimizer.register_load_state_dict_post_hook(wiring.after_load),
    ]
    if core.tracker is not None:
        core.tracker.watch(core.registry.tensors_at(core.registry.everything()))


def unwrap(core: Core, force: bool) -> Optimizer:
    registry = core.registry
    if not force:
        step.refuse_regions(core, "unwrap() would lose that. Pass force=True to accept it.")
    layouts.check(core, *surgery.roster(core))
    upkeep.hand_back(core.store)
    admission.forget_regions(core, registry.everything())
    for layer, _ in core.holds.items():
        core.holds.release(layer)
    if core.tracker is not None:
        core.tracker.unwatch(registry.tensors_at(registry.everything()))
    for handle in core.handles:
        handle.remove()
    del vars(core.optimizer)["add_param_group"]
    core.unwrapped = True
    return core.optimizer
