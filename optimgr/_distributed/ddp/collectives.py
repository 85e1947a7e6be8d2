"""Moving tensors of any sizes and dtypes between ranks, in few collectives."""

import json
import math
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optimgr._native.process_groups import broadcast_together

_ALIGNMENT = 16  # The widest dtype's size, so that any can be read where it lies.


def broadcast(group: "dist.ProcessGroup", tensors: list[Tensor]) -> None:
    """Give every rank the values of rank 0, unseen by a backward pass that is due."""
    values = [torch.view_as_real(t.data) if t.is_complex() else t.data for t in tensors]
    if values:
        broadcast_together(group, values)


def gather(
    group: "dist.ProcessGroup", device: torch.device, note: Any, tensors: list[Tensor]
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


def _all_gather(group: "dist.ProcessGroup", own: Tensor) -> list[Tensor]:
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group=group)
    return everyone
