"""Run one worker in this process, or several in their own, and turn signals into stops."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from onbudget.core.errors import ConfigError
from onbudget.server.listener import bind
from onbudget.server.observation import access_log
from onbudget.server.worker import Service, Worker
from onbudget.telemetry.logs import logger

CANNOT_START = 2


def serve(service: Service, host: str, port: int, workers: int) -> int:
    """Serve until a signal says to stop. Returns the exit status."""
    service.tls()  # A bad certificate is reported once, and before the app starts.
    _log_to_stderr(service.log_level)
    with bind(host, port) as sock:
        if workers > 1:
            return _Supervisor(service, sock).run(workers)
        worker = Worker(service, sock)
        _on_signals(worker.stop, again=lambda number: os._exit(128 + number))
        return _work(worker)


def _on_signals(first: Callable[[int], None], again: Callable[[int], None]) -> None:
    handlers = iter([first])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: next(handlers, again)(number))


def _log_to_stderr(level: str) -> None:
    """Only our own logs and uvicorn's: the root logger is the app's to set up."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
    handler.addFilter(lambda record: not logging.getLogger().handlers)
    for name in ("onbudget", "uvicorn"):
        logging.getLogger(name).addHandler(handler)
    logger.setLevel(level.upper())
    access_log.addHandler(logging.StreamHandler(sys.stdout))
    access_log.setLevel(logging.INFO)
    access_log.propagate = False
    logging.getLogger("uvicorn.error").setLevel(max(logger.level, logging.WARNING))


def _work(worker: Worker) -> int:
    try:
        worker.work()
    except SystemExit:  # uvicorn's way to say that the lifespan failed, which it has logged.
        return CANNOT_START
    return 0


def _child(service: Service, sock: socket.socket) -> None:
    _log_to_stderr(service.log_level)
    try:
        worker = Worker(service, sock)
        # Ctrl+C reaches us twice, from the terminal and from the parent, so the parent counts.
        _on_signals(worker.stop, again=worker.stop)
        threading.Thread(target=_stop_if_orphaned, args=[worker], daemon=True).start()
        sys.exit(_work(worker))
    except ConfigError as error:
        print(error, file=sys.stderr)
    except Exception:
        logger.exception("The worker failed.")
    sys.exit(CANNOT_START)


def _stop_if_orphaned(worker: Worker) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        worker.stop(signal.SIGINT)


class _Supervisor:
    """Replaces a worker that dies. One that cannot start stops them all: so would the next."""

    def __init__(self, service: Service, sock: socket.socket) -> None:
        self._service, self._sock = service, sock
        self._workers: list[BaseProcess] = []
        self._stop_signal: int | None = None

    def run(self, count: int) -> int:
        _on_signals(self._note, again=self._kill)
        status = 0
        while self._stop_signal is None:
            while len(self._workers) < count:
                self._start()
            wait([worker.sentinel for worker in self._workers], timeout=0.05)
            for worker in [worker for worker in self._workers if not worker.is_alive()]:
                self._workers.remove(worker)
                if worker.exitcode == CANNOT_START:
                    status, self._stop_signal = CANNOT_START, signal.SIGINT
                elif self._stop_signal is None:
                    logger.warning("Worker %s ended with %s.", worker.pid, worker.exitcode)
                    time.sleep(0.1)
        self._sock.close()  # Or the kernel would go on queueing connections for nobody.
        for worker in self._workers:
            if worker.pid is not None and worker.is_alive():
                os.kill(worker.pid, self._stop_signal)
        for worker in self._workers:
            worker.join()
        return status

    def _start(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        worker = spawn.Process(target=_child, args=(self._service, self._sock))
        worker.start()
        self._workers.append(worker)

    def _note(self, number: int) -> None:
        self._stop_signal = number

    def _kill(self, number: int) -> None:
        for worker in self._workers:
            worker.kill()
        os._exit(128 + number)
