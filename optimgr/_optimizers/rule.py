"""All that is known of one optimizer class, and the questions that the rest may ask about it."""

import functools
import struct
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError

Group = Mapping[str, Any]
Entry: TypeAlias = dict[str, Any]  # What `optimizer.state` has for one parameter.


class Kernel:
    """The options that one kernel takes. The dtype of their `record` selects its arithmetic.

    Spaces separate the names of `numbers`, with `betas` first, and of `flags`, which are read by
    their truth. With all flags and the values in `on`, a self-check reaches every branch.
    """

    def __init__(self, numbers: str, flags: str = "", **on: float) -> None:
        flags = f"maximize {flags}"
        self.everything_on = {"weight_decay": 0.3, **dict.fromkeys(flags.split(), True), **on}
        self._has_betas = numbers.startswith("betas")
        self._read = itemgetter(*numbers.removeprefix("betas").split(), *flags.split())
        fields = [(key, "d") for key in numbers.replace("betas", "beta1 beta2").split()]
        self._numbers = len(fields)
        fields += [(key, "?") for key in flags.split()]
        self.names = [key for key, _ in fields]
        self.record = np.dtype(fields, align=True)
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
        # Set by hand, such values make torch raise or take another branch.
        is_odd = min(values[: self._numbers]) < 0 or (self._has_betas and max(values[:2]) >= 1)
        return None if is_odd else values


def obstacle(group: Group) -> str | None:
    """Why no kernel can step a group, if none can."""
    if group.get("capturable") or group.get("differentiable"):
        return "capturable=True" if group.get("capturable") else "differentiable=True"
    if isinstance(rate := group.get("lr"), Tensor) and not rate.is_cpu:
        return "lr is a tensor on a device"
    return None


class Reading(NamedTuple):
    """Both come from one look, since a kernel writes to each plane that its options call for."""

    options: NDArray[np.void]
    needed: Ints  # A bit for each plane, or -1 where no kernel can step the group.


@attrs.frozen
class Plane:
    """A state tensor with one value for each of the parameter's."""

    key: str
    when: str | None = None  # The option that switches it on.
    fresh: str | None = None  # The option that holds its first value, where that is not zero.


@attrs.frozen(kw_only=True, eq=False)
class Rule:
    """The defaults describe a class about which nothing is known."""

    name: str
    stock: bool = False  # One of torch's own classes, exactly.
    declared: bool = False  # Stock or registered: its state holds plain tensors, by parameter.
    elementwise: bool = False
    by_rows: bool = False  # Takes sparse gradients only, so regions are whole rows.
    takes_sparse: bool = False
    couples_tensors: bool = False
    only_matrices: bool = False
    eager: bool = False  # Makes state in its constructor, not in its first step.
    counts_steps: bool = True  # Has a "step" in its state.
    scalars: tuple[str, ...] = ()  # Further state that is one number per tensor.
    planes: tuple[Plane, ...] = ()
    kernel: Kernel | None = None

    # What it can do

    @property
    def is_understood(self) -> bool:
        """Whether each parameter's step and state are known to be its own affair."""
        return (self.stock or self.elementwise) and not self.couples_tensors

    def refuse_if_coupled(self, action: str) -> None:
        if self.couples_tensors:
            raise ConflictError(
                f"{self.name} keeps one history for all its parameters, so it cannot {action}. "
                "Build a new optimizer on the parameters that should train."
            )

    def why_not_regions(self, depth: int) -> str | None:
        """Why a region that cuts `depth` dimensions cannot train as under its own optimizer."""
        if self.elementwise:
            too_deep = self.by_rows and depth > 1
            return f"{self.name} works by rows. Pick whole rows, or use Adam." if too_deep else None
        if self.declared or self.couples_tensors:
            remedy = "Use whole tensors, or Adam or the like."
            return f"{self.name} couples the elements of a tensor. {remedy}"
        return (
            f"{self.name} is not known to update each element on its own. If it does, call "
            f"optimgr.register_optimizer({self.name}, elementwise=True)."
        )

    def steps_sparse(self, group: Group) -> bool:
        """Whether its own code takes a sparse gradient. That of an unknown class may well."""
        plain = self.by_rows or not (group.get("weight_decay") or group.get("fused"))
        return (self.takes_sparse and plain) or not (self.stock or self.elementwise)

    def needs_equal_ages(self, groups: list[dict[str, Any]]) -> bool:
        """Fused SGD cannot take a first step and a later one in the same call."""
        return self.elementwise and not self.counts_steps and any(g.get("fused") for g in groups)

    # Its options

    @property
    def record(self) -> np.dtype[np.void]:
        """The dtype of the options that its kernel takes."""
        assert self.kernel is not None
        return self.kernel.record

    def read(self, groups: Mapping[int, Any]) -> Reading:
        """The `options` of some groups, each in the row of its key."""
        assert self.kernel is not None
        size, (always, switched) = max(groups, default=0) + 1, self._switches
        records, needed = bytearray(size * self.kernel.record.itemsize), [-1] * size
        for key, group in groups.items():
            if (values := self.kernel.write(group.options, records, key)) is not None:
                needed[key] = always
                for bit, position in switched:
                    needed[key] |= bit if values[position] else 0
        return Reading(np.frombuffer(records, self.kernel.record), np.array(needed, np.int64))

    def needed(self, group: Group) -> int:
        """A bit for each listed plane that a group's options call for."""
        wanted = (plane.when is None or group.get(plane.when) for plane in self.planes)
        return sum(1 << bit for bit, is_wanted in enumerate(wanted) if is_wanted)

    @functools.cached_property
    def _switches(self) -> tuple[int, list[tuple[int, int]]]:
        """The planes that are always needed, and each other's bit with its option's position."""
        names, planes = self.kernel.names if self.kernel else [], enumerate(self.planes)
        return self.needed({}), [(1 << bit, names.index(p.when)) for bit, p in planes if p.when]

    # Its state

    def fresh_value(self, key: str, group: Group, dtype: torch.dtype) -> complex:
        """What a newly built optimizer has in the plane `key`."""
        option = next((plane.fresh for plane in self.planes if plane.key == key), None)
        value = 0.0 if option is None else float(group[option])
        return complex(value, value) if dtype.is_complex else value

    def is_plane(self, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether an item of the state of a parameter of `shape` has a value for each element."""
        shaped = isinstance(value, Tensor) and value.shape == shape
        return shaped and not self.is_scalar(key, value, shape)

    def is_scalar(self, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether an item of the state of a parameter of `shape` is one number for all of it."""
        if isinstance(value, Tensor):
            return key == "step" or key in self.scalars or (value.ndim == 0 and len(shape) > 0)
        return isinstance(value, int | float)

    def steps_taken(self, entry: Entry) -> int:
        """For one that counts none: its first step, which makes the planes, is unlike the rest."""
        return int(any(entry.get(plane.key) is not None for plane in self.planes))


def new_step(count: float, group: Group, device: torch.device) -> Tensor:
    """A step count with the dtype and device that torch's optimizers give it."""
    wide = torch.get_default_dtype() is torch.float64 and not group.get("fused")
    on_device = group.get("fused") or group.get("capturable")
    dtype = torch.float64 if wide else torch.float32
    return torch.full((), count, dtype=dtype, device=device if on_device else "cpu")
