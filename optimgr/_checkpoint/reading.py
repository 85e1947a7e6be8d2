"""Taking a saved dict apart, and refusing one that is damaged or did not arrive whole."""

import re
from ast import literal_eval
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any, NoReturn

import attrs

from optimgr._checkpoint.metadata import Metadata, outline, total_steps
from optimgr._errors import InvalidValueError
from optimgr._formats import damaged
from optimgr._table import MEMBER_KEYS, METADATA_KEY

_Dict = Mapping[str, Any]
_NUMBER = r"(0|[1-9]\d{0,17})"
_SPELT = re.compile(rf"{_NUMBER}|\({_NUMBER}(, {_NUMBER})+\)", re.ASCII)
WHOLE_ROUTE = (
    "set_optimizer_state_dict keeps only what the present optimizer has a place for. Give "
    "torch.distributed.checkpoint.load the manager itself, under the key that it was saved with."
)
_VOUCH = (
    f"If a stock optimizer saved it, delete saved['param_groups'][0][{METADATA_KEY!r}] and load it "
    "with strict=False."
)


@attrs.frozen(kw_only=True, eq=False)
class Checkpoint:
    """A checked view of a saved dict, whose tensors it shares. Lists go by position."""

    metadata: Metadata | None  # None for a stock optimizer's.
    names: list[str] | None
    entries: list[dict[str, Any]]
    options: list[dict[str, Any]]  # By group, as are `sizes`.
    sizes: list[int]
    named: bool  # Whether its groups carry "param_names".
    other_state: dict[Any, Any]  # What `state` holds under keys that are no parameters.
    other_keys: dict[Any, Any]  # What the dict holds beside what torch and optimgr put there.


def read(saved: _Dict, *, strict: bool) -> Checkpoint:
    groups = groups_of(saved)
    ids = list(chain.from_iterable(group["params"] for group in groups))
    if not all(isinstance(key, int | str) for key in ids) or len(set(ids)) < len(ids):
        damaged("'params' must list each parameter's number or name once")
    # get_optimizer_state_dict puts names in place of numbers, and drops the top-level metadata.
    renamed = any(isinstance(key, str) for key in ids)
    metadata = _metadata_of(saved, groups, renamed=renamed, strict=strict)
    if metadata is not None:
        _check_groups(metadata, groups, renamed=renamed)
        ids = metadata.names if renamed else ids
    # An empty one is left out of a distributed checkpoint. Metadata shows if that is all.
    if not isinstance(state := saved.get("state", metadata and {}), Mapping):
        damaged("it has no dict 'state'")
    state, others = dict(state), without(saved, "state", "param_groups", METADATA_KEY)
    checkpoint = Checkpoint(
        metadata=metadata,
        names=metadata.names if metadata else ids if renamed else _param_names(groups),
        entries=[pop_entry(state, key) for key in ids],
        options=[without(group, *MEMBER_KEYS, METADATA_KEY) for group in groups],
        sizes=[len(group["params"]) for group in groups],
        named=any("param_names" in group for group in groups),
        other_state=_as_outlined(state, metadata.other_state if metadata else {}),
        other_keys=_as_outlined(others, metadata.other_keys if metadata else {}),
    )
    _check_others(checkpoint)
    if metadata is not None and METADATA_KEY not in saved:
        _check_fresh(checkpoint, metadata)
    return checkpoint


def groups_of(saved: _Dict) -> list[_Dict]:
    if not isinstance(groups := saved.get("param_groups"), list | tuple):
        damaged(f"it has no list 'param_groups' among its keys {list(islice(saved, 5))}")
    for position, group in enumerate(groups):
        if not (isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple)):
            damaged(f"group {position} has no list 'params'")
    return list(groups)


def pop_entry(state: dict[Any, Any], key: int | str) -> dict[str, Any]:
    """torch.distributed.checkpoint spells keys as strings.

    Loading in place, it fills the tensors of `state[0]` and puts the numbers in `state["0"]`.
    """
    entry, spelt = state.pop(key, {}), state.pop(str(key), {})
    if not (isinstance(entry, Mapping) and isinstance(spelt, Mapping)):
        damaged(f"the state of parameter {key!r} is not a dict")
    return {**entry, **spelt}


