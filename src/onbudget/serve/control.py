"""The pipe between the supervisor and a worker, and the worker's end of it."""

import math
import os
import sys
import threading
import time
from contextlib import suppress
from enum import IntEnum
from multiprocessing.connection import Connection as Pipe
from typing import NoReturn

from onbudget.middleware.storage.sharing import Shared
from onbudget.telemetry.logs import logger

SERVING = "serving"
"""A worker's first report. Any other text is the reason why it should be replaced."""
_TICK = 0.1
_LAST_WORDS = 0.5


class Order(IntEnum):
    """From the mildest. A worker follows the strongest that it has been given."""

    SERVE = 0
    RETIRE = 1
    """Other workers take the traffic, so readiness holds and there is no hurry."""
    DRAIN = 2
    """Stop, after `drain_delay`."""
    STOP = 3


class Routine(str):
    """A reason for a replacement that can wait."""


class Control:
    """Its thread takes orders even while the app blocks the main one, and ends the process when a
    stop takes longer than `time_to_stop`."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._stop_began = math.inf
        self._complaint: str | None = None
        self.order = Order.SERVE
        self.time_to_stop = 0.0
        threading.Thread(target=self._watch, name="onbudget-control", daemon=True).start()

    @property
    def stopping(self) -> bool:
        return self.order >= Order.DRAIN

    def follow(self, order: Order) -> None:
        self.order = max(self.order, order)
        if self.stopping:
            self._stop_began = min(self._stop_began, time.monotonic())

    def exit_within(self, seconds: float) -> None:
        self.follow(Order.STOP)
        self.time_to_stop = time.monotonic() - self._stop_began + seconds

    def report(self, news: str | Shared) -> None:
        with suppress(OSError):
            self._pipe.send(news)  # One short write, so any thread may do it.

    def complain(self, reason: str) -> None:
        """Ask to be replaced: once, and again if that can no longer wait."""
        urgent = not isinstance(reason, Routine)
        if self._complaint is None or (urgent and isinstance(self._complaint, Routine)):
            self._complaint = reason
            self.report(reason)

    def _watch(self) -> None:
        while time.monotonic() - self._stop_began < self.time_to_stop:
            try:
                if self._pipe.poll(_TICK):
                    self.follow(self._pipe.recv())
            except (EOFError, OSError):  # The supervisor was killed.
                self.follow(Order.STOP)
                time.sleep(_TICK)
        _exit("The time to stop is over" if self.time_to_stop else "The app has not started")


def _exit(why: str) -> NoReturn:
    def last_words() -> None:
        logger.warning("%s, so the worker exits without Python's clean-up, such as atexit.", why)
        with suppress(Exception):
            sys.stdout.flush()

    with suppress(RuntimeError):  # In a thread, since whatever hangs may hold a log's lock.
        thread = threading.Thread(target=last_words, daemon=True)
        thread.start()
        thread.join(_LAST_WORDS)
    os._exit(0)
