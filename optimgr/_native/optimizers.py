"""An optimizer's hooks, its schedulers' insides, and GradScaler's question to it."""

import sys
import weakref
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import dropwhile
from types import SimpleNamespace
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optimgr._native import private

Hook = Callable[..., Any]

STEPPED = "_opt_called"  # Schedulers warn if they are stepped before an optimizer has this.
_STEP_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_UNKNOWN = {0: None, 1: None}  # A table that has moved counts as full: torch then runs the hooks.
_MODULE = Optimizer.step.__globals__
_GLOBAL_PRE = _MODULE.get("_global_optimizer_pre_hooks", _UNKNOWN)
_GLOBAL_POST = _MODULE.get("_global_optimizer_post_hooks", _UNKNOWN)
_is_profiled = private("autograd._profiler_enabled", lambda: True)
PRESENT_RATES = "_last_lr"
FOUND_INF = "found_inf"  # What a scaler leaves, for one step, on an optimizer that skips by itself.


class OwnHook:
    """One of a manager's. A copy of an optimizer has no manager, so there it is `plain` or idle."""

    def __init__(self, act: Hook | None = None, owner: Any = None, plain: Any = None) -> None:
        self.act, self._plain = act, plain
        self._owner: Any = None if owner is None else weakref.ref(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.act and self.act(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return (OwnHook, ()) if self._plain is None else (partial, (self._plain, self._owner()))


def step_without_hooks(optimizer: Optimizer, *args: Any) -> Any:
    """Run the optimizer's own arithmetic. The caller has fired, or will fire, its step hooks."""
    step: Any = type(optimizer).step
    return (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, *args)


def has_patched_step(optimizer: Optimizer) -> bool:
    """Whether someone other than a scheduler, which only takes note, has replaced its `step`."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    return not (hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step)


def is_step_watched(optimizer: Optimizer, post_hooks: int = 0) -> bool:
    """Whether a profiler is on, or there are step hooks besides the manager's own."""
    held, (before, after) = vars(optimizer), _STEP_TABLES
    own = len(held.get(before, _UNKNOWN)) > 1 or len(held.get(after, _UNKNOWN)) > post_hooks
    return bool(own or _GLOBAL_PRE or _GLOBAL_POST or _is_profiled())


@contextmanager
def step_hooks_wrapped(optimizer: Optimizer, wrap: Callable[[Hook], Hook]) -> Iterator[None]:
    """For a subclass, which fires them once more when it calls its parent's `step`."""
    everywhere = *map(vars(optimizer).get, _STEP_TABLES), _GLOBAL_PRE, _GLOBAL_POST
    tables = [(table, dict(table)) for table in everywhere if table]
    try:
        for table, hooks in tables:
            table.update({key: wrap(hook) for key, hook in hooks.items()})
        yield
    finally:
        for table, hooks in tables:
            table.update({key: hook for key, hook in hooks.items() if key in table})


@contextmanager
def hooks_postponed(optimizer: Optimizer, kind: str) -> Iterator[list[Hook]]:
    """Take out for a while those that may know of the manager: its own, and all after."""
    table = getattr(optimizer, f"_optimizer_{kind}_hooks", {})
    later = dict(dropwhile(lambda item: not isinstance(item[1], OwnHook), table.items()))
    try:
        yield [table.pop(key) for key in later]
    finally:
        table.update(later)


def hook_tables(*calls: str) -> dict[str, OrderedDict[int, Hook]]:
    """Empty ones, as `Optimizer.__init__` makes them for `register_<call>_pre_hook` and so on."""
    moments = ("pre", "post")
    return {f"_optimizer_{call}_{when}_hooks": OrderedDict() for call in calls for when in moments}


def give_hook_tables(optimizer: Optimizer) -> None:
    """For a class that leaves out `Optimizer.__init__`."""
    for name, table in hook_tables("step", "state_dict", "load_state_dict").items():
        if not hasattr(optimizer, name):
            vars(optimizer)[name] = table


def registered_hooks(optimizer: Optimizer, kind: str) -> list[Hook]:
    """The hooks of one `kind`, such as `"state_dict_pre"`."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks", {}).values())


def meet_scaler(manager: Optimizer, is_fused: bool, on_skip: Callable[[], object] | None) -> bool:
    """For the getter of `_step_supports_amp_scaling`, which the asker must have called directly.

    It unscales, and says True if the scaler should hand over `FOUND_INF` instead of waiting for it.
    Otherwise it calls `on_skip` if the scaler is about to skip the step.

    A scaler asserts that it has checked some gradient for overflow, and with everything frozen
    there is none. This is the first thing that it asks of an optimizer, so the missing check is
    filed here. It hands itself over only by a deprecated keyword, and is read off the asking frame
    instead. Should that stop working, its assertion and its wait are all that returns.
    """
    asker = sys._getframe(2)
    scaler = asker.f_locals.get("self") if asker.f_code.co_name == "step" else None
    if isinstance(scaler, GradScaler):
        with suppress(AttributeError, KeyError):
            record, scale = scaler._per_optimizer_states[id(manager)], scaler._scale
            if record["stage"].name == "READY":
                scaler.unscale_(manager)  # What the scaler would do next.
            if scale is None:
                return False
            if not record["found_inf_per_device"]:
                record["found_inf_per_device"] = {scale.device: torch.zeros_like(scale)}
            # A proxy that forwarded the question would keep the flag to itself.
            if is_fused and scale.is_cuda and asker.f_locals["optimizer"] is manager:
                return True
            if on_skip and any(record["found_inf_per_device"].values()):
                on_skip()
    return False


@contextmanager
def told_of_overflow(optimizer: Optimizer, flag: torch.Tensor) -> Iterator[None]:
    vars(optimizer)[FOUND_INF] = flag
    try:
        yield
    finally:
        del vars(optimizer)[FOUND_INF]


def members(composite: LRScheduler) -> list[LRScheduler]:
    """Those in a `SequentialLR` or a `ChainedScheduler`."""
    return list(getattr(composite, "_schedulers", ()))


def member_at(sequence: LRScheduler, step: int) -> list[LRScheduler]:
    """The one that a `SequentialLR` steps at that point, if that can be told."""
    turn = bisect_right(getattr(sequence, "_milestones", ()), step)
    return members(sequence)[turn : turn + 1]


def quiet_optimizer(**attributes: Any) -> Any:
    """Its two marks tell a scheduler that steps come in the right order, so that it won't warn."""
    step = SimpleNamespace(_wrapped_by_lr_sched=True)
    return SimpleNamespace(step=step, **{STEPPED: True}, **attributes)


def next_rates(scheduler: Any) -> list[float]:
    scheduler._get_lr_called_within_step = True
    return [float(rate) for rate in scheduler.get_lr()]


def closed_form_rates(scheduler: Any) -> list[float] | None:
    return getattr(scheduler, "_get_closed_form_lr", lambda: None)()


def take_initial_step(scheduler: Any) -> None:
    scheduler._initial_step()
