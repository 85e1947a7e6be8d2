"""Keeping one DDP wrapper right as its module changes. All managers of the module share this.

DDP's reducer is built for a fixed list of dense gradients. After a change it is built anew at the
next forward pass, so that it still serves a backward pass that was due. Parameters that it cannot
serve are *apart*: their gradients are averaged here, at the end of backward.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from optimgr._distributed.agreement import agree
from optimgr._distributed.ddp import averaging
from optimgr._distributed.ddp.averaging import Averager
from optimgr._errors import ConflictError
from optimgr._native import reducer
from optimgr._native.tensors import never_compiled, run_own_gradient_hooks
from optimgr._regions import parts
from optimgr._table import keyed

_PASS = reducer.BEFORE_FORWARD, reducer.AFTER_FORWARD
_JOIN = "join_hook"
_PARTS_EVERYWHERE = (
    "Every rank must make the same lifecycle calls, and take its first part of a parameter in the "
    "same pass. To announce one beforehand, evaluate optimgr.part(p)[...] on every rank."
)


class _Override:
    """Stands in for a method of the wrapper. Compiled models ignore hooks that are added later."""

    def __init__(self, replica: "Replica", name: str, method: Callable[..., Any]) -> None:
        self.replica, self._method = replica, method
        self._original = partial(getattr(type(replica.ddp), name), replica.ddp)

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the wrapper has a reducer of its own, so it gets the ordinary method.
        return partial, (self._original.func, *self._original.args)


class Replica:
    @classmethod
    def of(cls, ddp: DistributedDataParallel) -> "Replica":
        override = vars(ddp).get(reducer.BEFORE_FORWARD)
        return override.replica if isinstance(override, _Override) else cls(ddp)

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        self.guests: list[dict[str, Tensor]] = []  # For each manager, what it added outside `ddp`.
        self._averager = Averager(ddp, self._after_backward, self._check_announced)
        self._present = self._survey()
        # Those whose values are equal on all ranks, as long as they have this shape.
        self._shapes = {tensor: tensor.shape for tensor in reducer.wrapped_parameters(ddp)}
        self._reduced = {tensor for tensor in self._shapes if tensor.requires_grad}
        self._accumulators: list[Any] | None = None  # Of the reducer, once it is one of ours.
        self._kept = set(self._reduced)  # Reduced, and not frozen by a manager since.
        self._idle: list[Tensor] = []  # Neither reduced nor apart.
        self._parted: set[Tensor] = set()  # As all ranks have agreed.
        # Whether the parameters may have changed since the reducer was built.
        self._stale = not reducer.fits(ddp, list(self._present.values()))
        self._ask_for_parts = True  # Whether the ranks have yet to compare which have parts.
        self._accumulating = False  # Whether gradients hold the sum of passes under `no_sync`.
        self._joining: Callable[[], Any] = lambda: None  # The hook of a `Join` that has not ended.
        for other in list(parts.listeners):
            if isinstance(other, Replica) and other.ddp.module is ddp.module:
                other.retire()
        self._sort()
        for name, method in zip(_PASS, (self._before_forward, self._after_forward), strict=True):
            vars(ddp)[name] = _Override(self, name, method)
        vars(ddp)[_JOIN] = _Override(self, _JOIN, self._join_hook)
        parts.listeners.add(self)

    def retire(self) -> None:
        """Take the hooks off a module that goes on without this wrapper."""
        parts.listeners.discard(self)
        self._averager.serve([])
        for name in (*_PASS, _JOIN):
            vars(self.ddp).pop(name, None)

    # Told by managers and parts

    def adapt(self, frozen: Iterable[Tensor], *, edited_by_hand: bool) -> None:
        """After a verb on every rank. New values are rank 0's when it returns."""
        self._kept.difference_update(frozen)
        self._stale = True
        before = set(self._averager.tensors)
        self._take_stock(all_values=edited_by_hand)
        # A newcomer may bring a gradient of its rank's own to the next step.
        fresh = [p for p in self._averager.tensors if p.requires_grad and p not in before]
        if fresh and any(self._agree("added parameters", any(p.grad is not None for p in fresh))):
            self._averager.average(fresh)

    def first_part_taken(self, tensor: Tensor) -> None:
        if tensor in self._shapes and tensor not in self._parted:
            self._ask_for_parts = True
            self._averager.watch(tensor)

    def shares(self, tensor: Tensor) -> bool:
        return tensor in self._shapes and torch.distributed.is_initialized()

    def gather(self, note: Any, tensors: list[Tensor]) -> list[tuple[Any, list[Tensor]]]:
        return averaging.gather(self.ddp.process_group, self.ddp.device, note, tensors)

    def before_step(self) -> None:
        if (tensor := self._averager.end_step()) is not None:
            raise ConflictError(
                f"The gradient of {self._name(tensor)} has not been averaged over the ranks. Run "
                "the last forward and backward pass before a step outside no_sync()."
            )
        self._accumulating = False
        self._merge_ids()

    def refuse_under_join(self, what: str) -> None:
        """A rank that has run out of inputs answers DDP's own collectives, and none of ours."""
        if self._joining() is not None and reducer.has_uneven_inputs(self.ddp):
            self._joining = lambda: None  # The error ends the block, unseen.
            raise ConflictError(
                f"Under Join, {what} cannot be shared between the ranks: one that has joined would "
                "never answer. Give every rank as many steps, if only with an empty part."
            )

    def before_own_backward(self, loss: Tensor) -> None:
        """For a caller that runs backward inside the forward pass, and has armed the reducer."""
        if self.ddp.require_backward_grad_sync and self._catch_up():
            reducer.arm(self.ddp, loss)
        self._accumulating |= not self.ddp.require_backward_grad_sync
        self._expect_backward(loss)

    # Around the passes

    def _join_hook(self, original: Callable[..., Any], /, **options: Any) -> Any:
        self._joining = weakref.ref(hook := original(**options))
        vars(hook)["post_hook"] = partial(self._after_join, self._joining)
        return hook

    def _after_join(self, hook: Callable[[], Any], is_last_joiner: bool) -> None:
        self._joining = lambda: None
        type(hook()).post_hook(hook(), is_last_joiner)

    def _before_forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._stale = self._stale or any(tensor.requires_grad for tensor in self._idle)
            if self._stale:
                self._catch_up()
                self._ask_for_parts = True
            self._accumulating |= not self.ddp.require_backward_grad_sync
        return original(*args, **kwargs)

    def _after_forward(self, original: Callable[..., Any], /, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return original(output)
        if self.ddp.require_backward_grad_sync:
            self._catch_up()
        output = original(output)
        self._expect_backward(output)
        return output

    def _expect_backward(self, output: Any) -> None:
        wanted = bool(self._averager.tensors) or reducer.fills_unused(self.ddp)
        self._averager.expect_backward(reducer.tensors_in(output) if wanted else [])

    def _after_backward(self) -> None:
        apart, self._accumulating = self._averager.tensors, False
        self._catch_up()  # Parts can be trained with no forward pass of the wrapper.
        apart = [p for p in dict.fromkeys([*apart, *self._averager.tensors]) if p.requires_grad]
        if apart:
            self.refuse_under_join(f"the gradient of {self._name(apart[0])}")
        self._merge_ids()
        self._averager.average(apart)
        for tensor in self._reduced if reducer.fills_unused(self.ddp) else ():
            if tensor.grad is not None:
                run_own_gradient_hooks(tensor)

    def _merge_ids(self) -> None:
        for each in keyed.of(filter(self.shares, self._present.values())).values():
            each.merge_ranks()

    def _check_announced(self, tensor: Tensor) -> None:
        if tensor in self._reduced:
            raise ConflictError(
                f"The first part of {self._name(tensor)} was taken after the forward pass, when "
                "DistributedDataParallel was already waiting for a dense gradient. Evaluate "
                "optimgr.part(p)[...] once before training, on every rank."
            )

    # Catching up

    def _catch_up(self) -> bool:
        """Says whether the reducer was built anew."""
        if not (self._stale or self._ask_for_parts):
            return False
        changed, self._stale, self._ask_for_parts = self._stale, False, False
        try:
            if changed:
                self._take_stock(all_values=False)
            changed |= self._agree_on_parts()
        except BaseException:
            self._stale, self._ask_for_parts = changed, True
            raise
        return changed and self._rebuild()

    def _take_stock(self, *, all_values: bool) -> None:
        present, buffers = self._survey(), reducer.shared_buffers(self.ddp)
        new = {n: p for n, p in present.items() if all_values or self._shapes.get(p) != p.shape}
        facts = [
            f"{name!r} ({tuple(tensor.shape)}, {tensor.dtype}, requires_grad={tensor.requires_grad}"
            f"{', new' if name in new else ''})"
            for name, tensor in (*present.items(), *buffers.items())
        ]
        agree(self.ddp.process_group, "has a model", facts)
        averaging.broadcast(self.ddp.process_group, [*new.values(), *buffers.values()])
        self._present, self._shapes = present, {p: p.shape for p in present.values()}
        self._parted.intersection_update(self._shapes)
        self._sort()

    def _agree_on_parts(self) -> bool:
        """Says whether any parameter has its first part on any rank."""
        ours = [n for n, p in self._present.items() if p not in self._parted and parts.has_any(p)]
        shares = self._agree("ran a forward pass after a change or with new parts", ours)
        names = {name for theirs in shares for name in theirs}
        self._parted.update(self._present[name] for name in names)
        return bool(names)

    def _rebuild(self) -> bool:
        # Where DDP allows unused parameters, some loops toggle them by hand at each step.
        kept = self._kept if self.ddp.find_unused_parameters else ()
        dense = (x for x in reducer.own_parameters(self.ddp).items() if x[1] not in self._parted)
        members = {name: p for name, p in dense if p.requires_grad or p in kept}
        with reducer.requiring_grad(members.values()):
            # Resizing gives a parameter another accumulator, even if its shape stays.
            accumulators = [get_gradient_edge(tensor).node for tensor in members.values()]
            if outdated := accumulators != self._accumulators:
                reducer.rebuild(self.ddp, members, accumulating=self._accumulating)
        self._accumulators = accumulators
        self._reduced, self._kept = set(members.values()), set(members.values())
        self._sort()
        return outdated

    def _sort(self) -> None:
        """Decide which of the parameters that the reducer lacks are apart."""
        inside = set(reducer.own_parameters(self.ddp).values())
        rest = [tensor for tensor in self._present.values() if tensor not in self._reduced]
        self._idle = [p for p in rest if p in inside and not (p.requires_grad or p in self._parted)]
        idle = set(self._idle)
        self._averager.serve([tensor for tensor in rest if tensor not in idle])
        for tensor in self._reduced:
            if parts.has_any(tensor):
                self._averager.watch(tensor)

    def _survey(self) -> dict[str, Tensor]:
        present = reducer.own_parameters(self.ddp)
        seen = set(present.values())
        for position, guests in enumerate(self.guests):
            for name, tensor in guests.items():
                if tensor not in seen:
                    present[f"{name} (of manager {position})"] = tensor
                    seen.add(tensor)
        return present

    def _agree(self, doing: str, share: Any) -> list[Any]:
        return agree(self.ddp.process_group, doing, share=share, remedy=_PARTS_EVERYWHERE)

    def _name(self, tensor: Tensor) -> str:
        names = (repr(name) for name, other in self._present.items() if other is tensor)
        return next(names, "a parameter")
