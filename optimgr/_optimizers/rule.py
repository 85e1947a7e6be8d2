"""All that is known of one optimizer class, and the questions that the rest may ask about it."""

import functools
import struct
from collections.abc import Mapping
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._errors import ConflictError

Group = Mapping[str, Any]
Entry: TypeAlias = dict[str, Any]  # What `optimizer.state` has for one parameter.


_PAIRS, _OPTIONS = ("betas", "etas", "step_sizes"), attrgetter("options")


class Kernel:
    """The options that one kernel takes. The dtype of their `record` selects its arithmetic.

    Spaces separate the names of `numbers`, and of `flags`, which are read by their truth. A pair
    such as `betas` comes first, and becomes `beta1` and `beta2`. With all flags and the values in
    `on`, a self-check reaches every branch.

    A warm-up scales `lr`. Where that would change the state, the kernel takes a `pace` instead.
    """

    def __init__(self, numbers: str, flags: str = "", **on: Any) -> None:
        # A common field ends each record, or numba would warn that one is a subtype of another.
        given, switches = numbers.split(), [*flags.split(), "maximize"]
        decay = {"weight_decay": 0.3} if "weight_decay" in given else {}
        self.everything_on = {**decay, **dict.fromkeys(switches, True), **on}
        self._paced = "pace" if "pace" in given else "lr"
        self._pairs = [key for key in given if key in _PAIRS]
        self._read = itemgetter(*given[len(self._pairs) :], *switches)
        halves = [f"{key[:-1]}{half}" for key in self._pairs for half in (1, 2)]
        fields = [(key, "d") for key in (*halves, *given[len(self._pairs) :])]
        self._numbers, self._has_betas = len(fields), "betas" in given
        fields += [(key, "?") for key in switches]
        self.names = [key for key, _ in fields]
        self.record = np.dtype(fields, align=True)
        self._struct = struct.Struct("".join(code for _, code in fields) + "0d")  # Padded alike.

    def packed(self, group: Group) -> bytes | None:
        """Its record. None if no kernel can step the group, whatever the values."""
        try:
            if obstacle(group):
                return None
            given = group if self._paced == "lr" else {**group, "pace": 1.0}
            values: tuple[Any, ...] = self._read(given)
            for key in reversed(self._pairs):
                values = *group[key], *values
            return self._struct.pack(*values)
        except (KeyError, TypeError, struct.error):
            return None

    def usable(self, record: bytes) -> tuple[Any, ...] | None:
        """Its values. None for those that, set by hand, make torch raise or take another branch."""
        values = self._struct.unpack(record)
        is_odd = min(values[: self._numbers]) < 0 or (self._has_betas and max(values[:2]) >= 1)
        return None if is_odd else values

    def at_paces(
        self, options: NDArray[np.void], rows: Ints, paces: NDArray[np.float64]
    ) -> tuple[NDArray[np.void], Ints]:
        """Options with a record for each pace that a row is taken at, and the rows in those."""
        kinds, rows = np.unique(rows + 1j * paces, return_inverse=True)
        paced = options[kinds.real.astype(np.int64)]
        paced[self._paced] *= kinds.imag
        return paced, rows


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
    fresh: str | float = 0.0  # Its first value, or the option that holds it.

    @property
    def starts_late(self) -> bool:
        """Whether that is known only at an element's first step, since schedulers change it."""
        return self.fresh == "lr"


