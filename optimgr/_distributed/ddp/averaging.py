"""Averaging what DDP's reducer does not. What is sent has the size of regions, not of tensors.

It cannot wait for the step: clipping and GradScaler read gradients before that, and ranks that
saw different ones would scale by different factors or skip different steps.
"""

import json
import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from optimgr._errors import ConflictError
from optimgr._native import reducer
from optimgr._native.distributed import broadcast_together
from optimgr._native.tensors import Hook, add_gradient_hook, gradient_hooks, run_own_gradient_hooks
from optimgr._regions import Cells, Piece, Region, RegionGradient, Window, merged, pieces_of

Group: TypeAlias = "dist.ProcessGroup"
_DENSE = "dense"
_ALIGNMENT = 16  # The widest dtype's size, so that any can be read where it lies.


class Averager:
    """It calls `finish` once after each backward pass that DDP would synchronise.

    A rank learns of the pass from the wrapper's outputs or from a gradient that arrives, whichever
    is first, so that one that touches none of `tensors` takes part too.
    """

    def __init__(self, ddp: DDP, finish: Callable[[], None], check: Hook) -> None:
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
                average(ddp.process_group, ddp.device, tensors, moment)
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


def average(group: Group, device: torch.device, tensors: list[Tensor], moment: int | None) -> None:
    """Give each tensor the mean of the ranks' gradients, on the elements that any of them has.

    `moment` must be the same on all. Every rank adds in the same order, so all get the same bits.
    """
    listed, payload = list[tuple[int, Any]](), list[Tensor]()
    for position, tensor in enumerate(tensors):
        if (grad := tensor.grad) is None:
            continue
        if not (isinstance(grad, RegionGradient) or grad.is_sparse):
            listed.append((position, _DENSE))
            continue
        pieces = pieces_of(grad)
        listed.append((position, [_encode(piece.region, payload) for piece in pieces]))
        payload += [piece.values / group.size() for piece in pieces]
    received = gather(group, device, [moment, listed], payload)
    if len(moments := {theirs for (theirs, _), _ in received}) > 1:
        raise ConflictError(
            f"The ranks are at different steps, {sorted(moments)}, so one has left out a backward "
            "pass. A rank that touches nothing must still run one, if only from an empty part."
        )

    shares, dense = dict[int, list[list[Piece]]](), set()
    for (_, theirs), sent in received:
        items = iter(sent)
        for position, codes in theirs:
            if codes == _DENSE:
                dense.add(position)
                continue
            tensor = tensors[position]
            found = [_decode(code, items, tensor) for code in codes]
            pieces = [Piece(region, next(items).to(tensor.device)) for region in found]
            shares.setdefault(position, []).append(pieces)
    for position in sorted(dense):
        _average_whole(group, tensors[position])
    for position in shares.keys() - dense:
        tensors[position].grad = RegionGradient.of(tensors[position], _sum(shares[position]))


def join(
    group: Group, device: torch.device, tensors: list[Tensor], ours: list[list[Region]]
) -> list[list[Region]]:
    """For each tensor, the regions of all ranks."""
    payload: list[Tensor] = []
    listed = [(i, _encode(region, payload)) for i, regions in enumerate(ours) for region in regions]
    joined: list[list[Region]] = [[] for _ in tensors]
    for theirs, sent in gather(group, device, listed, payload):
        items = iter(sent)
        for position, code in theirs:
            joined[position].append(_decode(code, items, tensors[position]))
    return joined


def _sum(shares: list[list[Piece]]) -> list[Piece]:
    """Two at a time: a GPU adds three or more values for one element in no fixed order."""
    half = len(shares) // 2
    return merged([*_sum(shares[:half]), *_sum(shares[half:])]) if half else shares[0]


def _average_whole(group: Group, tensor: Tensor) -> None:
    own = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
    total = (own / group.size()).contiguous()
    dist.all_reduce(total, group=group)
    tensor.grad = total if tensor.is_contiguous() else torch.empty_like(tensor).copy_(total)


def _encode(region: Region, payload: list[Tensor]) -> Any:
    if isinstance(region, Window):
        return [(picked.start, picked.stop, picked.step) for picked in region.ranges]
    payload.append(region.flat if isinstance(region, Cells) else region.listed.flat)
    return region.depth


def _decode(code: Any, payload: Iterator[Tensor], tensor: Tensor) -> Region:
    if isinstance(code, int):
        return Cells(tensor.shape, code, next(payload).to(tensor.device))
    return Window(tensor.shape, tuple(range(*picked) for picked in code))


def broadcast(group: Group, tensors: list[Tensor]) -> None:
    """Give every rank the values of rank 0, unseen by a backward pass that is due."""
    if values := [torch.view_as_real(t.data) if t.is_complex() else t.data for t in tensors]:
        broadcast_together(group, values)


def gather(
    group: Group, device: torch.device, note: Any, tensors: list[Tensor]
) -> list[tuple[Any, list[Tensor]]]:
    """Each rank's `note`, which is plain data, and its tensors."""
    kinds = [(str(tensor.dtype).removeprefix("torch."), tensor.shape) for tensor in tensors]
    header = torch.frombuffer(bytearray(json.dumps([note, kinds]).encode()), dtype=torch.uint8)
    starts = _starts([header.nbytes, *(tensor.nbytes for tensor in tensors)])
    own = torch.tensor([len(header), starts[-1]], device=device)
    sizes = torch.stack(_all_gather(group, own)).tolist()
    message = torch.zeros(max(total for _, total in sizes), dtype=torch.uint8, device=device)
    for tensor, start in zip([header, *tensors], starts, strict=False):
        _view(message, start, tensor.dtype, list(tensor.shape)).copy_(tensor)
    messages = _all_gather(group, message)
    return [_unpack(theirs, length) for theirs, (length, _) in zip(messages, sizes, strict=True)]


def _unpack(message: Tensor, header_length: int) -> tuple[Any, list[Tensor]]:
    note, kinds = json.loads(message[:header_length].cpu().numpy().tobytes())
    kinds = [(getattr(torch, name), shape) for name, shape in kinds]
    starts = _starts([header_length, *(math.prod(shape) * t.itemsize for t, shape in kinds)])
    return note, [_view(message, at, *kind) for at, kind in zip(starts[1:], kinds, strict=False)]


def _starts(sizes: list[int]) -> list[int]:
    """Where each stretch of bytes starts, then where the last one ends."""
    return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]


def _view(message: Tensor, start: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
    return message[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _all_gather(group: Group, own: Tensor) -> list[Tensor]:
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group=group)
    return everyone
