"""`param_groups`, `state` and the like, over several optimizers."""

from collections.abc import Callable, Iterator, MutableMapping
from itertools import chain
from typing import Any, NoReturn

from optimgr._errors import ConflictError, UnknownNameError
from optimgr._table import Tables


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ConflictError(
        "This belongs to several optimizers, and cannot be changed as one. Call the manager's "
        "verbs, or change that of one optimizer."
    )


class AllGroups(list[dict[str, Any]]):
    """The dicts are the optimizers' own. The list is not, so a change to it would be lost."""

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)


class AllState(MutableMapping[Any, Any]):
    """Each key goes to the optimizer that has it."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._states = tables, [table.optimizer.state for table in tables]

    def __getitem__(self, key: Any) -> Any:
        return self._state_for(key)[key]

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._state_for(key)[key] = entry

    def __delitem__(self, key: Any) -> None:
        del self._state_for(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in state for state in self._states)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._states)

    def __len__(self) -> int:
        return sum(map(len, self._states))

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (Looking one up makes it.)

    def pop(self, key: Any, *default: Any) -> Any:
        return next((state for state in self._states if key in state), {}).pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._state_for(key).setdefault(key, default)

    def _state_for(self, key: Any) -> Any:
        owners = (table.optimizer.state for table in self._tables if table.slot_of(key))
        if (state := next(chain(owners, (s for s in self._states if key in s)), None)) is None:
            raise UnknownNameError("None of the optimizers has that parameter. Call add() first.")
        return state


def read(tables: Tables, name: str) -> Any:
    """The attribute that stands for those of all."""
    if len(tables) == 1:
        return getattr(tables[0].optimizer, name)
    if name == "state":
        return AllState(tables)
    held: list[Any] = [getattr(t.optimizer, name) for t in tables if hasattr(t.optimizer, name)]
    if name == "param_groups":
        return AllGroups(chain.from_iterable(held))
    if name == "defaults":  # A scheduler that finds an option here sets it in every group.
        return {key: value for key, value in held[0].items() if all(key in each for each in held)}
    if not held:
        raise AttributeError(f"None of the optimizers has {name!r}.")
    return _all_of(held)


def write(tables: Tables, name: str, value: Any) -> None:
    if len(tables) == 1:
        setattr(tables[0].optimizer, name, value)
    elif name != "param_groups" or list(map(id, value)) != list(map(id, read(tables, name))):
        _refuse()


def _all_of(methods: list[Callable[..., Any]]) -> Callable[..., None]:
    def call(*args: Any, **kwargs: Any) -> None:
        for method in methods:
            method(*args, **kwargs)

    return call
