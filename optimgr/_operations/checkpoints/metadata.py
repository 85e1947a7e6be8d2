"""What a checkpoint holds beside torch's `state` and `param_groups`.

A parameter's *position* is its place in `param_groups`, counted across all groups.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import attrs
from attrs.validators import deep_iterable, deep_mapping, instance_of, optional
from torch import Tensor

from optimgr._errors import InvalidValueError

VERSION = 1


def _a(kind: Any) -> Any:
    return attrs.field(validator=instance_of(kind))


def _list_of(kind: type) -> Any:
    return attrs.field(validator=deep_iterable(instance_of(kind), instance_of(list)))


def _dict_of(key: type, value: type) -> Any:
    return attrs.field(
        validator=deep_mapping(instance_of(key), instance_of(value), instance_of(dict))
    )


@attrs.frozen(kw_only=True)
class Kind:
    """What many parameters have in common."""

    shape: list[int] = _list_of(int)
    dtype: str = _a(str)
    state: str = _a(str)  # An outline.


@attrs.frozen(kw_only=True)
class GroupFacts:
    size: int = _a(int)
    keys: list[Any] = _a(list)
    label: str = _a(str)
    start: dict[str, Any] = _a(dict)
    ancestor: int = _a(int)


@attrs.frozen(kw_only=True)
class Grids:
    """A parameter's clocks by cell."""

    ticks: Tensor = _a(Tensor)
    scalars: dict[str, Tensor] = _dict_of(str, Tensor)


@attrs.frozen(kw_only=True)
class Template:
    """The schedulers' share of the last group that was removed."""

    ancestor: int = _a(int)
    options: dict[str, Any] = _a(dict)
    entries: list[Any] = _a(list)
    position: list[int] | None = _a(list | None)


@attrs.frozen(kw_only=True, eq=False)
class Metadata:
    """Each field is described in docs/checkpoints.md. Changing one takes a new `VERSION`."""

    optimizer: str = _a(str)
    names: list[str] = _list_of(str)
    given: list[int] = _list_of(int)
    generated: list[int] = _list_of(int)
    membership_changed: bool = _a(bool)
    issuer: str = _a(str)
    unmanaged: dict[str, bool] = _dict_of(str, bool)
    departed: list[str] = _list_of(str)

    kinds: list[Kind] = _list_of(Kind)
    kind_of: list[int] = _list_of(int)
    other_state: dict[str, str] = _dict_of(str, str)
    other_keys: dict[str, str] = _dict_of(str, str)
    steps: float = _a(float)

    groups: list[GroupFacts] = _list_of(GroupFacts)
    labels_issued: int = _a(int)
    last_start: dict[str, Any] = _a(dict)
    last_removed: Template | None = attrs.field(validator=optional(instance_of(Template)))

    frozen: list[int] = _list_of(int)
    no_grad: list[int] = _list_of(int)
    offloaded: list[int] = _list_of(int)
    held: list[str] = _list_of(str)

    regional: list[int] = _list_of(int)
    clocks: dict[int, Grids] = _dict_of(int, Grids)
    frozen_cells: dict[int, Tensor] = _dict_of(int, Tensor)

    def __attrs_post_init__(self) -> None:
        count = len(self.names)
        if not count == len(self.kind_of) == sum(group.size for group in self.groups):
            raise ValueError("names, kinds and groups disagree on the number of parameters")
        _check_range(self.kind_of, len(self.kinds))
        for positions in (self.given, self.generated, self.frozen, self.no_grad, self.offloaded):
            _check_range(positions, count)
        _check_range([*self.regional, *self.clocks, *self.frozen_cells], count)
        grids = [(i, g) for i, c in self.clocks.items() for g in (c.ticks, *c.scalars.values())]
        for position, grid in (*grids, *self.frozen_cells.items()):
            if list(grid.shape) != self.kinds[self.kind_of[position]].shape[: grid.ndim]:
                raise ValueError(f"a grid does not fit the shape of {self.names[position]!r}")

    def encode(self) -> tuple[int, dict[str, Any]]:
        """A tuple, because torch.distributed.checkpoint stores and loads one of those whole."""
        return VERSION, _fields(self) | {
            "kinds": list(map(_fields, self.kinds)),
            "groups": list(map(_fields, self.groups)),
            "last_removed": self.last_removed and _fields(self.last_removed),
            "clocks": {position: _fields(grids) for position, grids in self.clocks.items()},
        }

    @classmethod
    def decode(cls, encoded: Any) -> "Metadata":
        if not (isinstance(encoded, tuple | list) and encoded and type(encoded[0]) is int):
            damaged("its metadata does not begin with a format version")
        if encoded[0] > VERSION:
            raise InvalidValueError(
                f"This checkpoint has format version {encoded[0]}, and this optimgr reads "
                f"versions up to {VERSION}. Upgrade optimgr."
            )
        if encoded[0] < 1:
            damaged(f"there is no format version {encoded[0]}")
        try:
            _, fields = encoded
            records = {
                "kinds": [Kind(**kind) for kind in fields["kinds"]],
                "groups": [GroupFacts(**group) for group in fields["groups"]],
                "last_removed": fields["last_removed"] and Template(**fields["last_removed"]),
                "clocks": {i: Grids(**grids) for i, grids in fields["clocks"].items()},
            }
            return cls(**fields | records)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            damaged(f"its metadata is invalid ({type(error).__name__}: {error.args[0]!s:.200})")


def damaged(cause: str) -> NoReturn:
    raise InvalidValueError(
        f"This checkpoint is damaged: {cause}. Pass all that state_dict() returned, or use an "
        "earlier checkpoint."
    )


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def outline(value: Any) -> str:
    """The keys, lengths and dtypes in nested state. It shows whether all of it has arrived."""
    if isinstance(value, Tensor):
        return dtype_name(value)
    if isinstance(value, Mapping):
        items = [repr(k) if k == "step" else f"{k!r}:{outline(v)}" for k, v in value.items()]
        return "{" + ",".join(sorted(items)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(outline, value)) + "]"
    return ""


def total_steps(entries: Iterable[Any]) -> float:
    """The sum of all step counts. It shows whether anything has trained since a save."""
    counts = (entry.get("step") for entry in entries if isinstance(entry, Mapping))
    return sum((float(count) for count in counts if is_count(count)), 0.0)


def is_count(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _fields(record: Any) -> dict[str, Any]:
    return attrs.asdict(record, recurse=False)


def _check_range(indices: list[int], count: int) -> None:
    if indices and not 0 <= min(indices) <= max(indices) < count:
        raise ValueError("an index is out of range")
