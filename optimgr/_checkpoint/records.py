"""Records as the plain data that `torch.load(weights_only=True)` reads, and back."""

from types import UnionType
from typing import Any, get_args, get_origin

import attrs


def to_plain(value: Any) -> Any:
    if attrs.has(type(value)):
        wanted = attrs.asdict(value, recurse=False, filter=lambda f, v: _is_required(f) or bool(v))
        return to_plain(wanted)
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
        if odd := [k for k in fields.keys() ^ given if k in given or _is_required(fields[k])]:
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


def _is_required(field: "attrs.Attribute[Any]") -> bool:
    return field.default is attrs.NOTHING