def _as_outlined(held: dict[Any, Any], outlines: Mapping[str, str]) -> dict[Any, Any]:
    """With the numbers and tuples as keys that torch.distributed.checkpoint has spelt out."""

    def unspelt(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        keys = (
            literal_eval(k) if _SPELT.fullmatch(str(k)) and type(k) is str else k for k in value
        )
        return dict(zip(keys, map(unspelt, value.values()), strict=True))

    wrong = (key for key in held if outlines.get(repr(key)) not in (None, outline(held[key])))
    return held | {key: unspelt(held[key]) for key in wrong}


def _metadata_of(saved: _Dict, groups: list[_Dict], renamed: bool, strict: bool) -> Metadata | None:
    if METADATA_KEY in saved:
        return Metadata.decode(saved[METADATA_KEY])
    if not renamed:  # Any copy in a group is one that a stock optimizer loaded and carried along.
        return None
    for group in (group for group in groups if METADATA_KEY in group):
        return Metadata.decode(group[METADATA_KEY])
    if strict:
        raise InvalidValueError(
            "This dict comes from get_optimizer_state_dict and has no optimgr metadata, which "
            f"flattening or regrouping may have dropped. {WHOLE_ROUTE} If a stock optimizer saved "
            "it, load it before wrapping the optimizer, or with strict=False."
        )
    return None


def _param_names(groups: list[_Dict]) -> list[str] | None:
    """None unless they tell the parameters apart."""
    if not all(len(group.get("param_names", ())) == len(group["params"]) for group in groups):
        return None
    names = [str(name) for group in groups for name in group.get("param_names", ())]
    return names if len(set(names)) == len(names) else None


def _check_groups(metadata: Metadata, groups: list[_Dict], *, renamed: bool) -> None:
    if len(groups) != len(metadata.groups):
        _incomplete(f"{len(metadata.groups)} groups were saved, and it has {len(groups)}", renamed)
    names = iter(metadata.names)
    for position, (facts, group) in enumerate(zip(metadata.groups, groups, strict=True)):
        members = set(islice(names, facts.size))
        if len(group["params"]) != facts.size or (renamed and members != set(group["params"])):
            _incomplete(f"group {position} does not have the members it was saved with", renamed)
        if lost := [key for key in facts.keys if key not in group and key != "param_names"]:
            _incomplete(f"group {position} has lost {lost}", renamed)


def _check_others(checkpoint: Checkpoint) -> None:
    for key in checkpoint.other_state:
        if isinstance(key, int):
            damaged(f"it has state for a parameter {key} that no group lists")
    for field in ("other_state", "other_keys") if checkpoint.metadata else ():
        found = {repr(key): outline(value) for key, value in getattr(checkpoint, field).items()}
        for key, _ in sorted(getattr(checkpoint.metadata, field).items() - found.items()):
            _incomplete(f"its entry {key} is not as it was saved", renamed=False)


def _check_fresh(checkpoint: Checkpoint, metadata: Metadata) -> None:
    """Metadata found in a group may be older than the state, if a stock optimizer carried it."""
    for position, entry in enumerate(checkpoint.entries):
        if outline(entry) != metadata.kinds[metadata.kind_of[position]].state:
            _incomplete(f"the state of {metadata.names[position]!r} is not as it was saved", True)
    if total_steps(checkpoint.entries) != metadata.steps:
        raise InvalidValueError(f"This checkpoint's metadata is older than its state. {_VOUCH}")
    restrains = metadata.no_grad or metadata.held or metadata.regional or metadata.frozen_cells
    if restrains and not metadata.steps:
        raise InvalidValueError(
            "This dict comes from get_optimizer_state_dict and has no step counts to show that "
            "its freezing and regions are up to date. If a manager saved it, say so with "
            f"saved[{METADATA_KEY!r}] = saved['param_groups'][0][{METADATA_KEY!r}]. {_VOUCH}"
        )


def _incomplete(cause: str, renamed: bool) -> NoReturn:
    advice = f"{WHOLE_ROUTE} {_VOUCH}" if renamed else WHOLE_ROUTE
    raise InvalidValueError(f"This checkpoint is damaged or incomplete: {cause}. {advice}")


def without(held: _Dict, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in held.items() if key not in keys}
