"""A file of what each call's attempts met, which `onbudget plan` reads as evidence."""

from __future__ import annotations

import json
import math
import os
import sys
import threading
import time
from pathlib import Path

from onbudget.core.attempt import Attempt
from onbudget.core.attempt_record import VERSION, AttemptRecord, CallRecord, Ending, fold_ids
from onbudget.core.call import Call
from onbudget.core.errors import ConfigError
from onbudget.telemetry.logs import logger

if sys.platform != "win32":
    import fcntl

MAX_BYTES = 64 << 20
MAX_WAITING = 20_000
MAX_ATTEMPTS = 32
BATCH_TIME = 0.2
CLOSE_TIME = 2.0


class AttemptLog:
    """Appends one line for each call, from a thread. Several processes may share the file.

    A file that would pass `max_bytes` becomes PATH.1, in place of the one before. When the disk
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
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._waiting: list[CallRecord] = []
        self._writer: threading.Thread | None = None

    def write(self, call: Call, method: str, host: str, path: str) -> None:
        """Note a call that has just ended."""
        if not call.attempts:
            return
        if self._process != os.getpid():
            self._start_afresh()  # After a fork the thread is gone, and the parent has the backlog.
        now = call.clock()
        record: CallRecord = {
            "onbudget_attempts": VERSION,
            "time": round(time.time() - (now - call.started), 3),
            "method": method,
            "host": host.rpartition("@")[2],
            "route": path.partition("?")[0][:512],
            "attempts": [_record(each, call.started, now) for each in call.attempts[:MAX_ATTEMPTS]],
        }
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
        """Wait, for two seconds at most, until what was noted is in the file."""
        self._hurry.set()
        if self._process == os.getpid() and (writer := self._writer) is not None:
            writer.join(CLOSE_TIME)

    def _drain(self) -> None:
        while True:
            self._hurry.wait(BATCH_TIME)
            with self._lock:
                batch, self._waiting = self._waiting, []
                if not batch:
                    self._writer = None
                    return
            lines = [_line(record) for record in batch]
            try:
                while lines:
                    del lines[: self._append(lines)]
            except OSError as error:
                with self._lock:
                    self._drop(len(lines), str(error))

    def _append(self, lines: list[bytes]) -> int:
        """Write as many lines as fit, or set the full file aside. Returns how many were written."""
        with self.path.open("ab") as file:
            if sys.platform != "win32":
                fcntl.flock(file, fcntl.LOCK_EX)
            held = os.fstat(file.fileno())
            if not (self.path.exists() and os.path.samestat(held, self.path.stat())):
                return 0  # Another worker set it aside while we waited for the lock.
            size, fitting = held.st_size, 0
            while fitting < len(lines) and (
                not size or size + len(lines[fitting]) <= self.max_bytes
            ):
                size += len(lines[fitting])
                fitting += 1
            file.write(b"".join(lines[:fitting]))
            if not fitting:
                self.path.replace(f"{self.path}.1")
            return fitting

    def _drop(self, records: int, why: str) -> None:
        if not self.dropped:
            logger.warning("The attempt log %s is losing records: %s.", self.path, why)
        self.dropped += records


def _record(attempt: Attempt, began: float, now: float) -> AttemptRecord:
    failure = attempt.failure
    ending: Ending
    if attempt.phase == "pool" and attempt.status is None and (failure or attempt.ended > now):
        ending = "unsent"
    elif failure:
        ending = "cut" if failure.timed_out else "failed"
    else:
        ending = "left" if attempt.ended == math.inf else "answered"
    return {
        "start_ms": round((attempt.started - began) * 1000, 3),
        "duration_ms": round((min(attempt.ended, now) - attempt.started) * 1000, 3),
        "ending": ending,
        "status": attempt.status,
    }


def _line(record: CallRecord) -> bytes:
    # Paths carry ids and sometimes tokens, and the planner needs only the route.
    record["route"] = fold_ids(record["route"])
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"
