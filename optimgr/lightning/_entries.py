"""The entries of a plan, read from plain data as people type it."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import attrs

from optimgr import _errors as errors
from optimgr._errors import InvalidTypeError, InvalidValueError, OptimgrError, suggest
from optimgr._manager import OptimizerManager
from optimgr._verbs import spec

CLOCKS = ("epoch", "step")
VERBS = tuple(name for name, declared in spec.VERBS.items() if declared.in_plans)

_EXAMPLE = "{'epoch': 2, 'thaw': 'backbone', 'lr': 1e-4}"
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


@attrs.frozen(eq=False)
class Entry:
    """One verb, due once `clock` has reached `time`. `position` is its index in the plan."""

    position: int
    clock: str
    time: int
    verb: str
    target: str | list[str] | None
    keywords: dict[str, Any]
    optimizer: int | None

    def __str__(self) -> str:
        """One spelling for all that mean the same, by which a checkpoint knows the entry."""
        chosen = {} if self.optimizer is None else {"optimizer": self.optimizer}
        keywords = dict(sorted(self.keywords.items()))
        return repr({self.clock: self.time, self.verb: self.target, **keywords, **chosen})

    def run(self, managers: Sequence[OptimizerManager]) -> None:
        try:
            getattr(self._choose(managers), self.verb)(self.target, **self.keywords)
        except OptimgrError as error:
            raise _placed(error, self.position, self) from None

    def _choose(self, managers: Sequence[OptimizerManager]) -> OptimizerManager:
        found = f"configure_optimizers returned {len(managers)} optimizer(s)"
        if self.optimizer is None and len(managers) > 1:
            raise InvalidValueError(f"{found}. Say which is meant, as in 'optimizer': 0.")
        if (at := self.optimizer or 0) >= len(managers):
            raise errors.OutOfRangeError(f"There is no optimizer {at}: {found}, counted from 0.")
        return managers[at]


def read_entries(plan: object) -> list[Entry]:
    """Refuses all that can be seen to be wrong without a model."""
    if isinstance(plan, str | Mapping) or not isinstance(plan, Iterable):
        raise InvalidTypeError(
            f"A plan is a list of entries, such as [{_EXAMPLE}], not {plan!r:.80}. "
            "In YAML, start each entry with a dash."
        )
    entries = []
    for position, written in enumerate(plan):
        try:
            entries.append(_read(position, written))
        except OptimgrError as error:
            raise _placed(error, position, written) from None
    return entries


def _placed(error: OptimgrError, position: int, entry: object) -> OptimgrError:
    return type(error)(f"plan[{position}] = {entry}: {error}")


def _read(position: int, written: object) -> Entry:
    if not (isinstance(written, Mapping) and all(isinstance(key, str) for key in written)):
        raise InvalidTypeError(f"An entry is a dict with names for keys, such as {_EXAMPLE}.")
    rest = dict(written)
    clock, verb = _one_of(CLOCKS, rest), _one_of(VERBS, rest)
    time, target = _whole_number(clock, rest.pop(clock)), _target(verb, rest.pop(verb))
    optimizer = _whole_number("optimizer", rest.pop("optimizer")) if "optimizer" in rest else None
    keywords = {key: _keyword(verb, key, value) for key, value in rest.items()}
    return Entry(position, clock, time, verb, target, keywords, optimizer)


def _one_of(choices: tuple[str, ...], written: Mapping[str, Any]) -> str:
    present = [key for key in written if key in choices]
    if len(present) > 1:
        both = f"{present[0]!r} and {present[1]!r}"
        raise InvalidValueError(f"It has both {both}. Give each an entry of its own.")
    if not present:
        hints = (suggest(key.lower().replace("unfreeze", "thaw"), choices) for key in written)
        hint = next(filter(None, hints), "")
        raise InvalidValueError(f"It needs one of the keys {', '.join(choices)}.{hint}")
    return present[0]


def _whole_number(key: str, written: object) -> int:
    value = _number(written)
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or value % 1 != 0:
        raise InvalidValueError(f"{key!r} must be a whole number from 0 up, not {written!r}.")
    return int(float(value))


def _target(verb: str, written: object) -> str | list[str] | None:
    default = inspect.signature(getattr(OptimizerManager, verb)).parameters["target"].default
    if isinstance(written, str) or (written is None and default is None):
        return written
    if isinstance(written, list | tuple) and all(isinstance(name, str) for name in written):
        return list(written)
    raise InvalidTypeError(
        f"The target of {verb!r} is a name, a glob or 'group:NAME', or a list of these, not "
        f"{written!r:.80}. In YAML, quote a name that looks like a number. To pass an object, "
        "call the verb on callback.manager from a hook."
    )


def _keyword(verb: str, key: str, written: object) -> Any:
    parameters = inspect.signature(getattr(OptimizerManager, verb)).parameters
    own = {name: p.default for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    if key in own:
        if isinstance(own[key], bool) and not isinstance(written, bool):
            raise InvalidValueError(f"{key!r} must be true or false, unquoted, not {written!r}.")
        return written
    if key in parameters or "options" not in parameters:
        takes = f" It takes {', '.join(own)}." if own else ""
        hint = suggest(key, [*own, "optimizer"]) or takes
        raise errors.UnknownOptionError(f"{verb} has no keyword {key!r}.{hint}")
    return tuple(map(_number, written)) if isinstance(written, list | tuple) else _number(written)


def _number(written: object) -> object:
    """YAML 1.1 reads `1e-4` as a string, for want of a decimal point."""
    return float(written) if isinstance(written, str) and _DECIMAL.fullmatch(written) else written
