"""One checkpoint for several optimizers. It has the form of one's with all their groups."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import attrs

from optimgr._checkpoint import reading
from optimgr._checkpoint.metadata import from_plain, to_plain
from optimgr._errors import InvalidValueError
from optimgr._formats import CHECKPOINT, damaged
from optimgr._table import METADATA_KEY, Tables

Saved = dict[Any, Any]
_FIELD = "optimizers"
_IN_PLACE = "state", "param_groups", METADATA_KEY


@attrs.frozen(kw_only=True)
class Share:
    """What one optimizer's checkpoint has beside its groups and the state of its parameters."""

    key: Any
    groups: int
    metadata: Any
    other_state: dict[Any, Any]
    other_keys: dict[Any, Any]


def join(tables: Tables, parts: list[Saved]) -> Saved:
    state, groups, shares, numbers = Saved(), [], [], count()
    for table, part in zip(tables, parts, strict=True):
        rest = dict(part["state"])
        for group in part["param_groups"]:
            renumbered = dict(zip(group["params"], numbers, strict=False))
            state |= {new: rest.pop(old) for old, new in renumbered.items() if old in rest}
            groups.append(reading.without(group, METADATA_KEY) | {"params": [*renumbered.values()]})
        size, others = len(part["param_groups"]), reading.without(part, *_IN_PLACE)
        shares.append(
            Share(
                key=table.key,
                groups=size,
                metadata=part.get(METADATA_KEY),
                other_state=rest,
                other_keys=others,
            )
        )
    metadata = CHECKPOINT.encode({_FIELD: to_plain(shares)})
    if groups:
        groups[0][METADATA_KEY] = metadata
    return {"state": state, "param_groups": groups, METADATA_KEY: metadata}


def split(tables: Tables, saved: Any) -> list[Any]:
    """A checkpoint for each. It also takes their separate ones, in the form that they came in."""
    if isinstance(saved, list | tuple) and tables[0].key is not None:
        return _matched(tables, dict(enumerate(saved)))
    if not isinstance(saved, Mapping):
        return [saved] * len(tables)
    if isinstance(tables[0].key, str) and "param_groups" not in saved and tables[0].key in saved:
        return _matched(tables, dict(saved))
    if (shares := _shares_in(saved)) is None and len(tables) == 1:
        return [saved]
    groups = reading.groups_of(saved)
    shares = shares or _shares_as_now(tables, saved, len(groups))
    if sum(share.groups for share in shares) != len(groups):
        damaged(f"{sum(s.groups for s in shares)} groups were saved, and it has {len(groups)}")
    if not isinstance(state := saved.get("state", {}), Mapping):
        damaged("it has no dict 'state'")
    state, parts = dict(state), {}
    for share in shares:
        own, groups = groups[: share.groups], groups[share.groups :]
        parts[share.key] = _part(share, own, state, is_whole=METADATA_KEY in saved)
    for key in state:
        damaged(f"it has state for a parameter {key!r} that no group lists")
    return _matched(tables, parts)


def _part(share: Share, groups: list[Any], state: Saved, *, is_whole: bool) -> Saved:
    """It takes its entries out of `state`. Names stay, and numbers start from 0 again."""
    entries, listed, numbers = {}, [], count()
    for group in groups:
        if not all(isinstance(key, int | str) for key in group["params"]):
            damaged("'params' must list each parameter's number or name once")
        keys = [key if isinstance(key, str) else next(numbers) for key in group["params"]]
        for old, new in zip(group["params"], keys, strict=True):
            if entry := reading.pop_entry(state, old):
                entries[new] = entry
        listed.append(reading.without(group, METADATA_KEY) | {"params": keys})
    part = {**share.other_keys, "state": entries | share.other_state, "param_groups": listed}
    if share.metadata is not None:
        (part if is_whole or not listed else listed[0])[METADATA_KEY] = share.metadata
    return part


def _shares_in(saved: Mapping[str, Any]) -> list[Share] | None:
    """A copy in a group counts only where names show that the first may have been dropped."""
    encoded = saved.get(METADATA_KEY)
    if encoded is None and "param_groups" in saved:
        groups = reading.groups_of(saved)
        if any(isinstance(key, str) for group in groups for key in group["params"]):
            encoded = next((group[METADATA_KEY] for group in groups if METADATA_KEY in group), None)
    fields = None if encoded is None else CHECKPOINT.decode(encoded)
    if not (isinstance(fields, dict) and _FIELD in fields):
        return None
    try:
        return list(from_plain(list[Share], fields[_FIELD]))
    except ValueError as error:
        damaged(f"its metadata is invalid ({error})")


def _shares_as_now(tables: Tables, saved: Mapping[str, Any], groups: int) -> list[Share]:
    sizes = [len(table.groups.records) for table in tables]
    if METADATA_KEY in saved or sum(sizes) != groups:
        raise InvalidValueError(
            f"This checkpoint is from one optimizer, and the manager has {len(tables)}. Pass a "
            "list with a checkpoint for each."
        )
    return [
        Share(key=table.key, groups=size, metadata=None, other_state={}, other_keys={})
        for table, size in zip(tables, sizes, strict=True)
    ]


def _matched(tables: Tables, parts: dict[Any, Any]) -> list[Any]:
    """By name where both have names, and else by position."""
    keys = [table.key for table in tables]
    if parts.keys() == set(keys):
        return [parts[key] for key in keys]
    if len(parts) != len(keys) or all(isinstance(key, str) for key in (*keys, *parts)):
        ours = "one" if keys == [None] else keys
        raise InvalidValueError(
            f"This checkpoint is for the optimizers {list(parts)}, and the manager has {ours}. "
            "Build it with the same ones."
        )
    return list(parts.values())
