"""What a checkpoint holds beside torch's `state` and `param_groups`.

A parameter's *position* is its place in `param_groups`, counted across all groups.
"""

from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Any, cast, get_args, get_origin

import attrs
import torch
from torch import Tensor

from optimgr._formats import CHECKPOINT, damaged


@attrs.frozen(kw_only=True)
class Kind:
    """What many parameters have in common."""

    shape: list[int]
    dtype: str
    state: str  # An outline.


@attrs.frozen
class GroupFacts:
    size: int
    keys: list[Any]
    label: str
    start: dict[str, Any]
    ancestor: int


@attrs.frozen(kw_only=True)
class Grids:
    """A parameter's clocks by cell."""

    ticks: Tensor
    scalars: dict[str, Tensor]


@attrs.frozen(kw_only=True)
class Template:
    """The schedulers' share of the last group that was removed."""

    ancestor: int
    options: dict[str, Any]
    entries: list[Any]
    position: list[int] | None


@attrs.frozen(kw_only=True, eq=False)
class Metadata:
    """Each field is described in docs/checkpoints.md.

    One with a default is left out while it is empty. Any other change takes a new version.
    """

    optimizer: str
    names: list[str]
    given: list[int]
    generated: list[int]
    membership_changed: bool
    issuer: str
    unmanaged: dict[str, bool]
    departed: list[str]

    kinds: list[Kind]
    kind_of: list[int]
    other_state: dict[str, str]
    other_keys: dict[str, str]
    steps: float

    groups: list[GroupFacts]
    labels_issued: int
    last_start: dict[str, Any]
    last_removed: Template | None
    group_state: list[Any] = attrs.Factory(list)

    frozen: list[int]
    no_grad: list[int]
    offloaded: list[int]
    held: list[str]
    padding_rows: dict[str, int | None]
    norm_groups: dict[str, int] = attrs.Factory(dict)

    regional: list[int]
    clocks: dict[int, Grids]
    frozen_cells: dict[int, Tensor]
    ids: dict[int, str] = attrs.Factory(dict)
    warmups: dict[int, list[int]] = attrs.Factory(dict)

    def __attrs_post_init__(self) -> None:
        count = len(self.names)
        if not count == len(self.kind_of) == sum(group.size for group in self.groups):
            raise ValueError("names, kinds and groups disagree on the number of parameters")
        positions = [*self.given, *self.generated, *self.frozen, *self.no_grad, *self.offloaded]
        positions += [*self.regional, *self.clocks, *self.frozen_cells, *self.ids, *self.warmups]
        for indices, end in (self.kind_of, len(self.kinds)), (positions, count):
            if indices and not 0 <= min(indices) <= max(indices) < end:
                raise ValueError("an index is out of range")
        grids = [(i, g) for i, c in self.clocks.items() for g in (c.ticks, *c.scalars.values())]
        for position, grid in (*grids, *self.frozen_cells.items()):
            if list(grid.shape) != self.kinds[self.kind_of[position]].shape[: grid.ndim]:
                raise ValueError(f"a grid does not fit the shape of {self.names[position]!r}")
        # A kernel takes them as they are.
        ticks, cells = [each.ticks for each in self.clocks.values()], self.frozen_cells.values()
        if any(t.dtype != torch.int32 or t.layout != torch.strided or (t < 0).any() for t in ticks):
            raise ValueError("step counts by cell must be int32, and at least 0")
        if any(grid.dtype != torch.bool for grid in cells):
            raise ValueError("frozen cells must have the dtype bool")
        if not all(len(at) == 2 and 0 <= at[0] < at[1] <= 1 << 53 for at in self.warmups.values()):
            raise ValueError("a warm-up is not between its start and its end")
        if min(self.norm_groups.values(), default=1) < 1:
            raise ValueError("a GroupNorm has no groups")

    def encode(self) -> tuple[int, dict[str, Any]]:
        return CHECKPOINT.encode(to_plain(self))

    @classmethod
    def decode(cls, encoded: Any) -> "Metadata":
        fields = CHECKPOINT.decode(encoded)
        try:
            return cast(Metadata, from_plain(cls, fields))
        except ValueError as error:
            damaged(f"its metadata is invalid ({error})")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def outline(value: Any) -> str:
    """The keys, lengths and dtypes in nested state. It shows whether all of it has arrived."""
    if isinstance(value, Tensor):
        return dtype_name(value.dtype)
    if isinstance(value, Mapping):
        items = [repr(k) if k == "step" else f"{k!r}:{outline(v)}" for k, v in value.items()]
        return "{" + ",".join(sorted(items)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(outline, value)) + "]"
    return ""


def total_steps(entries: Iterable[Any]) -> float:
    """The sum of all step counts. It shows whether anything has trained since a save."""
    counts = (entry.get("step", 0) for entry in entries if isinstance(entry, Mapping))
    return sum((float(count) for count in counts if is_count(count)), 0.0)


def is_count(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def to_plain(value: Any) -> Any:
    if attrs.has(type(value)):
        held = ((field, getattr(value, field.name)) for field in attrs.fields(type(value)))
        return {f.name: to_plain(item) for f, item in held if f.default is attrs.NOTHING or item}
    if type(value) is dict:
        return {key: to_plain(item) for key, item in value.items()}
    if type(value) is list and value and attrs.has(type(value[0])):
        return list(map(to_plain, value))
    return value


def from_plain(annotation: Any, value: Any, where: str = "it") -> Any:
    """`value` as what `annotation` describes. Raises `ValueError` if it is anything else."""
    container, inside = get_origin(annotation), get_args(annotation)
    if annotation is Any or (value is None and container is UnionType):
        return value
    if container is UnionType:  # Always `X | None`.
        return from_plain(inside[0], value, where)
    if attrs.has(annotation):
        fields = attrs.fields_dict(annotation)
        given = from_plain(dict, value, where).keys()
        needed = {key for key, field in fields.items() if field.default is attrs.NOTHING}
        if odd := (given - fields.keys()) | (needed - given):
            raise ValueError(f"{where} has lost or gained the fields {sorted(map(str, odd))}")
        return annotation(**{k: from_plain(fields[k].type, v, repr(k)) for k, v in value.items()})
    if not isinstance(value, container or annotation):
        raise ValueError(f"{where} holds a {type(value).__name__}")
    if container is list and not set(map(type, value)) <= set(inside):
        return [from_plain(inside[0], item, where) for item in value]
    if container is dict:
        keys, items = inside
        return {from_plain(keys, k, where): from_plain(items, v, where) for k, v in value.items()}
    return value
