"""Making each call of a manager one moment for threads, signal handlers and hooks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import RLock, get_ident
from typing import Any, TypeVar

from optimgr._errors import ConflictError
from optimgr._native import signals
from optimgr._native.tensors import may_be_in_backward

T = TypeVar("T")
Pause = Callable[[], AbstractContextManager[Any]]

_PATIENCE = 0.05  # Seconds between looks at signals, while a call waits for another thread's.


class Admits:
    """Which calls a thread may make from inside one. No enum, whose members are slow to read."""

    NOTHING = 0  # Facts are half written.
    REPORTS = 1  # Facts are as before the call, but the optimizer is not.
    LOOKS = 2
    CHANGES = 3


class Guard:
    """A call holds `lock` and puts signals off, except while it stands `aside` for user code.

    One that changes something also holds the turn throughout, so only looks come between its parts.
    """

    def __init__(self) -> None:
        self.lock, self._turn = RLock(), RLock()
        self.admits = Admits.LOOKS
        self._thread = 0  # The one that is at work.
        self._outer = Admits.CHANGES  # What the call around the present one admits.
        self._pause: Pause = nullcontext
        self.barred: str | None = None  # Why no call may change anything for now.

    @property
    def is_mine(self) -> bool:
        """Whether this thread is at work in a call."""
        return self._thread == get_ident()

    def run(self, changes: bool, act: Callable[..., T], *args: Any) -> T:
        if self._thread != get_ident():
            result: T = signals.put_off(self._run_outermost, changes, act, args)
            return result
        self.check(changes)
        with self._pause(), self.admitting(Admits.LOOKS):
            outer, self._outer = self._outer, Admits.CHANGES if changes else Admits.LOOKS
            try:
                return act(*args)
            finally:
                self._outer = outer

    def check(self, changes: bool) -> None:
        """Refuse a call from within another, where it cannot be right."""
        if changes and self.barred:
            raise ConflictError(self.barred)
        if self.admits < (Admits.CHANGES if changes else Admits.LOOKS):
            raise ConflictError(
                f"The manager cannot be {'changed' if changes else 'looked at'} from the middle "
                "of one of its own calls. Do it before or after, or from a closure or a step hook."
            )

    def aside(self, act: Callable[..., T], *args: Any) -> T:
        """Run a closure or a hook as if it were between two calls."""
        if self._outer < Admits.CHANGES:
            return act(*args)
        with self._pause(), self.admitting(self.admits):
            self._thread = 0
            self.lock.release()
            try:
                return signals.let_through(act, *args)
            finally:
                self.lock.acquire()
                self._thread = get_ident()

    @contextmanager
    def admitting(self, admits: int, pause: Pause = nullcontext) -> Iterator[None]:
        """Each call that is admitted, and each `aside`, runs within `pause()`."""
        before, self.admits, self._pause = (self.admits, self._pause), admits, pause
        try:
            yield
        finally:
            self.admits, self._pause = before

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Make other threads' changes wait, for a block of user code."""
        _wait_for(self._turn)
        try:
            yield
        finally:
            self._turn.release()

    @contextmanager
    def barring(self, reason: str) -> Iterator[None]:
        """For the thread that has the turn."""
        self.barred = reason
        try:
            yield
        finally:
            self.barred = None

    def _run_outermost(self, changes: bool, act: Callable[..., T], args: tuple[Any, ...]) -> T:
        # On a GPU, a closure's backward pass runs its hooks on a thread that the closure waits for.
        has_turn = changes and (
            self._turn.acquire(False) or (not may_be_in_backward() and _wait_for(self._turn))
        )
        try:
            if changes and self.barred:
                raise ConflictError(self.barred)
            if not self.lock.acquire(False):
                _wait_for(self.lock)
            try:
                self._thread, self.admits = get_ident(), Admits.LOOKS
                return act(*args)
            finally:
                self._thread = 0
                self.lock.release()
        finally:
            if has_turn:
                self._turn.release()


def _wait_for(lock: RLock) -> bool:
    while not lock.acquire(timeout=_PATIENCE):
        signals.let_through(bool)
    return True
