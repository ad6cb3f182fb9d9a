"""The messages between the supervisor and a worker, and the worker's end of their pipe."""

import math
import os
import sys
import threading
import time
from contextlib import suppress
from enum import IntEnum
from multiprocessing.connection import Connection as Pipe
from typing import NamedTuple

from onbudget.middleware.storage.sharing import Shared
from onbudget.telemetry.logs import logger

SERVING = "serving"
_POLL_INTERVAL = 0.1
_LOG_TIMEOUT = 0.5


class Command(IntEnum):
    """A worker follows the highest command that it has received."""

    SERVE = 0
    RETIRE = 1  # Other workers take the traffic, so the server stays ready and there is no hurry.
    DRAIN = 2  # Stop after `drain_delay`.
    STOP = 3


class ReplaceRequest(NamedTuple):
    reason: str
    urgent: bool


class Control:
    """Its thread receives commands even while the app blocks the main thread. It also ends the
    process if stopping takes longer than `stop_timeout`."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._stop_began = math.inf
        self._request: ReplaceRequest | None = None
        self.command = Command.SERVE
        self.stop_timeout = 0.0
        threading.Thread(target=self._run, name="onbudget-control", daemon=True).start()

    @property
    def stopping(self) -> bool:
        return self.command >= Command.DRAIN

    def apply(self, command: Command) -> None:
        self.command = max(self.command, command)
        if self.stopping:
            self._stop_began = min(self._stop_began, time.monotonic())

    def exit_within(self, seconds: float) -> None:
        self.apply(Command.STOP)
        self.stop_timeout = time.monotonic() - self._stop_began + seconds

    def report(self, message: str | ReplaceRequest | Shared) -> None:
        with suppress(OSError):
            self._pipe.send(message)  # This is one short write, so any thread may do it.

    def request_replacement(self, reason: str, urgent: bool = True) -> None:
        """Ask once, and once more if it becomes urgent."""
        if self._request is None or urgent > self._request.urgent:
            self._request = ReplaceRequest(reason, urgent)
            self.report(self._request)

    def _run(self) -> None:
        while time.monotonic() - self._stop_began < self.stop_timeout:
            try:
                if self._pipe.poll(_POLL_INTERVAL):
                    self.apply(self._pipe.recv())
            except (EOFError, OSError):  # The supervisor was killed.
                self.apply(Command.STOP)
                time.sleep(_POLL_INTERVAL)
        with suppress(RuntimeError):  # Log from a thread: the hung code may hold a log's lock.
            thread = threading.Thread(target=self._log_exit, daemon=True)
            thread.start()
            thread.join(_LOG_TIMEOUT)
        os._exit(0)

    def _log_exit(self) -> None:
        why = "The time to stop is over" if self.stop_timeout else "The app has not started"
        logger.warning("%s, so the worker exits without Python's clean-up, such as atexit.", why)
        with suppress(Exception):
            sys.stdout.flush()
