"""The attempt log: a file that says how each attempt ended, for `onbudget plan` to read.

`logging.handlers` cannot do this job. Its rotation loses lines when processes share a file, and
its queue's thread does not survive a fork.
"""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
import time
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Literal, TypedDict

from onbudget.errors import ConfigError
from onbudget.outcomes import Attempt
from onbudget.retries.call import Call
from onbudget.retries.hooks import Listener
from onbudget.telemetry.logs import throttled

if sys.platform != "win32":
    import fcntl

MARKER = "onbudget_attempts"
VERSION = 1
MAX_BYTES = 64 << 20
MAX_WAITING = 20_000
MAX_ATTEMPTS = 32
BATCH_TIME = 0.2
CLOSE_TIME = 2.0


class AttemptRecord(TypedDict):
    start_ms: float
    """Milliseconds since the call began."""
    duration_ms: float
    ending: Literal["answered", "failed", "cut", "left", "unsent"]
    """An attempt that was cut, or left running, gives only a lower bound on its duration. An unsent
    one never got a connection from our own pool, and says nothing about the dependency."""
    status: int | None


class CallRecord(TypedDict):
    onbudget_attempts: int
    """The version of the format."""
    time: float
    """When the call began, in seconds since 1970."""
    method: str
    host: str
    route: str
    attempts: list[AttemptRecord]


class AttemptLog:
    """Appends one line for each call, from a thread. Several processes may share the file.

    A file that would pass `max_bytes` becomes PATH.1, and replaces the older one. When the disk
    fails or falls behind, records are dropped and counted in `dropped`: calls never wait for it.
    """

    def __init__(self, path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> None:
        self.path = Path(path).absolute()
        self.max_bytes = max_bytes
        self.dropped = 0
        target = self.path if self.path.exists() else self.path.parent
        if self.path.is_dir() or not self.path.parent.is_dir() or not os.access(target, os.W_OK):
            raise ConfigError(
                f"attempt_log = {str(path)!r} cannot be written. "
                "Name a file in a folder that exists and that this user may write to."
            )
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._waiting: list[CallRecord] = []
        self._writer: threading.Thread | None = None

    def listener(self) -> Listener:
        return _CallListener(self)

    def write(self, record: CallRecord) -> None:
        if self._process != os.getpid():
            self._reset()  # After a fork the thread is gone, and the parent has the backlog.
        with self._lock:
            if len(self._waiting) >= MAX_WAITING:
                self._drop(1, "the disk is not keeping up")
                return
            self._waiting.append(record)
            if self._writer is None:
                # Not a daemon, so that the last lines are written even if nobody calls `close`.
                writer = threading.Thread(target=self._drain, name="onbudget-log", daemon=False)
                try:
                    writer.start()
                    self._writer = writer
                except RuntimeError as error:
                    self._waiting.pop()
                    self._drop(1, str(error))

    def close(self) -> None:
        """Wait, for two seconds at most, until the waiting records are in the file."""
        self._closing.set()
        if self._process == os.getpid() and (writer := self._writer) is not None:
            writer.join(CLOSE_TIME)

    def _drain(self) -> None:
        while True:
            self._closing.wait(BATCH_TIME)
            with self._lock:
                batch, self._waiting = self._waiting, []
                if not batch:
                    self._writer = None
                    return
            lines = [json.dumps(each, separators=(",", ":")).encode() + b"\n" for each in batch]
            try:
                while lines:
                    del lines[: self._append(lines)]
            except OSError as error:
                with self._lock:
                    self._drop(len(lines), str(error))

    def _append(self, lines: list[bytes]) -> int:
        """Write as many lines as fit, or rotate the full file. Returns how many were written."""
        with self.path.open("ab") as file:
            if sys.platform != "win32":
                fcntl.flock(file, fcntl.LOCK_EX)
            held = os.fstat(file.fileno())
            if not (self.path.exists() and os.path.samestat(held, self.path.stat())):
                return 0  # Another process rotated it while we waited for the lock.
            fitting = bisect_right(list(accumulate(map(len, lines))), self.max_bytes - held.st_size)
            if not held.st_size:
                fitting = max(fitting, 1)  # A line that is too long for any file gets its own.
            file.write(b"".join(lines[:fitting]))
            if not fitting:
                self.path.replace(f"{self.path}.1")
            return fitting

    def _drop(self, records: int, why: str) -> None:
        message = f"The attempt log {self.path} is losing records: {why}."
        throttled(logging.WARNING, "attempt_log_dropped", message, path=str(self.path))
        self.dropped += records


class _CallListener(Listener):
    """Collects the attempts of one call, and hands them to the log when the call ends."""

    def __init__(self, log: AttemptLog) -> None:
        self._log = log
        self._attempts: list[Attempt] = []

    def on_attempt(self, attempt: Attempt) -> None:
        if attempt.number <= MAX_ATTEMPTS:
            self._attempts.append(attempt)

    def on_end(self, call: Call) -> None:
        if attempts := sorted(self._attempts, key=lambda attempt: attempt.number):
            self._log.write(
                {
                    "onbudget_attempts": VERSION,
                    "time": round(time.time() - (call.clock() - call.started), 3),
                    "method": attempts[0].method or "",
                    "host": attempts[0].dependency.rpartition("@")[2],
                    "route": attempts[0].route or "",
                    "attempts": [_record(attempt) for attempt in attempts],
                }
            )


def _record(attempt: Attempt) -> AttemptRecord:
    return {
        "start_ms": round(attempt.start * 1000, 3),
        "duration_ms": round(attempt.duration * 1000, 3),
        "ending": "left" if attempt.outcome == "interrupted" else attempt.outcome,
        "status": attempt.status,
    }
