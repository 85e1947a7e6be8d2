"""The optimizers inside the wrapped one, as in Lookahead or SAM, which step its parameters."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import attrs
from torch import Tensor
from torch.optim import Optimizer

from optimgr._errors import ConflictError
from optimgr._optimizers.known import rule_for
from optimgr._optimizers.rule import Rule
from optimgr._table.groups import MEMBER_KEYS


def held_by(
    outer: Optimizer, path: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Optimizer]]:
    """Each optimizer among its attributes, and among theirs, with the path to it."""
    for name, value in list(vars(outer).items()):
        items: Any = enumerate(value) if type(value) in (list, tuple) else [(None, value)]
        for key, item in value.items() if type(value) is dict else items:
            if isinstance(item, Optimizer) and id(item) not in (id(outer), *above):
                yield (where := f"{path}{name}" + ("" if key is None else f".{key}")), item
                yield from held_by(item, f"{where}.", (id(outer), *above))


class Nest:
    """False if there are none. A *follower* has the very groups of the outer optimizer."""

    def __init__(self, outer: Optimizer) -> None:
        self._outer: Any = weakref.ref(outer)
        self.inner: dict[str, Optimizer] = {}
        self._followers: list[Optimizer] = []
        for name, inner in () if rule_for(type(outer)).stock else held_by(outer):
            if _lists(inner) == _lists(outer):
                self._followers.append(inner)
            elif _members(inner).isdisjoint(_members(outer)):
                continue  # It trains something else, such as the rates.
            self.inner[name] = inner
        self.rule = self._rule() if self.has_state_apart else None  # In the place of the class's.

    def __bool__(self) -> bool:
        return bool(self.inner)

    @property
    def has_state_apart(self) -> bool:
        return any(each.state is not self._outer().state for each in self.inner.values())

    def states(self) -> dict[str, Any]:
        """Those of the inner optimizers that have their own."""
        found = {id(each.state): (name, each.state) for name, each in self.inner.items()}
        found.pop(id(self._outer().state), None)
        return dict(found.values())

    def check_reached(self, *, groups: bool) -> None:
        """Refuse a change of members, or of `groups`, that an inner optimizer would not see."""
        for name, inner in self.inner.items():
            has_own_lists = not set(_lists(inner)) <= set(_lists(outer := self._outer()))
            if inner not in self._followers and (groups or has_own_lists):
                raise ConflictError(
                    f"{type(outer).__name__} holds {name}, which has other groups and would miss "
                    "this change. Give the manager the optimizers inside it instead, as a list."
                )

    def share_groups(self) -> None:
        """After the outer optimizer's have changed."""
        for inner in self._followers:
            inner.param_groups[:] = self._outer().param_groups

    def begin(self, tensors: list[Tensor], options: dict[str, Any]) -> None:
        """Let a class that makes state as it adds a group, such as slow weights, do so now."""
        outer = self._outer()
        tensors = [tensor for tensor in tensors if not outer.state.get(tensor)]
        add, is_shared = type(outer).add_param_group, len(self._followers) == len(self.inner)
        if not (tensors and is_shared) or add is Optimizer.add_param_group:
            return
        lists = [(each.param_groups, each.param_groups[:]) for each in (outer, *self._followers)]
        group = {key: value for key, value in options.items() if key not in MEMBER_KEYS}
        try:
            for groups, _ in lists:
                groups.clear()
            with suppress(Exception):  # If it needs that state, its next step will say so.
                add(outer, group | {"params": tensors})
                options |= {k: v for k, v in outer.param_groups[0].items() if k not in options}
        finally:
            for groups, before in lists:
                groups[:] = before

    def _rule(self) -> Rule:
        rules = [rule_for(type(each)) for each in (self._outer(), *self.inner.values())]
        return attrs.evolve(
            rules[0],
            wraps=True,
            declared=False,
            elementwise=False,
            couples_tensors=any(rule.couples_tensors for rule in rules),
            only_matrices=any(rule_for(type(each)).only_matrices for each in self._followers),
            picks_precision=any(rule.picks_precision for rule in rules),
        )


def _lists(optimizer: Optimizer) -> list[int]:
    """A load replaces the groups, and keeps these."""
    return [id(group["params"]) for group in getattr(optimizer, "param_groups", ())]


def _members(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}
