"""Putting off Python's signal handlers, Ctrl-C among them, while a call is at work.

A handler runs on the main thread between any two instructions, so no `try` can fence it out, and
a signal mask cannot either, since another thread takes the signal. So each handler is swapped for
one that only takes note. This is done with functions and not with `with`, whose entry and exit
are themselves moments at which a handler may raise.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from itertools import compress
from threading import get_ident, main_thread
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")

_quick: Any = sys.modules.get("_signal", signal)  # The public functions take 13 times as long.
_handler_of, _install = _quick.getsignal, _quick.signal
# Those that stop or steer a run. Asking for all 62 would slow a small step by a fiftieth.
_NAMES = "INT TERM HUP QUIT ABRT USR1 USR2 ALRM CHLD TSTP WINCH XCPU PWR BREAK"
_NUMBERS = [int(getattr(signal, f"SIG{n}")) for n in _NAMES.split() if hasattr(signal, f"SIG{n}")]
# Installing a handler wipes out its flags, and one that a C library has put before Python's. To put
# them back costs a twentieth of a small step, so plain Ctrl-C is looked at only after an import.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_int64 * 32

_state = SimpleNamespace(put_off=False, main=main_thread().ident, plain_since=0)
_due: dict[int, Callable[[], object]] = {}
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: vars(_state).update(put_off=False, main=get_ident()))


def _stand_in(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
    """Outside a call it passes signals on, so one that is left in place does no harm."""
    if _state.put_off:
        _due[number] = partial(handler, number, frame)
    else:
        handler(number, frame)


def put_off(act: Callable[..., T], *args: Any) -> T:
    """Run `act`, and then the handlers of the signals that came meanwhile."""
    if _state.put_off or get_ident() != _state.main:
        return act(*args)
    swaps = []
    try:
        _state.put_off = True
        for number in compress(_NUMBERS, map(callable, map(_handler_of, _NUMBERS))):
            handler = _handler_of(number)
            is_plain = handler is signal.default_int_handler and number == _NUMBERS[0]
            if is_plain or getattr(handler, "func", 0) != _stand_in:
                known = is_plain and _state.plain_since == len(sys.modules)
                action = None if known else _action_of(number)
                swaps.append((number, handler, stand_in := partial(_stand_in, handler), action))
                _install(number, stand_in)
                if is_plain and action and action[0] == _action_of(number)[0]:
                    _state.plain_since = len(sys.modules)
        return act(*args)
    finally:
        try:
            for number, handler, stand_in, action in swaps:
                if _handler_of(number) is stand_in:
                    _install(number, handler)
                    if action:
                        _sigaction(number, action, None)
        finally:
            _state.put_off = False
            if _due:
                _deliver()


def let_through(act: Callable[..., T], *args: Any) -> T:
    """Inside `put_off`, run what is due, and then `act` with signals handled as they come."""
    if not _state.put_off or get_ident() != _state.main:
        return act(*args)
    try:
        _state.put_off = False
        _deliver()
        return act(*args)
    finally:
        _state.put_off = True


def _action_of(number: int) -> Any:
    _sigaction(number, None, action := _Action())
    return action


def _deliver() -> None:
    if _due:
        try:
            _due.pop(next(iter(_due)))()
        finally:
            _deliver()
