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

SERVING = "serving"
"""A worker's first report. Any later one is the reason why it should be replaced."""
_TICK = 0.1


class Order(IntEnum):
    """From the mildest. A worker follows the strongest that it has been given."""

    SERVE = 0
    RETIRE = 1
    """Other workers take the traffic, so readiness holds and there is no hurry."""
    DRAIN = 2
    """Stop, after `drain_delay`."""
    STOP = 3


class Control:
    """Its thread takes orders even while the app blocks the main one, and ends the process when a
    stop takes longer than `time_to_stop`."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._stop_began = math.inf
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

    def report(self, text: str) -> None:
        with suppress(OSError):
            self._pipe.send(text)

    def _watch(self) -> None:
        while time.monotonic() - self._stop_began < self.time_to_stop:
            try:
                if self._pipe.poll(_TICK):
                    self.follow(self._pipe.recv())
            except (EOFError, OSError):  # The supervisor was killed.
                self.follow(Order.STOP)
                time.sleep(_TICK)
        _exit()


def _exit() -> NoReturn:
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(0)
