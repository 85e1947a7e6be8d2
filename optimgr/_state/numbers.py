"""Step counts and scalars. The host remembers those on a device, so as not to wait for them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from optimgr._native.tensors import add_to_each, fill_each, increment_versions, version_of
from optimgr._optimizers.rule import Entry

_known = WeakTensorKeyDictionary()  # A version, and the number that goes with it.


def number_in(held: Any) -> float:
    if not isinstance(held, Tensor) or held.is_cpu:
        return float(held)
    version, number = _known.get(held, (0, 0))
    if not version or version != version_of(held):
        remember(held, number := float(held))
    return float(number)


def steps_in(entry: Entry) -> int:
    return int(number_in(entry.get("step", 0)))


def remember(held: Any, number: float) -> Any:
    """Returns `held`, which has that number."""
    if _is_on_device(held) and not held.is_inference():
        if not version_of(held):  # That stands for an unknown one.
            increment_versions([held])
        _known[held] = version_of(held), number
    return held


def is_wide(scalar: Any) -> bool:
    """Whether it is kept in float64."""
    return not isinstance(scalar, Tensor) or scalar.dtype is torch.float64


def show(entry: Entry, values: Mapping[str, float]) -> None:
    """Write numbers into an entry that has their keys, in place where they are tensors."""
    for key, number in values.items():
        if isinstance(held := entry.get(key), Tensor):
            remember(held.fill_(number), number)
        elif held is not None:
            entry[key] = type(held)(number)


def show_each(entries: Sequence[Entry], key: str, numbers: Sequence[float]) -> None:
    """One for each entry, in a few launches."""
    on_device = {}
    for entry, number in zip(entries, numbers, strict=True):
        if _is_on_device(entry[key]):
            on_device[entry[key]] = number
        else:
            show(entry, {key: number})
    if on_device:
        fill_each(list(on_device), list(on_device.values()))
    for held, number in on_device.items():
        remember(held, number)


def tick(entries: Sequence[Entry], counts: Sequence[int]) -> None:
    """Add one to each entry's count, which makes it the matching one of `counts`."""
    others = []
    for entry, count in zip(entries, counts, strict=True):
        if not isinstance(step := entry["step"], Tensor):
            entry["step"] += 1
        elif step.is_cpu and step.is_floating_point():
            step.fill_(step.item() + 1)  # It takes half as long as adding.
        else:
            others.append((step, count))
    if others:
        add_to_each([step for step, _ in others], 1)
    for step, count in others:
        remember(step, count)


def _is_on_device(held: Any) -> bool:
    return isinstance(held, Tensor) and not held.is_cpu
