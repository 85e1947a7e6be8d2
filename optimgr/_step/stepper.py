"""One step, from the hooks to the kernels."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optimgr._columns import Ints
from optimgr._edit import Edit
from optimgr._guard import Admits, Guard
from optimgr._native import optimizers as native
from optimgr._optimizers.rule import Reading
from optimgr._state import StateStore, catch_up, conform, settle
from optimgr._step import cohorts, dense, gradients, own_code, touching, warming
from optimgr._step.dense import Launch
from optimgr._step.gradients import Found, Only
from optimgr._step.overflow import Overflow, Overflowed
from optimgr._step.regional import Launches
from optimgr._step.routine import Routine
from optimgr._table import ParamTable, keyed, layouts, options as opts

Closure = Callable[[], Any]
RegionStep = Callable[[], None]
_NO_STEPS: Sequence[RegionStep] = ()
_NO_SLOTS, _NOTHING = np.zeros(0, np.int64), nullcontext()

_MANY = 1000  # Tensors. Python checks that many in 2 ms, and the probe takes 400 to load.


class Stepper:
    def __init__(self, table: ParamTable, store: StateStore, guard: Guard) -> None:
        self._table, self._store, self._guard = table, store, guard
        self._thread = 0  # The one that is in `step`.
        self._routine = Routine(store)

    @property
    def is_stepping(self) -> bool:
        return self._thread == get_ident()

    def step(self, closure: Closure | None, only: Only, overflow: Tensor | None = None) -> Any:
        """`overflow` is the flag of a scaler that leaves it to the optimizer to skip the step."""
        table, optimizer = self._table, self._table.optimizer
        if overflow is not None:
            with native.told_of_overflow(optimizer, overflow):
                return self.step(closure, only)
        if only is not None and len(only) < len(table):
            table.rule.refuse_if_coupled("step only some")
        vars(optimizer)[native.STEPPED] = True
        outer, self._thread = self._thread, get_ident()
        try:
            if not outer and native.has_patched_step(optimizer):
                # A patch calls the optimizer's own step, so all of the work has to go that way.
                (check := partial(self.check_for_own_step, is_paced=True))()
                return self._hand_over(optimizer.step, closure, check, only)
            if not native.is_step_watched(optimizer):
                return self._step(closure, only)

            def body(_: Optimizer, closure: Closure | None = None) -> Any:
                return self._guard.run(True, self._step, closure, only, True)

            args = () if closure is None else (closure,)
            return self._guard.aside(Optimizer.profile_hook_step(body), optimizer, *args)
        finally:
            self._thread = outer

    def check(self, only: Only) -> None:
        """Raise what `step` would refuse, for a caller that has other optimizers to step first."""
        table = self._table
        if only is not None and len(only) < len(table):
            table.rule.refuse_if_coupled("step only some")
        gradients.check(table, found := self._find(only, tracked=True))
        self._check_options(found)
        if not table.rule.elementwise:
            self._plan_regions(found, gradients.sort_out(table, self._store, found)[0], [])

    def check_for_own_step(self, *, is_paced: bool = False) -> None:
        """Keep the wrapped optimizer's own `step()` right, or refuse it."""
        found = self._find(None, tracked=False)
        gradients.refuse_for_own_step(self._table, self._store, found, is_paced=is_paced)

    def _step(self, closure: Closure | None, only: Only, after_hooks: bool = False) -> Any:
        table = self._table
        if after_hooks:
            catch_up(table, self._store, settling=True)
        if closure is None:
            return self._update(only)
        if not table.rule.is_understood:
            own_step = partial(native.step_without_hooks, table.optimizer)
            return self._hand_over(own_step, closure, partial(self.check, only), only)
        with torch.enable_grad():
            loss = self._guard.aside(closure)
        catch_up(table, self._store, settling=True)
        self._update(only)
        return loss

    def _update(self, only: Only) -> Any:
        """All that can be refused or run out of memory comes before the first value changes."""
        table, store, guard = self._table, self._store, self._guard
        slots = gradients.candidates(table, only)
        if table.unlisted or table.arrivals:
            settle(table, store)
        admits, guard.admits, result = guard.admits, Admits.NOTHING, None
        launches: list[Launch] = []
        try:
            (backends := store.backends).notice_capture()
            reading = backends.rule.read(table.groups.by_key) if backends.enabled else None
            flag = vars(table.optimizer).get(native.FOUND_INF)
            # Kernels count a whole tensor's steps on the host, which cannot see the flag.
            overflow = None if flag is None else Overflow(flag)
            due = warming.among(table, slots) if (is_warming := bool(table.warmups)) else _NO_SLOTS
            if overflow is None:
                slots = dense.plan_usual(table, store, slots, reading, launches)
            elif len(due):
                overflow.rule_out()
            own, region_steps = None, _NO_STEPS
            is_usual = overflow is None and not is_warming
            if reading and is_usual and (again := self._routine.plan(slots, reading)):
                region_steps = [again]
            elif len(slots) or not launches:
                own, region_steps = self._look_closer(slots, reading, overflow, launches)
            for launch in launches:
                launch.bind()
            if own is not None:
                alone = not (launches or region_steps)
                everyone = alone and only is None and table.tracker is None
                with (
                    warming.around_own_code(table, np.intersect1d(own, due))
                    if len(due)
                    else _NOTHING
                ):
                    result = own_code.step(store, guard, own, everyone=everyone, alone=alone)
            for launch in launches:
                launch.run()
            for region_step in region_steps:
                region_step()
            if len(due):
                warming.advance(table, due)
        except Overflowed:
            pass
        except BaseException:
            for launch in launches:
                launch.cancel()
            raise
        finally:
            guard.admits = admits
        table.end_restrictions(only)
        if keyed.LIVE:
            keyed.note_step(table, only)
        return result

    def _look_closer(
        self,
        slots: Ints,
        reading: Reading | None,
        overflow: Overflow | None,
        launches: list[Launch],
    ) -> tuple[Ints | None, list[RegionStep]]:
        """Add to `launches`. Returns what is for the optimizer's own code, and the region steps."""
        table, store, rule = self._table, self._store, self._table.rule
        found = self._thawed(gradients.among(table, slots))
        conform(store, found.slots, found.tensors, values=True)
        regional, sparse = gradients.sort_out(table, store, found)
        steps, planned = self._plan_regions(found, regional, sparse, reading, overflow)
        if planned and len(planned) == len(found):
            return None, steps
        if len(regional) + len(sparse) < len(found):
            self._load_probe(len(found))
        taken = dense.plan(store, found, regional + sparse, None if overflow else reading, launches)
        taken[planned] = True
        if planned and taken.all():
            return None, steps
        gradients.check(table, own := found.where(~taken))
        self._check_options(own)
        if overflow and not rule.counts_steps and any(map(self._starts, own.slots.tolist())):
            overflow.rule_out()  # Fused SGD would keep a momentum that it never wrote.
        # Some optimizers count a step in which they have nothing to do.
        runs = len(own) or rule.couples_tensors or not rule.stock
        return own.slots if runs else None, steps

    def _check_options(self, found: Found) -> None:
        table = self._table
        for key in np.unique(table.columns.group[found.slots]).tolist() if table.rule.stock else ():
            opts.check_usable(table.groups.by_key[key], table.optimizer.defaults)

    def _starts(self, slot: int) -> bool:
        """Whether this step makes its state."""
        needed = self._table.rule.needed(self._table.options_of(slot))
        return bool(needed) and not self._store.entry(slot)

    def _load_probe(self, tensors: int) -> None:
        table, backends = self._table, self._store.backends
        is_worth_it = backends.loaded or (tensors >= _MANY and backends.choice != "torch")
        if table.probe is None and is_worth_it:
            table.probe = layouts.load_probe(table.columns.rows.dtype)

    def _plan_regions(
        self,
        found: Found,
        regional: list[int],
        sparse: list[int],
        reading: Reading | None = None,
        overflow: Overflow | None = None,
    ) -> tuple[list[RegionStep], list[int]]:
        """Also returns the positions that need no other step."""
        if not (regional or sparse):
            return [], []
        steps: list[RegionStep] = []
        table, planned = self._table, regional.copy()
        kernels, slots = Launches(self._store, reading, overflow), found.slots.tolist()
        for i in regional:
            slot, grad = slots[i], found.grads[i]
            if not (route := kernels.route(slot, as_stock=False)):
                if overflow:
                    overflow.rule_out()
                with torch.no_grad():
                    if pieces := touching.as_pieces(table, slot, grad):
                        steps.append(cohorts.plan(table, self._store, slot, pieces))
            elif touch := touching.as_given(table, slot, grad):
                kernels.add(route, slot, touch)
        if regional:  # Also if nothing is touched, so that the optimizer's own code is not alone.
            steps.append(partial(table.mark_regional, [slots[i] for i in regional]))
        for i in sparse:
            route = kernels.route(slots[i], as_stock=True)
            if route and (touch := touching.as_stock(table, found.tensors[i], found.grads[i])):
                kernels.add(route, slots[i], touch)
                planned.append(i)
        steps[:0] = kernels.plan()
        if reading and (latest := kernels.latest) and len(latest.slots) == len(found):
            is_marked = all(table.columns.regional.item(slots[i]) for i in regional)
            if is_marked and not (overflow or table.warmups):
                self._routine.learn(latest, reading)
        return steps, planned

    def _hand_over(
        self, step: Callable[..., Any], closure: Closure | None, check: Closure, only: Only
    ) -> Any:
        """Call a `step` that decides itself when to run `closure`, and `check` each result."""
        table, guard = self._table, self._guard

        def checked_closure() -> Any:
            loss = guard.aside(closure or bool)
            guard.run(True, check)
            return loss

        everyone = only is None or table.rule.couples_tensors
        due = (
            warming.among(table, gradients.candidates(table, only, tracked=False))
            if table.warmups
            else _NO_SLOTS
        )
        with (
            warming.around_own_code(table, due),
            own_code.showing(table, guard, None if everyone else only, Admits.CHANGES),
        ):
            result = step() if closure is None else step(checked_closure)
        warming.advance(table, np.intersect1d(due, table.warmups.slots()))
        return result

    def _find(self, only: Only, *, tracked: bool) -> Found:
        table, store = self._table, self._store
        catch_up(table, store, settling=True)
        store.backends.notice_capture()
        slots = gradients.candidates(table, only, tracked=tracked)
        settle(table, store)
        found = self._thawed(gradients.among(table, slots, clearing=tracked))
        conform(store, found.slots, found.tensors, values=True)
        return found

    def _thawed(self, found: Found) -> Found:
        """One that was frozen and has been switched on by hand acts as in torch."""
        table = self._table
        if frozen := table.frozen_among(found.slots):
            slots = found.slots[frozen]
            Edit(self._store).run(Edit.thaw, slots[~table.frozen_now(slots)])
        return found
