"""Keep the right workers running, and turn signals into commands for them.

The supervisor owns the socket and does not import the app. So it can replace any worker with one
that has new code and settings. The new worker always starts first, except under `--reload`.
"""

import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from onbudget.errors import ConfigError
from onbudget.serve import MAX_WORKERS, signals
from onbudget.serve.config import ServeConfig, read_config
from onbudget.serve.control import Command
from onbudget.serve.listener import Sockets
from onbudget.serve.log_setup import set_up_logging
from onbudget.serve.process import CANNOT_START, WorkerProcess, shared_files
from onbudget.telemetry.logs import logger

FIRST_BACKOFF, MAX_BACKOFF = 0.5, 10.0
MIN_START_TIMEOUT = 60.0
"""A new worker gets this long to start, or ten times the slowest start so far if that is more."""
OVERLAP = 2.0
"""How long the next replacement waits for the last old worker to end. The wait keeps the number
of processes low, and its limit stops one long request from delaying new settings."""
MIN_RETIRING_LIMIT = 2
_POLL_INTERVAL = 0.1


class Supervisor:
    """Under `--reload`, `changes` yields the changed files."""

    def __init__(
        self, config: ServeConfig, sock: socket.socket, changes: Iterator[set[Path]] | None
    ) -> None:
        self._changes = changes
        self._latest = self._last_good = config  # A worker has started with the last good one.
        self._count = config.workers
        # The state of a TLS connection cannot move to another worker.
        has_queue = sys.platform != "win32" and config.options.ssl_certfile is None
        queue = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM) if has_queue else ()
        self._sockets = Sockets(sock, queue)
        self._workers: list[WorkerProcess] = []
        self._initial: list[WorkerProcess] = []
        self._signals: deque[int] = deque()
        self._command = Command.SERVE
        self._status = 0
        self._interrupted = False
        self._terminal_seen: float | None = None
        self._backoff = FIRST_BACKOFF
        self._start_timeout = MIN_START_TIMEOUT
        self._next_start = self._next_replacement = 0.0

    def run(self) -> int:
        """Serve until a signal says to stop. Returns the exit status."""
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        under_nohup = any(signal.getsignal(n) == signal.SIG_IGN for n in signals.RELOADS)
        signals.handle(signals.FATAL + signals.SCALING, lambda n, _: self._signals.append(n))
        if not under_nohup and _has_terminal():
            self._terminal_seen = time.monotonic()
        self._start_missing()
        self._initial = [*self._workers]
        try:
            while self._command is Command.SERVE or self._workers:
                pipes = [worker.pipe for worker in self._workers if not worker.pipe.closed]
                ends = [worker.process.sentinel for worker in self._workers]
                if woken in wait([woken, *pipes, *ends], _POLL_INTERVAL):
                    woken.recv(4096)
                self._step()
        finally:
            signal.set_wakeup_fd(-1)
            self._stop(Command.STOP)
            shared_files.close()
        return self._status

    def _step(self) -> None:
        while self._signals:
            self._on_signal(signal.Signals(self._signals.popleft()))
        for worker in [*self._workers]:
            self._check(worker)
        if self._command is not Command.SERVE:
            return
        if self._terminal_seen is not None:
            if _has_terminal():
                self._terminal_seen = time.monotonic()
            elif time.monotonic() > self._terminal_seen + 2:  # No SIGHUP, so we were disowned.
                self._terminal_seen = None
        if self._changes is not None and (paths := next(self._changes)):
            logger.warning("Reloading after a change to %s.", ", ".join(sorted(map(str, paths))))
            self._reload()
        self._retire_surplus()
        if time.monotonic() >= self._next_start:
            self._start_missing()
            self._start_replacement()

    def _on_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGINT and self._interrupted:
            for worker in self._workers:
                worker.process.kill()
            self._stop(Command.STOP, 128 + number)
        elif number in signals.STOPS:
            self._interrupted |= number == signal.SIGINT
            # `drain_delay` is for a load balancer, so Ctrl+C skips it.
            self._stop(Command.DRAIN if number == signal.SIGTERM else Command.STOP)
        elif number in signals.FOR_THE_APP:
            for worker in self._workers:
                worker.signal(number)
        elif self._command is not Command.SERVE:
            pass
        elif number in signals.SCALING:
            step = 1 if number == signal.SIGTTIN else -1
            self._count = min(max(self._count + step, 1), MAX_WORKERS)
            logger.info("%s: the number of workers is now %d.", number.name, self._count)
        elif self._terminal_seen is not None and not _has_terminal():
            self._stop(Command.STOP)  # This SIGHUP means that the terminal was closed.
        else:
            logger.info("SIGHUP: reading the settings again, and replacing the workers.")
            self._reload()

    def _stop(self, command: Command, status: int = 0) -> None:
        self._command, self._status = max(self._command, command), status or self._status
        self._sockets.close()  # Otherwise the kernel would keep queueing connections.
        for worker in self._workers:
            worker.send(self._command)

    def _reload(self) -> None:
        try:
            config = read_config(self._latest.options)
            set_up_logging(config)
        except ConfigError as error:
            with suppress(ConfigError):  # Loading a bad --log-config closes the old handlers.
                set_up_logging(self._latest)
            logger.error("The workers keep their old settings. %s", error)
            return
        # A worker that hangs at start-up must not delay the release that fixes it.
        for worker in self._told_to(Command.SERVE):
            self._check(worker)
            if not worker.has_served and worker not in self._initial:
                worker.send(Command.STOP)
        if config.workers != self._latest.workers:
            self._count = config.workers
        self._latest, self._backoff, self._next_start = config, FIRST_BACKOFF, 0.0
        if self._changes is not None:
            # As in uvicorn: in development, an app may hold a file or a port that it cannot share.
            self._last_good = config
            for worker in self._workers:
                worker.send(Command.STOP)

    def _check(self, worker: WorkerProcess) -> None:
        alive, was_starting = worker.process.is_alive(), not worker.has_served
        worker.poll()
        pid, age = worker.process.pid, time.monotonic() - worker.start_time
        if not alive:
            self._workers.remove(worker)
            worker.pipe.close()
        if worker.command is not Command.SERVE:
            return
        if was_starting and worker.has_served:
            self._start_timeout = max(self._start_timeout, 10 * age)
            if worker.config is self._latest:
                self._last_good, self._backoff = self._latest, FIRST_BACKOFF
        # We cannot know how long the first start takes, or a start in a debugger.
        can_time_out = worker not in self._initial and self._changes is None
        if worker.has_served and not alive:
            logger.warning("Worker %s ended with status %s.", pid, worker.process.exitcode)
            self._next_start = time.monotonic() + _POLL_INTERVAL
        elif not alive:
            self._failed_to_start(worker, f"Worker {pid} could not start.")
        elif not worker.has_served and age > self._start_timeout and can_time_out:
            worker.send(Command.STOP)
            self._failed_to_start(worker, f"Worker {pid} has not started after {age:.0f} s.")

    def _failed_to_start(self, worker: WorkerProcess, what: str) -> None:
        if self._changes is not None:
            logger.error("%s Waiting for a file to change.", what)
            self._next_start = float("inf")
        elif worker in self._initial:
            self._stop(Command.STOP, CANNOT_START)
        else:
            others = " The other workers go on serving." if self._serving() else ""
            logger.error("%s%s Trying again in %g s.", what, others, self._backoff)
            self._next_start = time.monotonic() + self._backoff
            self._backoff = min(2 * self._backoff, MAX_BACKOFF)

    def _told_to(self, command: Command) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.command is command]

    def _serving(self) -> list[WorkerProcess]:
        return [worker for worker in self._told_to(Command.SERVE) if worker.has_served]

    def _retire_surplus(self) -> None:
        """Retire workers that asked for it first, then those with old settings, then the oldest."""
        serving = self._serving()
        serving.sort(key=lambda w: (not self._needs_replacement(w), w.config is self._latest))
        for worker in serving[: -self._count]:
            worker.send(Command.RETIRE)
            self._next_replacement = time.monotonic() + OVERLAP
        for worker in self._told_to(Command.RETIRE)[: -2 * self._retiring_limit()]:
            logger.warning("Too many old workers remain. Stopping worker %s.", worker.process.pid)
            worker.send(Command.STOP)

    def _retiring_limit(self) -> int:
        """With this many old workers, only urgent replacements start. Twice as many is the most."""
        return max(self._count, MIN_RETIRING_LIMIT)

    def _needs_replacement(self, worker: WorkerProcess) -> bool:
        request = worker.replace_request
        has_room = len(self._told_to(Command.RETIRE)) < self._retiring_limit()
        return request is not None and (request.urgent or has_room)

    def _start_missing(self) -> None:
        """A missing worker is started with settings that are known to work."""
        present = self._told_to(Command.SERVE) if self._changes is None else self._workers
        for _ in range(self._count - len(present)):
            self._start(self._last_good)

    def _start_replacement(self) -> None:
        serving = self._serving()
        if len(serving) < len(self._told_to(Command.SERVE)):
            return
        if len(serving) < len(self._workers) and time.monotonic() < self._next_replacement:
            return
        # If the latest settings have failed, retrying them would never replace a hung worker.
        if any(map(self._needs_replacement, serving)):
            self._start(self._latest if self._backoff == FIRST_BACKOFF else self._last_good)
        elif any(worker.config is not self._latest for worker in serving):
            self._start(self._latest)

    def _start(self, config: ServeConfig) -> None:
        try:
            self._workers.append(WorkerProcess(config, self._sockets))
        except OSError as error:  # Out of memory or of processes.
            logger.error("Cannot start a worker: %s.", error.strerror)
            self._next_start = time.monotonic() + MAX_BACKOFF


def _has_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False
