"""The signals that the server handles, and how child processes avoid its handlers."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType


def _named(*names: str) -> tuple[signal.Signals, ...]:
    """Windows has only a few of these signals."""
    return tuple(signal.Signals[name] for name in names if hasattr(signal, name))


STOPS = _named("SIGTERM", "SIGINT", "SIGQUIT", "SIGBREAK")
RELOADS = _named("SIGHUP")
FOR_THE_APP = _named("SIGUSR1", "SIGUSR2")
SCALING = _named("SIGTTIN", "SIGTTOU")
FATAL = STOPS + RELOADS + FOR_THE_APP
"""The signals that end a process that has no handler for them."""


def handle(signals: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> None:
    for number in signals:
        signal.signal(number, handler)


def _set_blocked(signals: Iterable[int], blocked: bool) -> set[int]:
    """Return the signals whose state has changed."""
    if sys.platform == "win32":
        return set()
    before = signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, signals)
    return {number for number in signals if (number in before) != blocked}


@contextmanager
def blocked() -> Iterator[None]:
    """A process that starts in this block gets no fatal signal until it calls `unblock`."""
    changed = _set_blocked(FATAL, True)
    try:
        yield
    finally:
        _set_blocked(changed, False)


def unblock() -> None:
    _set_blocked(FATAL, False)


class AppHandler:
    """The app's own handler for SIGTERM, if it has one."""

    def __init__(self, ours: object) -> None:
        self._ours, self._has_run = ours, False
        if callable(handler := signal.getsignal(signal.SIGTERM)) and handler != ours:
            self._handler = handler
            signal.signal(signal.SIGTERM, self._run)

    def _run(self, number: int, frame: FrameType | None) -> None:
        self._has_run = True
        self._handler(number, frame)

    def run_once(self) -> None:
        """Run the handler, unless a signal to the whole process group has already run it."""
        handler = signal.getsignal(signal.SIGTERM)
        if callable(handler) and handler != self._ours and not self._has_run:
            signal.raise_signal(signal.SIGTERM)


def reset_in_forks(owner: object) -> None:
    """In a process that the app forks, remove the signal handlers that are methods of `owner`."""
    if sys.platform == "win32":
        return
    forking = threading.local()

    def before() -> None:  # Python would drop a signal that reaches the child before `in_child`.
        forking.changed = _set_blocked(FATAL, True)

    def after() -> None:
        _set_blocked(forking.changed, False)

    def in_child() -> None:
        signal.set_wakeup_fd(-1)  # It leads to the parent's event loop.
        for number in FATAL:
            if getattr(signal.getsignal(number), "__self__", None) is owner:
                interrupt = number == signal.SIGINT
                signal.signal(number, signal.default_int_handler if interrupt else signal.SIG_DFL)
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)
