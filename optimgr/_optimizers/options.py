"""Where a group's options enter a kernel: they are read once, checked, and made a record."""

import struct
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

Group = Mapping[str, Any]


class KernelOptions:
    """The options that one kernel takes. The dtype of their `record` selects its arithmetic.

    Args:
        name: It sets the record apart from another with the same options.
        numbers: Their names, which spaces separate. `betas` comes first, and is `beta1`, `beta2`.
        flags: The same for those that are read by their truth, as torch reads them.
        everything_on: Values under which a self-check reaches every branch.
    """

    def __init__(self, name: str, numbers: str, flags: str, everything_on: Group) -> None:
        self.everything_on = {"weight_decay": 0.3, "maximize": True, **everything_on}
        self._has_betas = numbers.startswith("betas")
        self._read = itemgetter(*numbers.removeprefix("betas").split(), *flags.split())
        fields = [(key, "d") for key in numbers.replace("betas", "beta1 beta2").split()]
        fields += [(key, "?") for key in flags.split()]
        self.names = [key for key, _ in fields]
        self.record = np.dtype([*fields, (f"is_{name}", "?")], align=True)
        self._write = struct.Struct("".join(code for _, code in fields)).pack_into

    def write(self, group: Group, records: bytearray, row: int) -> tuple[Any, ...] | None:
        """Fill in one record, and return its values. None if no kernel can step the group."""
        try:
            if obstacle(group):
                return None
            values = (*group["betas"], *self._read(group)) if self._has_betas else self._read(group)
            self._write(records, row * self.record.itemsize, *values)
        except (KeyError, TypeError, struct.error):
            return None
        return values


def obstacle(group: Group) -> str | None:
    """Why no kernel can step a group, if none can."""
    if group.get("capturable") or group.get("differentiable"):
        return "capturable=True" if group.get("capturable") else "differentiable=True"
    if isinstance(rate := group.get("lr"), Tensor) and not rate.is_cpu:
        return "lr is a tensor on a device"
    return None
