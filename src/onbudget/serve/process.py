"""A worker's process: the supervisor's handle to it, and the code that it starts with."""

import atexit
import math
import multiprocessing
import os
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection as Pipe

from onbudget.errors import ConfigError
from onbudget.middleware.ratelimit.shared_buckets import holding_table
from onbudget.middleware.storage import sharing
from onbudget.serve import signals
from onbudget.serve.config import CLEANUP_TIME, RETIRE_TIMEOUT, ServeConfig
from onbudget.serve.control import SERVING, Command, Control, ReplaceRequest
from onbudget.serve.listener import Sockets
from onbudget.serve.log_setup import set_up_logging
from onbudget.serve.private import check_uvicorn
from onbudget.telemetry.logs import logger

CANNOT_START = 2
shared_files = ExitStack()
"""The supervisor keeps rate limits and metrics open, so they do not end with the last worker."""


class WorkerProcess:
    def __init__(self, config: ServeConfig, sockets: Sockets) -> None:
        self.config = config
        self.command = Command.SERVE
        self.start_time = time.monotonic()
        self.has_served = False
        self.replace_request: ReplaceRequest | None = None
        self._kill_at = math.inf
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_main, args=(config, sockets, theirs))
        if sys.platform != "win32":
            with signals.blocked():  # Separately, because starting it unblocks two signals.
                resource_tracker.ensure_running()
        with theirs, signals.blocked():
            self.process.start()

    def send(self, command: Command) -> None:
        if command > self.command:
            self.command = command
            limit = self.config.stop_timeout if self.has_served else 2 * CLEANUP_TIME
            limit += RETIRE_TIMEOUT if command is Command.RETIRE else 0
            self._kill_at = min(self._kill_at, time.monotonic() + limit + 2 * CLEANUP_TIME)
            with suppress(OSError):
                self.pipe.send(command)

    def signal(self, number: int) -> None:
        if self.process.pid is not None and self.process.is_alive():
            os.kill(self.process.pid, number)

    def poll(self) -> None:
        """Read the worker's reports, and kill it if it is overdue."""
        try:
            while not self.pipe.closed and self.pipe.poll():
                if (report := self.pipe.recv()) == SERVING:
                    self.has_served = True
                    if self.command is not Command.SERVE:  # It may now have requests to finish.
                        self._kill_at += self.config.stop_timeout
                elif isinstance(report, sharing.Shared):
                    try:
                        _keep_open(report)
                    except OSError as error:
                        message = "The %s may be reset when a worker ends: %s."
                        logger.warning(message, report.kind, error)
                else:
                    self.replace_request = report
                    logger.warning("Replacing worker %s: %s.", self.process.pid, report.reason)
        except (EOFError, OSError):
            self.pipe.close()
        # A worker ends itself in time, unless it is frozen or native code holds the GIL.
        if time.monotonic() > self._kill_at:
            self._kill_at = math.inf
            logger.error("Worker %s did not stop in time, and is killed.", self.process.pid)
            self.process.kill()


@cache
def _keep_open(shared: sharing.Shared) -> None:
    if shared.kind == "limits":
        shared_files.enter_context(holding_table(shared.path))
    else:
        from onbudget.telemetry.prometheus import holding_counts

        shared_files.enter_context(holding_counts(shared.path))


def _main(config: ServeConfig, sockets: Sockets, pipe: Pipe) -> None:
    control = Control(pipe)
    sharing.listeners.append(control.report)
    try:
        _prepare_process(config, sockets, pipe)
        set_up_logging(config)
        check_uvicorn()  # It may have been upgraded since the supervisor started.
        # The supervisor does not need this module, and libraries read variables on import.
        from onbudget.serve.worker import Worker

        Worker(config, sockets, control).main()
    except (Exception, SystemExit) as error:
        if isinstance(error, ConfigError):
            print(error, file=sys.stderr)
        elif not isinstance(error, SystemExit):
            logger.exception("The worker failed.")
        elif isinstance(error.code, str):  # If a lifespan failed, uvicorn has already logged why.
            print(error.code, file=sys.stderr)
        control.exit_within(CLEANUP_TIME)  # Python would wait for threads that the app started.
        sys.exit(CANNOT_START)
    finally:
        # A normal exit runs these first, and they have no public names. multiprocessing would
        # first wait for the app's child processes, which end only after these have run.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()


def _prepare_process(config: ServeConfig, sockets: Sockets, pipe: Pipe) -> None:
    """Undo what multiprocessing has changed, so that the app runs as in a process of its own."""
    os.environ.update(config.environment)
    multiprocessing.set_start_method(None, force=True)
    with suppress(OSError):
        sys.stdin = open(0, closefd=False)  # noqa: SIM115 - for debuggers
    if sys.platform != "win32":
        time.tzset()
        for fd in (pipe.fileno(), *(sock.fileno() for sock in (sockets.listening, *sockets.queue))):
            os.set_inheritable(fd, False)
        os.register_at_fork(after_in_child=sockets.close)  # A fork must not keep the port open.
