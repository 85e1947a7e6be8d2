"""One step, from the hooks to the kernels."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from optimgr._errors import ConflictError
from optimgr._native.optimizers import (
    STEPPED,
    has_patched_step,
    is_step_watched,
    step_without_hooks,
)
from optimgr._operations import freezing, surgery
from optimgr._operations.core import Closure, Core
from optimgr._operations.stepping import (
    cohorts,
    delegating,
    dense,
    express,
    gradients,
    layouts,
    spanning,
    touching,
)
from optimgr._operations.stepping.gradients import Found
from optimgr._regions.gradient import RegionGradient
from optimgr._state.binding import bound

Only = list[torch.Tensor] | None
_MANY = 1000  # Tensors. Python checks that many in 2 ms, and the probe takes 400 to load.


def step(core: Core, closure: Closure | None, only: Only) -> Any:
    if only is not None and len(only) < len(core.registry):
        core.refuse_if_coupled("step only some")

    def body(_: Optimizer, closure: Closure | None = None) -> Any:
        return _step(surgery.catch_up(core), closure, only)

    vars(core.optimizer)[STEPPED] = True
    args = () if closure is None else (closure,)
    # A patch calls the optimizer's own step, so all of the work has to go that way.
    patched = has_patched_step(core.optimizer) and not core.stepping
    if patched:
        closure = before_own_step(core, closure)
    core.stepping = True
    try:
        if patched:
            slots = None if only is None else core.registry.slots_of(only)
            return delegating.step_through(core, core.optimizer.step, closure, slots)
        if is_step_watched(core.optimizer):
            return Optimizer.profile_hook_step(body)(core.optimizer, *args)
        return _step(core, closure, only)
    finally:
        core.stepping = False


def before_own_step(core: Core, closure: Closure | None) -> Closure | None:
    """Keep the wrapped optimizer's own `step()` right. Returns the closure for it to take."""
    if core.stepping:
        return closure
    _check_for_own_step(core)
    if closure is None:
        return None

    def checked_closure() -> Any:
        loss = closure()
        _check_for_own_step(core)
        return loss

    return checked_closure


def _check_for_own_step(core: Core) -> None:
    slots, tensors = surgery.roster(surgery.catch_up(core))
    layouts.check(core, slots, tensors)
    flipped = core.registry.columns.frozen[slots] & ~core.registry.frozen_now(slots)
    freezing.thaw_slots(core, slots[flipped])
    remedy = "the wrapped optimizer's own step() would get that wrong. Call the manager's step()."
    refuse_regions(core, remedy)
    flagged = core.registry.columns.regional[slots].tolist()
    for slot, tensor, regional in zip(slots.tolist(), tensors, flagged, strict=True):
        grad = tensor.grad
        if grad is None or not (regional or isinstance(grad, RegionGradient)):
            continue
        if touching.is_partial(core, slot, grad):
            name = core.registry.describe(tensor)
            raise ConflictError(f"The gradient of {name} covers only a region, and {remedy}")


def refuse_regions(core: Core, consequence: str) -> None:
    """Refuse if any tensor has something that a plain optimizer has no place for."""
    uneven = [slot for slot, clocks in core.store.all_clocks().items() if clocks.differ]
    for slots, what in ((uneven, "differing step counts"), (core.frozen_cells, "a frozen region")):
        for slot in slots:
            name = core.registry.describe(core.registry.tensors[slot])
            raise ConflictError(f"{name} has {what}, and {consequence}")


def _step(core: Core, closure: Closure | None, only: Only) -> Any:
    schema = core.schema
    if closure is None:
        return _update(core, only)
    if schema.couples_tensors or not (schema.stock or schema.elementwise):
        return _step_around(core, closure, only)
    with torch.enable_grad():
        loss = closure()
    _update(surgery.catch_up(core), only)
    return loss


def _step_around(core: Core, closure: Closure, only: Only) -> Any:
    def checked_closure() -> Any:
        loss = closure()
        found = gradients.find(surgery.catch_up(core), only)
        layouts.check(core, found.slots, found.tensors)
        _plan_regions(core, found.where(touching.all_regional(core, found)))  # Refuses any.
        return loss

    slots = None if only is None or core.schema.couples_tensors else core.registry.slots_of(only)
    own_step = partial(step_without_hooks, core.optimizer)
    return delegating.step_through(core, own_step, checked_closure, slots)


def _update(core: Core, only: Only) -> Any:
    slots, result = gradients.candidates(core, only), None
    if core.stepped_regions or not express.step(core, slots):
        whole = only is None and core.tracker is None
        result = _update_each(core, gradients.among(core, slots, whole=whole))
    gradients.end_restrictions(core, only)
    return result


def _update_each(core: Core, found: Found) -> Any:
    """Give each tensor to what can step it."""
    core.store.is_busy |= len(found) >= _MANY
    addresses = layouts.check(core, found.slots, found.tensors)
    regional = touching.known_regional(core, found)
    count = np.count_nonzero(regional)
    core.stepped_regions = bool(count)
    if 0 < len(found) == count:
        for region_step in _plan_regions(core, found):
            region_step()
        return None
    launches, taken = dense.plan(core, found, addresses, ~regional)
    rest, result = found.where(~taken), None
    regional = touching.all_regional(core, rest)
    apart, rest = rest.where(regional), rest.where(~regional)
    # All that can be refused or run out of memory comes before the first value changes.
    region_steps = _plan_regions(core, apart)
    with ExitStack() as stack:
        for launch in launches:
            stack.enter_context(bound(core.store, launch.found.slots, launch.needed, launch.spans))
        # Some optimizers count a step in which they have nothing to do.
        if len(rest) or core.schema.couples_tensors or not (core.schema.stock or len(apart)):
            result = delegating.step(core, rest)
        for launch in launches:
            launch.run()
    for region_step in region_steps:
        region_step()
    core.registry.columns.regional[apart.slots] = True
    return result


def _plan_regions(core: Core, found: Found) -> list[Callable[[], None]]:
    with torch.no_grad():
        slots = found.slots.tolist()
        touched = [touching.touched(core, *pair) for pair in zip(slots, found.grads, strict=True)]
        return [
            spanning.plan(core, slot, pieces) or cohorts.plan(core, slot, pieces)
            for slot, pieces in zip(slots, touched, strict=True)
            if pieces
        ]
