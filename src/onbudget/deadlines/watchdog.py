"""One thread that ends the waits of other threads when they are due."""

import math
import os
import sys
import threading
from time import perf_counter
from typing import Protocol

_IDLE_EXIT = 10.0


class Watched(Protocol):
    def on_due(self, now: float) -> float | None:
        """Returns the seconds until it is due again, or `None` for never."""


class Watchdog:
    """A wait that ends in time only adds and removes an entry, and rarely wakes the thread.

    It uses `perf_counter`, because `virtual_time()` replaces `monotonic` but not real waits.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may end a wait at any moment.
        self._changed = threading.Condition(self._lock)
        self._due: dict[Watched, float] = {}
        self._wakes_at = math.inf
        self._running = False

    def add(self, wait: Watched, seconds: float) -> None:
        with self._lock:
            if (due := perf_counter() + seconds) < self._wakes_at:
                if not self._running:
                    name = "onbudget-watchdog"
                    threading.Thread(target=self._run, name=name, daemon=True).start()
                    self._running = True
                self._wakes_at = due
                self._changed.notify()
            self._due[wait] = due

    def hurry(self, wait: Watched) -> None:
        with self._lock:
            if wait in self._due:
                self.add(wait, 0.0)

    def remove(self, wait: Watched) -> None:
        """When this returns, `on_due` is not running for `wait`, and will not be called again."""
        with self._lock:
            self._due.pop(wait, None)

    def _run(self) -> None:
        with self._lock:
            while True:
                self._call_those_due(now := perf_counter())
                # Waits that have ended leave their time here, which saves waking us for the next.
                later = self._wakes_at if self._wakes_at > now else math.inf
                self._wakes_at = min(later, *self._due.values(), math.inf)
                idle = self._wakes_at == math.inf
                woken = self._changed.wait(min(self._wakes_at - perf_counter(), _IDLE_EXIT))
                if idle and not woken and not self._due:
                    self._running, self._wakes_at = False, math.inf
                    return

    def _call_those_due(self, now: float) -> None:
        # A wait may end in this thread, through an abort or through the garbage collector.
        for wait, due in self._due.copy().items():
            if due <= now and wait in self._due:
                again = _call(wait, now)
                if wait in self._due:
                    self._due[wait] = now + again


def _call(wait: Watched, now: float) -> float:
    try:
        again = wait.on_due(now)
    except Exception as error:  # One integration's fault must not stop every other deadline.
        sys.excepthook(type(error), error, error.__traceback__)
        return math.inf
    return math.inf if again is None else again


watchdog = Watchdog()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=watchdog.reset)
