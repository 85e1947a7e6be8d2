"""Trying schedulers out on copies, which schedule groups that nothing trains."""

import contextlib
import copy
import inspect
import math
import random
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR

from optimgr._native import optimizers
from optimgr._schedules.lists import STEP_METHODS, Group, Scheduler, Share, family, layers

Roots = Sequence[Scheduler]  # The outermost ones, in the order in which they were attached.
_SOME_LENGTH = 1_000_000  # For an argument that left no trace. Most of those count steps.


def explains(rate: float, template: Share) -> bool:
    real = template.options["lr"]
    # A rate that is updated from its last value drifts from its formula, more so in float32.
    coarse = isinstance(real, Tensor) and real.dtype != torch.float64
    return math.isclose(rate, float(real), rel_tol=1e-4 if coarse else 1e-9)


def steps_taken(scheduler: Scheduler) -> int:
    if isinstance(scheduler, ChainedScheduler) and (inside := optimizers.members(scheduler)):
        return steps_taken(inside[0])
    return int(getattr(scheduler, "last_epoch", None) or 0)


class Rehearsal:
    """Copies of `roots` that schedule one stand-in group per share, in plain floats."""

    def __init__(self, roots: Roots, shares: Sequence[Share]) -> None:
        options = ({key: _plain(v) for key, v in share.options.items()} for share in shares)
        self.groups: list[Group] = [{"params": [], **each} for each in options]
        self._optimizer = optimizer = _StandIn(self.groups, roots[0].optimizer.defaults)
        originals = family(roots)
        self._copies: dict[int, Any] = {id(each): object.__new__(type(each)) for each in originals}
        for real in (real for each in originals for real in list(layers(each, "optimizer"))[1:]):
            self._copies[id(getattr(real, "param_groups", real))] = self.groups
            self._copies[id(real)] = optimizer
        for original in originals:
            # A `step` that was patched onto the instance would step the original.
            own = {*STEP_METHODS, *(c.name for c in shares[0].entries if c.scheduler is original)}
            state = {key: self._stand_in(v) for key, v in vars(original).items() if key not in own}
            vars(self._copies[id(original)]).update(state, optimizer=optimizer)
        for column in shares[0].entries:
            if id(column.scheduler) in self._copies:
                entries = [_plain(share.entries[column]) for share in shares]
                absent = getattr(column.scheduler, column.name) is None
                setattr(self.double(column.scheduler), column.name, None if absent else entries)

    def double(self, scheduler: Scheduler) -> Any:
        return self._copies[id(scheduler)]

    def build(self, scheduler: Scheduler) -> Any:
        """A new one of its class on the groups, with the arguments that its attributes show.

        They may be the wrong ones, so compare the result with the original before believing it.
        """
        held, arguments = vars(self.double(scheduler)), {}
        for name, parameter in _parameters(type(scheduler)).items():
            spelt = next((key for key in (name, f"_{name}") if key in held), None)
            if spelt is not None and name != "last_epoch":
                arguments[name] = held[spelt]
            elif isinstance(several := held.get(f"{name}s"), list) and several:
                arguments[name] = several[0] if len(set(several)) == 1 else several
            elif parameter.default is parameter.empty:
                arguments[name] = self._optimizer if name.startswith("opt") else _SOME_LENGTH
        return type(scheduler)(**arguments)

    def next_rates(self, scheduler: Scheduler) -> list[float]:
        """What `scheduler` makes of the groups' rates at its present position."""
        return optimizers.next_rates(self.double(scheduler))

    def formula(self, scheduler: Scheduler) -> list[Group] | None:
        """The groups as `scheduler` alone would have them now, if that needs no history."""
        rates = self.next_rates(scheduler)
        self._set_rates([2 * group["lr"] + 1 for group in self.groups])
        if self.next_rates(scheduler) != rates:
            if (closed := optimizers.closed_form_rates(self.double(scheduler))) is None:
                return None
            rates = closed
        self._set_rates(rates)
        return self.groups

    def replay(self, order: Roots, *, together: bool) -> list[Group]:
        """The groups after all steps so far, taken evenly mixed or one scheduler after another."""
        self._start_over()
        for batch in [order] if together else [[scheduler] for scheduler in order]:
            runs = [(self.double(scheduler), steps_taken(scheduler)) for scheduler in batch]
            for double, _ in runs:
                self._rewind(double)
            longest = max(steps for _, steps in runs)
            for tick in range(longest):
                for double, steps in runs:
                    if (tick + 1) * steps // longest > tick * steps // longest:
                        double.step()
        return self.groups

    def _rewind(self, double: Any) -> None:
        """Do again what the constructor did to the position and to the groups."""
        if isinstance(double, SequentialLR | ChainedScheduler):
            for child in optimizers.members(double):
                self._rewind(child)
            if isinstance(double, SequentialLR):
                double.last_epoch = 0
                self._start_over()
                double.recursive_undo()
                optimizers.take_initial_step(*optimizers.member_at(double, 0))
            return
        double.last_epoch = -1
        if isinstance(double, lr_scheduler.CosineAnnealingWarmRestarts):
            double.T_cur, double.T_i = -1, double.T_0
        optimizers.take_initial_step(double)

    def _start_over(self) -> None:
        self._set_rates([group["initial_lr"] for group in self.groups])

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.groups, rates, strict=True):
            group["lr"] = float(rate)

    def _stand_in(self, value: Any, depth: int = 3) -> Any:
        """`value`, such that a step which writes to it leaves the original alone."""
        if id(value) in self._copies or not depth:
            return self._copies.get(id(value), value)
        if type(value) in (list, tuple):
            return type(value)(self._stand_in(item, depth - 1) for item in value)
        if isinstance(value, dict | set | deque):
            return copy.copy(value)
        if isinstance(value, Tensor):
            return value.detach().clone()
        if hasattr(value, "__dict__") and not callable(value):
            with contextlib.suppress(Exception):
                if (double := copy.copy(value)) is not value:
                    vars(double).update(
                        {key: self._stand_in(v, depth - 1) for key, v in vars(value).items()}
                    )
                return double
        return value


class _StandIn(Optimizer):
    """Constructors of schedulers ask for an `Optimizer`, and some schedulers step it."""

    def __init__(self, groups: list[Group], defaults: Group) -> None:
        quiet = optimizers.quiet_optimizer(param_groups=groups, defaults=defaults, state={})
        vars(step := lambda *_: None).update(vars(quiet.step))
        vars(self).update(vars(quiet), step=step)


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """For a third party's code, which may warn, draw random numbers, or fail on a stand-in."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Those of its constructor, and of its parents' as far as it passes `**kwargs` on."""
    found: dict[str, inspect.Parameter] = {}
    for owner in (owner for owner in cls.__mro__[:-1] if "__init__" in vars(owner)):
        listed = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        found = {
            p.name: p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        } | found
        if not any(p.kind is p.VAR_KEYWORD for p in listed):
            break
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else value
    # A callable object may count its calls.
    return copy.copy(value) if callable(value) else value
