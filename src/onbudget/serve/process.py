"""A worker's process: how it begins, and the supervisor's handle on it."""

import atexit
import math
import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection as Pipe
from typing import NamedTuple

from onbudget.errors import ConfigError
from onbudget.middleware.storage import sharing
from onbudget.serve import signals
from onbudget.serve.config import CLEAN_UP, RETIRE_LIMIT, Service
from onbudget.serve.control import SERVING, Control, Order
from onbudget.serve.log_setup import set_up_logging
from onbudget.serve.shared_state import Custody
from onbudget.telemetry.logs import logger

CANNOT_START = 2


class Sockets(NamedTuple):
    """Those that the supervisor keeps open from one worker to the next."""

    listening: socket.socket
    handover: tuple[socket.socket, ...]
    """The two ends of the queue for idle connections. Empty if they cannot be moved."""

    def close(self) -> None:
        for sock in (self.listening, *self.handover):
            sock.close()


class Child:
    def __init__(self, service: Service, sockets: Sockets) -> None:
        self.service = service
        self.order = Order.SERVE
        self.began = time.monotonic()
        self.has_served = False
        self.complaint: str | None = None
        """Why it asks to be replaced."""
        self._kill_at = math.inf
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_main, args=(service, sockets, theirs))
        if sys.platform != "win32":
            with signals.blocked():  # Apart, because starting this helper unblocks two of them.
                resource_tracker.ensure_running()
        with theirs, signals.blocked():
            self.process.start()

    def tell(self, order: Order) -> None:
        if order > self.order:
            self.order = order
            limit = self.service.stop_limit if self.has_served else 2 * CLEAN_UP
            limit += RETIRE_LIMIT if order is Order.RETIRE else 0
            self._kill_at = min(self._kill_at, time.monotonic() + limit + 2 * CLEAN_UP)
            with suppress(OSError):
                self.pipe.send(order)

    def signal(self, number: int) -> None:
        if self.process.pid is not None and self.process.is_alive():
            os.kill(self.process.pid, number)

    def read_reports(self, custody: Custody) -> None:
        try:
            while not self.pipe.closed and self.pipe.poll():
                if (report := self.pipe.recv()) == SERVING:
                    self.has_served = True
                    if self.order is not Order.SERVE:  # It has requests to finish after all.
                        self._kill_at += self.service.stop_limit
                elif isinstance(report, sharing.Shared):
                    custody.take(report)
                else:
                    self.complaint = report
                    logger.warning("Replacing worker %s: %s.", self.process.pid, report)
        except (EOFError, OSError):
            self.pipe.close()

    def kill_if_overdue(self) -> None:
        """A worker ends itself in time, unless it is frozen or native code holds the GIL."""
        if time.monotonic() > self._kill_at:
            self._kill_at = math.inf
            logger.error("Worker %s did not stop in time, and is killed.", self.process.pid)
            self.process.kill()


def _main(service: Service, sockets: Sockets, pipe: Pipe) -> None:
    try:
        _work(service, sockets, pipe)
    finally:
        # Python's own order. multiprocessing would first wait for the app's child processes, which
        # end only when these two tell them to.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()


def _work(service: Service, sockets: Sockets, pipe: Pipe) -> None:
    control = Control(pipe)
    sharing.listeners.append(control.report)
    os.environ.update(service.environment)
    if sys.platform != "win32":
        time.tzset()
    _undo_multiprocessing(sockets, pipe)
    try:
        set_up_logging(service)
        # Only now, since the supervisor has no need of it, and libraries read variables on import.
        from onbudget.serve.worker import Worker

        Worker(service, sockets, control).work()
        return
    except ConfigError as error:
        print(error, file=sys.stderr)
    except SystemExit as error:  # uvicorn has logged why a lifespan failed. An app may say it here.
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
    except Exception:
        logger.exception("The worker failed.")
    control.exit_within(CLEAN_UP)  # The app may have started threads, which Python would wait for.
    sys.exit(CANNOT_START)


def _undo_multiprocessing(sockets: Sockets, pipe: Pipe) -> None:
    """Let the app find the process as it would find one of its own."""
    multiprocessing.set_start_method(None, force=True)
    with suppress(OSError):
        sys.stdin = open(0, closefd=False)  # noqa: SIM115 - for debuggers
    if sys.platform != "win32":
        for fd in (pipe.fileno(), *(s.fileno() for s in (sockets.listening, *sockets.handover))):
            os.set_inheritable(fd, False)
        os.register_at_fork(after_in_child=sockets.close)  # A fork must not keep the port.
