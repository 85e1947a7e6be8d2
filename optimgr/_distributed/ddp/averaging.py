"""Averaging, at the end of a backward pass, the gradients that DDP's reducer does not.

It cannot wait for the step: clipping and GradScaler read gradients before that, and ranks that
saw different ones would scale by different factors or skip different steps.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optimgr._distributed.ddp import regions
from optimgr._native import reducer
from optimgr._native.tensors import add_gradient_hook, gradient_hooks, run_own_gradient_hooks


class Averager:
    """It calls `finish` once after each backward pass that DDP would synchronise.

    A rank learns of the pass from the wrapper's outputs or from a gradient that arrives, whichever
    is first, so that one that touches none of `tensors` takes part too.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        finish: Callable[[], None],
        check: Callable[[Tensor], None],
    ) -> None:
        self._ddp, self._finish, self._check = ddp, finish, check
        self.tensors: list[Tensor] = []  # In the same order on every rank.
        self._watched: set[Tensor] = set()
        self._steps = 0
        self._synchronises: bool | None = None  # As of the last forward pass since a step.
        self._queued = False
        self._local: set[Tensor] = set()  # Those whose gradient has a share of this rank's own.

    def serve(self, tensors: list[Tensor]) -> None:
        for tensor in self._watched.difference(tensors):
            gradient_hooks(tensor).pop(self, None)
        self.tensors, self._watched = tensors, set()
        self._local.intersection_update(tensors)
        for tensor in tensors:
            self.watch(tensor)

    def watch(self, tensor: Tensor) -> None:
        self._watched.add(tensor)
        add_gradient_hook(tensor, self, self._gradient_arrived)

    def expect_backward(self, outputs: list[Tensor]) -> None:
        self._synchronises, self._queued = self._ddp.require_backward_grad_sync, False
        for output in outputs if self._synchronises else ():
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(lambda _: self._queue())

    def end_step(self) -> Tensor | None:
        """A tensor whose gradient is still this rank's own, if there is one."""
        for tensor in self._local:
            if tensor.grad is not None:
                return tensor
        self._steps += 1
        self._synchronises, self._queued = None, False
        self._local.clear()
        return None

    def average(self, tensors: list[Tensor]) -> None:
        if not tensors:
            return
        ddp, queued, self._queued = self._ddp, self._queued, True
        try:
            moment = None if reducer.has_uneven_inputs(ddp) else self._steps
            with torch.no_grad():
                regions.average(ddp.process_group, ddp.device, tensors, moment)
            for tensor in tensors:
                if tensor.grad is not None:
                    run_own_gradient_hooks(tensor)
        finally:
            self._queued = queued
        self._local.difference_update(tensors)

    def _gradient_arrived(self, tensor: Tensor) -> None:
        if not dist.is_initialized():
            return
        if self._synchronises:
            self._check(tensor)
        self._local.add(tensor)
        if self._synchronises is not False and self._ddp.require_backward_grad_sync:
            self._queue()

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            # Twice, so as to come after the reducer, which queues its own end later in the pass.
            reducer.after_backward(lambda: reducer.after_backward(self._run))

    def _run(self) -> None:
        try:
            self._finish()
        finally:
            self._queued = False
