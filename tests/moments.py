"""Doing something at a chosen moment of a call: sending a signal, or looking from a thread."""

import signal
import sys
import threading
from contextlib import contextmanager

from optimgr._columns import collector_paused


def run_with(call, moment=0, action=None):
    """Run `call`, with `action` at one moment at which Python could switch threads. Counts them.

    The collector would add moments at random, in callbacks whose exceptions Python swallows.
    """
    seen = 0

    def watch(_frame, event, _arg):
        nonlocal seen
        if event in ("call", "c_return"):
            seen += 1
            if seen == moment:
                action()

    with collector_paused():
        sys.setprofile(watch)
        try:
            call()
        finally:
            sys.setprofile(None)
    return seen


def spread(total, count):
    """The first and last few, where handlers are swapped, and `count` in between."""
    ends = (*range(1, 30, 3), *range(max(total - 24, 1), total + 1, 3))
    return sorted({*ends, *(1 + i * total // count for i in range(count))})


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def interrupt(call, moment):
    """Send a real Ctrl-C. If the call lasts that long, it has to arrive."""
    sent = []

    def send():
        sent.append(True)
        signal.raise_signal(signal.SIGINT)

    with handling(signal.SIGINT, signal.default_int_handler):
        try:
            run_with(call, moment, send)
        except KeyboardInterrupt:
            return
    assert not sent, f"the interrupt at moment {moment} was lost"


class Other(threading.Thread):
    """Makes one call from another thread, which `cut_in` gives a head start."""

    def __init__(self, call):
        super().__init__(daemon=True)
        self.call, self.results, self.errors = call, [], []

    def run(self):
        try:
            self.results.append(self.call())
        except Exception as error:
            self.errors.append(error)

    def cut_in(self, seconds=0.003):
        self.start()
        self.join(seconds)

    def finish(self):
        """Its result in a list, which is empty if it never started."""
        if self.ident is not None:
            self.join(20)
        assert (self.is_alive(), self.errors) == (False, [])
        return self.results
