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
_NUMBERS = [int(number) for number in signal.valid_signals() if number < 32]
# Installing a handler also wipes out one that a C library has put before Python's.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_int64 * 32

_state = SimpleNamespace(put_off=False)
_due: dict[int, Callable[[], object]] = {}
if sys.platform != "win32":
    os.register_at_fork(after_in_child=partial(setattr, _state, "put_off", False))


class _StandIn:
    """Outside a call it passes signals on, so one that is left in place does no harm."""

    def __init__(self, number: int, handler: Callable[..., object]) -> None:
        self.number, self.handler, self.action = number, handler, _Action()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _state.put_off:
            _due[number] = partial(self.handler, number, frame)
        else:
            self.handler(number, frame)


def put_off(act: Callable[..., T], *args: Any) -> T:
    """Run `act`, and then the handlers of the signals that came meanwhile."""
    if _state.put_off or get_ident() != main_thread().ident:
        return act(*args)
    stand_ins = []
    try:
        _state.put_off = True
        for number in compress(_NUMBERS, map(callable, map(_handler_of, _NUMBERS))):
            if type(handler := _handler_of(number)) is not _StandIn:
                stand_ins.append(stand_in := _StandIn(number, handler))
                _sigaction(number, None, stand_in.action)
                _install(number, stand_in)
        return act(*args)
    finally:
        try:
            for stand_in in stand_ins:
                if _handler_of(stand_in.number) is stand_in:
                    _install(stand_in.number, stand_in.handler)
                    _sigaction(stand_in.number, stand_in.action, None)
        finally:
            _state.put_off = False
            if _due:
                _deliver()


def let_through(act: Callable[..., T], *args: Any) -> T:
    """Inside `put_off`, run what is due, and then `act` with signals handled as they come."""
    if not _state.put_off or get_ident() != main_thread().ident:
        return act(*args)
    try:
        _state.put_off = False
        _deliver()
        return act(*args)
    finally:
        _state.put_off = True


def _deliver() -> None:
    if _due:
        try:
            _due.pop(next(iter(_due)))()
        finally:
            _deliver()
