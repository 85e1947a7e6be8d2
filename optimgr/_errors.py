"""Warnings and refusals. A refusal is an `OptimgrError` and also the builtin that fits."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from contextvars import ContextVar

# Where warnings wait while an edit is applied, since a filter may turn one into an exception.
postponed: ContextVar[list[tuple[str, type[Warning]]] | None]
postponed = ContextVar("postponed", default=None)


class OptimgrError(Exception):
    """A call was refused and changed nothing. The message gives the cause and the fix."""


class InvalidValueError(OptimgrError, ValueError):
    """An argument has the right type and a value that cannot be used."""


class InvalidTypeError(OptimgrError, TypeError):
    """An argument is of the wrong kind."""


class UnknownNameError(InvalidValueError, KeyError):
    """A name matches nothing."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes.


class UnknownOptionError(InvalidValueError, TypeError):
    """A keyword is not an option of the wrapped optimizer."""


class OutOfRangeError(InvalidValueError, IndexError):
    """A position or index does not fit what it is applied to."""


class ConflictError(OptimgrError, RuntimeError):
    """The call cannot be right, given the optimizer or what has happened so far."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or nothing when none is near."""
    near = difflib.get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def check_choice(name: str, value: str | None, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        hint = suggest(str(value), filter(None, choices))
        raise InvalidValueError(f"{name} must be one of {choices}, not {value!r}.{hint}")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line up the stack that is neither ours nor torch's."""
    if (waiting := postponed.get()) is not None:
        waiting.append((message, category))
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("optimgr", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
