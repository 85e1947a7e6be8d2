"""One step, from the hooks to the kernels."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from optimgr._errors import ConflictError
from optimgr._operations import surgery, targets
from optimgr._operations.core import Core
from optimgr._operations.stepping import delegating, dense, gradients, layouts
from optimgr._operations.targets import Target
from optimgr._state.binding import bound
from optimgr._torch_private import note_stepped, with_step_hooks

Closure = Callable[[], Any]


def step(core: Core, closure: Closure | None, only: "Target | None") -> Any:
    if only is not None:  # Now, so that a bad target is refused before any hook or closure runs.
        only = core.registry.tensors_at(targets.managed(core, targets.select(core, only)))
        if len(only) < len(core.registry):
            core.refuse_if_coupled("step only some")

    def body(_: Optimizer, closure: Closure | None = None) -> Any:
        return _step(core, closure, only)

    note_stepped(core.optimizer)
    core.stepping = True
    try:
        return with_step_hooks(body)(core.optimizer, *([] if closure is None else [closure]))
    finally:
        core.stepping = False


def before_own_step(core: Core) -> None:
    """Keep the wrapped optimizer's own `step()` right."""
    if not core.stepping:
        layouts.check(core, *surgery.roster(surgery.catch_up(core)))


def refuse_regions(core: Core, consequence: str) -> None:
    """Refuse if any tensor has something that a plain optimizer has no place for."""
    uneven = [slot for slot, clocks in core.store.all_clocks().items() if clocks.differ]
    for slots, what in ((uneven, "differing step counts"), (core.frozen_cells, "a frozen region")):
        for slot in slots:
            name = core.registry.describe(core.registry.tensors[slot])
            raise ConflictError(f"{name} has {what}, and {consequence}")


def _step(core: Core, closure: Closure | None, only: Any) -> Any:
    schema = core.schema
    if closure is None:
        return _update(core, only)
    if schema.couples_tensors or not (schema.stock or schema.elementwise):
        return _step_around(core, closure, only)
    with torch.enable_grad():
        loss = closure()
    _update(core, only)
    return loss


def _step_around(core: Core, closure: Closure, only: Any) -> Any:
    def checked_closure() -> Any:
        loss = closure()
        found = gradients.find(surgery.catch_up(core), only)
        layouts.check(core, found.slots, found.tensors)
        return loss

    narrow = only is not None and not core.schema.couples_tensors
    slots = core.registry.slots_of(only) if narrow else None
    return delegating.step_with_closure(core, checked_closure, slots)


def _update(core: Core, only: Any) -> Any:
    found = gradients.find(surgery.catch_up(core), only)
    addresses = layouts.check(core, found.slots, found.tensors)
    launches, taken = dense.plan(core, found, addresses, np.ones(len(found), np.bool_))
    rest, result = found.where(~taken), None
    with ExitStack() as stack:
        # All that can be refused or run out of memory comes before the first value changes.
        for launch in launches:
            stack.enter_context(
                bound(core.store, core.registry, launch.found.slots, launch.needed, launch.spans)
            )
        if len(rest) or not core.schema.stock or core.schema.couples_tensors:
            result = delegating.step(core, rest)
        for launch in launches:
            launch.run()
    return result
