"""What a run can be told, and the seeded data that follows from it."""

from collections.abc import Iterable

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter


class UsageError(Exception):
    """The command cannot run as asked. The message is one line."""


@attrs.frozen(kw_only=True)
class Settings:
    """The sizes and choices of one run of one workload. A size that it does not use is 0."""

    steps: int
    warmup: int = 3
    tensors: int = 0
    size: int = 0
    active: int = 0
    churn: int = 0
    rows: int = 0
    window: int = 0
    optimizer: str = "adamw"
    dtype: str = "float32"
    backend: str = "auto"
    device: str = "cpu"
    seed: int = 0

    @property
    def rounds(self) -> int:
        return self.warmup + self.steps


class Stream:
    """Random numbers that depend on the seed and the stream's name, and not on the device."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.rng = np.random.default_rng([settings.seed, *name.encode()])
        self._device, self._dtype = settings.device, getattr(torch, settings.dtype)

    def values(self, *shape: int) -> Tensor:
        """Uniform between -1 and 1."""
        values = torch.empty(shape, dtype=torch.float32)
        self.rng.random(dtype=np.float32, out=values.numpy())
        return values.mul_(2).sub_(1).to(self._device, self._dtype)

    def distinct(self, count: int, *, below: int) -> list[int]:
        return list(self.rng.choice(below, count, replace=False).tolist())

    def indices(self, count: int, *, below: int) -> Tensor:
        """Unsorted, and free to repeat."""
        return torch.from_numpy(self.rng.integers(below, size=count)).to(self._device)

    def skewed(self, count: int, *, below: int) -> Tensor:
        """Indices whose frequency falls as 1/rank, with the ranks scattered by a prime."""
        ranks = (below ** self.rng.random(count)).astype(np.int64)
        return torch.from_numpy(ranks * 7919 % below).to(self._device)

    def mask(self, count: int, *, length: int) -> Tensor:
        """True in exactly `count` places."""
        mask = torch.zeros(length, dtype=torch.bool)
        mask[self.distinct(count, below=length)] = True
        return mask.to(self._device)


def parameters(rows: Tensor) -> list[Parameter]:
    """One parameter for each row, in storage of its own as in a real model."""
    # Iterating would make all the views at once, and leave holes in the heap when they go.
    return [Parameter(rows[i].clone()) for i in range(len(rows))]


def set_gradients(params: Iterable[Tensor], gradients: Iterable[Tensor]) -> None:
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient


@torch.no_grad()
def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
