"""The step counts of loose state, read without waiting for a device.

A fused optimizer keeps each count on its parameter's device. What was last written there is
remembered with the tensor's version, which any other write changes.
"""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from optimgr._native.tensors import add_to_each, version_of
from optimgr._optimizers.rule import Entry

_written = WeakTensorKeyDictionary()


def steps_in(entry: Entry) -> int:
    step = entry.get("step", 0)
    if isinstance(step, Tensor) and not step.is_cpu:
        version, count = _written.get(step, (None, 0))
        if version and version == version_of(step):
            return int(count)
    return int(step)


def tick(entries: list[Entry], counts: list[int]) -> None:
    """Add one to each entry's count, which makes it the matching one of `counts`."""
    if tensors := [entry["step"] for entry in entries if isinstance(entry["step"], Tensor)]:
        add_to_each(tensors, 1)
    for entry, count in zip(entries, counts, strict=True):
        if not isinstance(step := entry["step"], Tensor):
            entry["step"] += 1
        elif not step.is_cpu:
            _written[step] = version_of(step), count