@attrs.frozen
class Scalar:
    """State that is one number for the whole parameter, beside the step count."""

    key: str
    fresh: str | float = 1.0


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
    has_only_momentum: bool = False  # It couples elements, yet its state can be cut and joined.
    eager: bool = False  # Makes state in its constructor, not in its first step.
    counts_steps: bool = True  # Has a "step" in its state.
    counts_on_device: bool = False  # Keeps it, and its scalars, with the parameter.
    picks_precision: bool = False  # Its state keeps its dtypes, whatever the parameter's becomes.
    wraps: bool = False  # It steps other optimizers, which have state of their own.
    saves_numbers: bool = False  # Its "step" is a Python number in checkpoints.
    scalars: tuple[Scalar, ...] = ()
    planes: tuple[Plane, ...] = ()
    kernel: Kernel | None = None

    # What it can do

    @property
    def is_understood(self) -> bool:
        """Whether each parameter's step and state are known to be its own affair."""
        return (self.stock or self.elementwise) and not self.couples_tensors

    @property
    def packs(self) -> bool:
        """Whether a kernel steps whole tensors, whose state may then be packed."""
        return self.kernel is not None and not self.by_rows

    def takes(self, tensor: Tensor) -> bool:
        return not self.only_matrices or tensor.ndim == 2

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
        if self.wraps or self.picks_precision:
            how = "steps another optimizer" if self.wraps else "may quantise its state in blocks"
            return f"{self.name} {how}. Use whole tensors, or Adam or the like."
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

    def moves_only_rows(self, group: Group) -> bool:
        """Whether that is a step of the rows under one count. SGD's momentum moves others too."""
        return self.takes_sparse and not group.get("momentum")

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
        return self._reading(
            tuple(groups), *map(self.kernel.packed, map(_OPTIONS, groups.values()))
        )

    @functools.lru_cache(8)  # noqa: B019  A rule that has a kernel is never freed.
    def _reading(self, keys: tuple[int, ...], *packed: bytes | None) -> Reading:
        """The same values give the very same arrays, which nobody may change."""
        assert self.kernel is not None
        size, (always, switched) = max(keys, default=0) + 1, self._switches
        records, needed = [bytes(self.kernel.record.itemsize)] * size, [-1] * size
        for key, record in zip(keys, packed, strict=True):
            if record and (values := self.kernel.usable(record)):
                records[key], needed[key] = record, always
                for bit, position in switched:
                    needed[key] |= bit if values[position] else 0
        options = np.frombuffer(bytearray().join(records), self.kernel.record)
        return Reading(options, np.array(needed, np.int64))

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
        """What a newly built optimizer has in the plane or scalar `key`."""
        items: tuple[Plane | Scalar, ...] = (*self.planes, *self.scalars)
        fresh = next((item.fresh for item in items if item.key == key), 0.0)
        value = float(group[fresh]) if isinstance(fresh, str) else fresh
        return complex(value, value) if dtype.is_complex else value

    @functools.cached_property
    def scalar_keys(self) -> tuple[str, ...]:
        return tuple(scalar.key for scalar in self.scalars)

    @functools.cached_property
    def plane_keys(self) -> tuple[str, ...]:
        return tuple(plane.key for plane in self.planes)

    @functools.cached_property
    def keys_by_need(self) -> list[tuple[list[str], set[str]]]:
        """By `needed`: the keys of those planes, and of a whole entry that has just those."""
        counts, bits = {*self.scalar_keys, *["step"] * self.counts_steps}, self.plane_keys
        needs = range(1 << len(bits))
        planes = ([key for i, key in enumerate(bits) if need >> i & 1] for need in needs)
        return [(keys, counts.union(keys)) for keys in planes]

    @functools.cached_property
    def starts_by_count(self) -> bool:
        """Whether fresh planes and a count of zero are all that a first step needs."""
        is_late = self.scalars or any(plane.starts_late for plane in self.planes)
        return self.kernel is not None and self.counts_steps and not is_late

    def new_count(self, number: Any, group: Group, device: torch.device) -> Any:
        """A step count or a scalar, with the type, dtype and device that its own code gives it."""
        if self.by_rows:
            return int(number)
        wide = torch.get_default_dtype() is torch.float64 and not group.get("fused")
        dtype = torch.float64 if wide else torch.float32
        return torch.full((), number, dtype=dtype, device=self.count_device(group, device))

    def count_device(self, group: Group, device: torch.device) -> torch.device:
        """Where its own code keeps the step count and scalars of a parameter on `device`."""
        on_device = self.counts_on_device or group.get("fused") or group.get("capturable")
        return device if on_device else torch.device("cpu")

    def is_plane(self, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether an item of the state of a parameter of `shape` has a value for each element."""
        shaped = isinstance(value, Tensor) and value.shape == shape
        return shaped and not self.is_scalar(key, value, shape)

    def is_scalar(self, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether an item of the state of a parameter of `shape` is one number for all of it."""
        if isinstance(value, Tensor):
            return key == "step" or key in self.scalar_keys or (value.ndim == 0 and len(shape) > 0)
        return isinstance(value, int | float)

    def divides(self, entry: Entry, shape: torch.Size) -> bool:
        """Whether each tensor is a plain plane or one number, so that elements can share it out."""

        def is_fit(item: Any, *, may_be_plane: bool) -> bool:
            if isinstance(item, dict | list | tuple):
                inside = item.values() if isinstance(item, dict) else item
                return all(is_fit(each, may_be_plane=False) for each in inside)
            if not isinstance(item, Tensor) or item.numel() == 1:
                return True
            return may_be_plane and item.shape == shape and type(item) in (Tensor, nn.Parameter)

        return all(is_fit(item, may_be_plane=True) for item in entry.values())

    def steps_taken(self, entry: Entry) -> int:
        """For one that counts none: its first step, which makes the planes, is unlike the rest."""
        return int(any(entry.get(plane.key) is not None for plane in self.planes))
