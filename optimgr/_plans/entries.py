"""The entries of a plan, read from plain data as people type it."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from optimgr import _errors as errors
from optimgr._errors import InvalidTypeError, InvalidValueError, OptimgrError, suggest
from optimgr._manager import OptimizerManager
from optimgr._plans import insides, numbers
from optimgr._verbs import spec

CLOCKS = ("epoch", "step")
VERBS = tuple(name for name, declared in spec.VERBS.items() if declared.in_plans)

_EXAMPLE = "{'epoch': 2, 'thaw': 'backbone', 'lr': 1e-4}"


@attrs.frozen(eq=False)
class Entry:
    """One verb, due once `clock` has reached `time`. `position` is its index in the plan."""

    position: int
    clock: str
    time: int
    verb: str
    target: str | list[str] | None
    keywords: dict[str, Any]
    optimizer: int | str | None

    def __str__(self) -> str:
        """One spelling for all that mean the same, by which a checkpoint knows the entry."""
        chosen = {} if self.optimizer is None else {"optimizer": self.optimizer}
        keywords = dict(sorted(self.keywords.items()))
        return repr({self.clock: self.time, self.verb: self.target, **keywords, **chosen})

    def run(self, managers: Sequence[OptimizerManager]) -> None:
        try:
            manager, inside = self._choose(managers)
            self._check_options(manager)
            target, keywords = self.target, dict(self.keywords)
            if inside is not None and "optimizer" in _parameters(self.verb):
                keywords["optimizer"] = inside
            elif inside is not None:
                target = insides.narrowed(manager, target, inside)
            getattr(manager, self.verb)(target, **keywords)
        except OptimgrError as error:
            raise _placed(error, self.position, self) from None

    def _choose(
        self, managers: Sequence[OptimizerManager]
    ) -> tuple[OptimizerManager, int | str | None]:
        """The manager, and which of the optimizers inside it is meant, if one is."""
        chosen, found = self.optimizer, f"The trainer has {len(managers)} optimizer(s)"
        if len(managers) == 1 and (isinstance(chosen, str) or insides.optimizers(managers[0])[1:]):
            return managers[0], chosen
        if isinstance(chosen, str) or (chosen is None and len(managers) > 1):
            raise InvalidValueError(f"{found}. Say which by its position, as in 'optimizer': 0.")
        if (at := chosen or 0) >= len(managers):
            raise errors.OutOfRangeError(f"There is no optimizer {at}: {found}, counted from 0.")
        return managers[at], None

    def _check_options(self, manager: OptimizerManager) -> None:
        """What can be checked only beside the optimizer's own."""
        verbs_own = _parameters(self.verb).keys() - {"warmup"}
        known = [*(each.defaults for each in insides.optimizers(manager)), *manager.param_groups]
        for key in (key for key in self.keywords if key not in verbs_own):
            if having := [options for options in known if key in options]:
                numbers.check_option(key, self.keywords[key], having[0][key])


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
    time, target = numbers.whole_number(clock, rest.pop(clock)), _target(verb, rest.pop(verb))
    optimizer = _optimizer(rest.pop("optimizer")) if "optimizer" in rest else None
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


def _parameters(verb: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(OptimizerManager, verb)).parameters


def _optimizer(written: object) -> int | str:
    is_name = isinstance(name := numbers.number(written), str)
    return str(name) if is_name else numbers.whole_number("optimizer", written)


def _target(verb: str, written: object) -> str | list[str] | None:
    default = _parameters(verb)["target"].default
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
    parameters = _parameters(verb)
    own = {name: p.default for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    if key in own:
        if isinstance(own[key], bool) and not isinstance(written, bool):
            raise InvalidValueError(f"{key!r} must be true or false, unquoted, not {written!r}.")
        if key == "group" and isinstance(written, bool | float):
            raise InvalidValueError(
                f"'group' must be a name or a position, not {written!r}. In YAML, quote a name "
                "such as 'on' or '0.1'."
            )
        if key == "warmup" and isinstance(written, str) and written.strip().isdecimal():
            return int(written)
        return numbers.option(key, written) if key == "warmup" else written
    if key in parameters or "options" not in parameters:
        takes = f" It takes {', '.join(own)}." if own else ""
        hint = suggest(key, [*own, "optimizer"]) or takes
        raise errors.UnknownOptionError(f"{verb} has no keyword {key!r}.{hint}")
    return numbers.option(key, written)
