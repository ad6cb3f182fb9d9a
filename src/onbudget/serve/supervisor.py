"""Keep the right workers running, and turn signals into orders for them.

The supervisor owns the socket and does not import the app, so any worker can be replaced by one
with new code and settings. The new one always starts first, except under `--reload`.
"""

import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue

from onbudget.errors import ConfigError
from onbudget.serve import signals
from onbudget.serve.config import Service
from onbudget.serve.control import Order, Routine
from onbudget.serve.log_setup import set_up_logging
from onbudget.serve.process import CANNOT_START, Child, Sockets
from onbudget.serve.shared_state import Custody
from onbudget.telemetry.logs import logger

MOST_WORKERS = 256
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 10.0
LEAST_START_LIMIT = 60.0
"""A replacement has failed if it takes this long to start, and ten times as long as any before."""
OVERLAP = 2.0
"""How long the next replacement waits for the last worker to end. This keeps the number of
processes down, and yet one long request does not hold up a new limit."""
LEAST_ROOM_TO_RETIRE = 2
_TICK = 0.1


class Supervisor:
    """`read` reads the files again. `changed` gets the files that change, under `--reload`."""

    def __init__(
        self,
        service: Service,
        read: Callable[[], Service],
        sock: socket.socket,
        changed: SimpleQueue[Path] | None = None,
    ) -> None:
        self._read, self._changed = read, changed
        self._wanted = self._proven = service
        """The latest settings, and the latest with which a worker has started."""
        self._count = service.workers
        # The state of a TLS connection is in its worker's memory.
        movable = sys.platform != "win32" and service.options.certfile is None
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM) if movable else ()
        self._sockets = Sockets(sock, ends)
        self._custody = Custody()
        self._children: list[Child] = []
        self._first: list[Child] = []
        self._signals: deque[signal.Signals] = deque()
        self._order = Order.SERVE
        self._status = 0
        self._interrupted = False
        self._terminal_seen: float | None = None
        self._ignores_hang_up = any(signal.getsignal(n) == signal.SIG_IGN for n in signals.RELOADS)
        self._backoff = FIRST_BACKOFF
        self._start_limit = LEAST_START_LIMIT
        self._next_start = self._next_replacement = 0.0

    def run(self) -> int:
        """Serve until a signal says to stop. Returns the exit status."""
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
        for number in signals.FATAL + signals.SCALING:
            signal.signal(number, lambda number, _: self._signals.append(signal.Signals(number)))
        if not self._ignores_hang_up and _has_terminal():
            self._terminal_seen = time.monotonic()
        self._start_missing()
        self._first = [*self._children]
        try:
            while self._order is Order.SERVE or self._children:
                pipes = [child.pipe for child in self._children if not child.pipe.closed]
                ends = [child.process.sentinel for child in self._children]
                if woken in wait([woken, *pipes, *ends], _TICK):
                    woken.recv(4096)
                self._step()
        finally:
            signal.set_wakeup_fd(-1)
            self._stop(Order.STOP)
            self._custody.close()
        return self._status

    def _step(self) -> None:
        while self._signals:
            self._on_signal(self._signals.popleft())
        for child in [*self._children]:
            self._look_at(child)
        if self._order is not Order.SERVE:
            return
        if self._terminal_seen is not None:
            if _has_terminal():
                self._terminal_seen = time.monotonic()
            elif time.monotonic() > self._terminal_seen + 2:  # No SIGHUP came: we were disowned.
                self._terminal_seen = None
        if self._changed is not None and not self._changed.empty():
            paths = {str(self._changed.get()) for _ in range(self._changed.qsize())}
            logger.warning("Reloading after a change to %s.", ", ".join(sorted(paths)))
            self._reload()
        self._retire_surplus()
        if time.monotonic() >= self._next_start:
            self._start_missing()
            self._start_replacement()

    def _on_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGINT and self._interrupted:
            for child in self._children:
                child.process.kill()
            self._stop(Order.STOP, 128 + number)
        elif number in signals.STOPS:
            self._interrupted |= number == signal.SIGINT
            # Only a load balancer needs the delay, and it is not behind a Ctrl+C.
            self._stop(Order.DRAIN if number == signal.SIGTERM else Order.STOP)
        elif number in signals.FOR_THE_APP:
            for child in self._children:
                child.signal(number)
        elif self._order is not Order.SERVE:
            pass
        elif number in signals.SCALING:
            step = 1 if number == signal.SIGTTIN else -1
            self._count = min(max(self._count + step, 1), MOST_WORKERS)
            logger.info("%s: the number of workers is now %d.", number.name, self._count)
        elif self._terminal_seen is not None and not _has_terminal():
            self._stop(Order.STOP)  # This SIGHUP means that the terminal was closed.
        else:
            logger.info("SIGHUP: reading the settings again, and replacing the workers.")
            self._reload()

    def _stop(self, order: Order, status: int = 0) -> None:
        self._order, self._status = max(self._order, order), status or self._status
        self._sockets.close()  # Or the kernel would go on queueing connections for nobody.
        for child in self._children:
            child.tell(self._order)

    def _reload(self) -> None:
        try:
            service = self._read()
            set_up_logging(service)
        except ConfigError as error:
            with suppress(ConfigError):  # A bad --log-config has closed the handlers of the last.
                set_up_logging(self._wanted)
            logger.error("The workers keep their old settings. %s", error)
            return
        self._stop_starting()
        if service.workers != self._wanted.workers:
            self._count = service.workers
        self._wanted, self._backoff, self._next_start = service, FIRST_BACKOFF, 0.0
        if self._changed is not None:
            # As in uvicorn: in development, an app may hold a file or a port that it cannot share.
            self._proven = service
            for child in self._children:
                child.tell(Order.STOP)

    def _stop_starting(self) -> None:
        """A start that hangs must not hold up the release that mends it."""
        for child in self._staying():
            self._look_at(child)
            if not child.has_served and child not in self._first:
                child.tell(Order.STOP)

    def _look_at(self, child: Child) -> None:
        alive, was_starting = child.process.is_alive(), not child.has_served
        child.read_reports(self._custody)
        child.kill_if_overdue()
        pid, age = child.process.pid, time.monotonic() - child.began
        if not alive:
            self._children.remove(child)
            child.pipe.close()
        if child.order is not Order.SERVE:
            return
        if was_starting and child.has_served:
            self._start_limit = max(self._start_limit, 10 * age)
            if child.service is self._wanted:
                self._proven, self._backoff = self._wanted, FIRST_BACKOFF
        if child.has_served and not alive:
            logger.warning("Worker %s ended with status %s.", pid, child.process.exitcode)
            self._next_start = time.monotonic() + _TICK
        elif not alive:
            self._failed_to_start(child, f"Worker {pid} could not start.")
        elif not child.has_served and age > self._start_limit and self._has_start_limit(child):
            child.tell(Order.STOP)
            self._failed_to_start(child, f"Worker {pid} has not started after {age:.0f} s.")

    def _has_start_limit(self, child: Child) -> bool:
        """We cannot know how long the first start takes, nor a start that is in a debugger."""
        return child not in self._first and self._changed is None

    def _failed_to_start(self, child: Child, what: str) -> None:
        if self._changed is not None:
            logger.error("%s Waiting for a file to change.", what)
            self._next_start = float("inf")
        elif child in self._first:
            self._stop(Order.STOP, CANNOT_START)
        else:
            others = " The other workers go on serving." if self._serving() else ""
            logger.error("%s%s Trying again in %g s.", what, others, self._backoff)
            self._next_start = time.monotonic() + self._backoff
            self._backoff = min(2 * self._backoff, LONGEST_BACKOFF)

    def _staying(self) -> list[Child]:
        return [child for child in self._children if child.order is Order.SERVE]

    def _serving(self) -> list[Child]:
        return [child for child in self._staying() if child.has_served]

    def _retire_surplus(self) -> None:
        """First those that ask for it, then those with old settings, then the oldest."""
        serving = self._serving()
        serving.sort(key=lambda child: (not self._is_due(child), child.service is self._wanted))
        for child in serving[: -self._count]:
            child.tell(Order.RETIRE)
            self._next_replacement = time.monotonic() + OVERLAP
        for child in self._retiring()[: -2 * self._room_to_retire()]:
            logger.warning("Too many old workers are left. Stopping worker %s.", child.process.pid)
            child.tell(Order.STOP)

    def _retiring(self) -> list[Child]:
        return [child for child in self._children if child.order is Order.RETIRE]

    def _room_to_retire(self) -> int:
        """With this many old workers, routine replacements wait. Twice as many is the limit."""
        return max(self._count, LEAST_ROOM_TO_RETIRE)

    def _is_due(self, child: Child) -> bool:
        if isinstance(child.complaint, Routine):
            return len(self._retiring()) < self._room_to_retire()
        return child.complaint is not None

    def _start_missing(self) -> None:
        """A gap is filled with settings that are known to work."""
        present = self._staying() if self._changed is None else self._children
        for _ in range(self._count - len(present)):
            self._start(self._proven)

    def _start_replacement(self) -> None:
        serving = self._serving()
        if len(serving) < len(self._staying()):
            return
        if len(serving) < len(self._children) and time.monotonic() < self._next_replacement:
            return
        # With settings that have failed to start, a worker that needs help would get none.
        if any(map(self._is_due, serving)):
            self._start(self._wanted if self._backoff == FIRST_BACKOFF else self._proven)
        elif any(child.service is not self._wanted for child in serving):
            self._start(self._wanted)

    def _start(self, service: Service) -> None:
        try:
            self._children.append(Child(service, self._sockets))
        except OSError as error:  # Out of memory or of processes.
            logger.error("Cannot start a worker: %s.", error.strerror)
            self._next_start = time.monotonic() + LONGEST_BACKOFF


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
