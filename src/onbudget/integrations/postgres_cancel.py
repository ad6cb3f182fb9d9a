"""Stop a statement that PostgreSQL is running, whichever driver sent it.

A cancel request travels on a new connection, which the server closes as its acknowledgement. The
request names a session and not a statement. So it is ignored if it comes before the statement, and
it would hit the next statement if that were sent while the request is in flight.
"""

import asyncio
import contextvars
import os
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cache
from time import perf_counter
from typing import Any, TypeAlias

from onbudget.errors import DeadlineExceeded

ACKNOWLEDGE_WITHIN = 0.04
"""A server that takes longer over a cancel request counts as silent, and loses its connection."""
END_WITHIN = 0.5
"""How long a server that does answer gets to end the statement."""
CANCEL_TIMEOUT = 2.0
"""A cancel request goes on for this long, even after its connection has been given up."""

FAILING_SQL = "SELECT 'onbudget: no time was left for a statement'::integer"
"""The error shows this text in the server's log."""

_FIRST_REPEAT = 0.01

CancelRequest: TypeAlias = Coroutine[Any, Any, None]
"""It returns when the server has acknowledged it."""


class Driver:
    """What differs between drivers. Only `fail_transaction` may block."""

    error: Callable[[str], DeadlineExceeded]

    def fileno(self, connection: Any) -> int:
        raise NotImplementedError

    def cancel_request(self, connection: Any) -> CancelRequest:
        """The request runs in another thread, and may outlive the connection."""
        raise NotImplementedError

    def interrupt(self, connection: Any, duplicate: socket.socket) -> None:
        """Make the driver see a lost connection. The server must not see that yet, because
        PgBouncer forgets a client that has left, and would drop its cancel request."""
        duplicate.shutdown(socket.SHUT_RD)

    def can_commit(self, connection: Any) -> bool:
        """Whether the server has an open transaction that may still be committed."""
        raise NotImplementedError

    def fail_transaction(self, connection: Any) -> Any:
        """Send `FAILING_SQL`. On an async connection, this returns an awaitable."""
        raise NotImplementedError

    def close(self, connection: Any) -> None:
        connection.close()

    def text(self, connection: Any, sql: object) -> object:
        """The statement as `str` or `bytes`."""
        return sql


class Cancellation:
    """The steps from a cut until the connection is either safe to use, or closed."""

    gave_up = False
    _request: Future[bool] | None = None
    _duplicate: socket.socket | None = None
    _sent_at = 0.0

    def __init__(self, driver: Driver, connection: Any) -> None:
        self._driver, self._connection = driver, connection
        # The driver may close its descriptor at any moment, and the number may be used again.
        with suppress(Exception), ExitStack() as unless_ours:
            number = driver.fileno(connection)
            duplicate = unless_ours.enter_context(socket.socket(fileno=socket.dup(number)))
            if driver.fileno(connection) == number:
                self._duplicate = duplicate
                unless_ours.pop_all()

    def advance(self, since_cut: float) -> float | None:
        """Call it while the statement runs. Returns the seconds until the next call is due."""
        if self.in_flight() is not None and (time_to_acknowledge := self.time_to_acknowledge()) > 0:
            return min(time_to_acknowledge, _FIRST_REPEAT)
        if not self._is_acknowledged() or since_cut >= END_WITHIN:
            self.give_up()
            return None
        try:
            request = self._driver.cancel_request(self._connection)
        except Exception:  # The connection has been lost or closed.
            self.give_up()
            return None
        self._request, self._sent_at = _send(request), perf_counter()
        return min(max(since_cut, _FIRST_REPEAT), ACKNOWLEDGE_WITHIN)

    def in_flight(self) -> Future[bool] | None:
        return None if self._request is None or self._request.done() else self._request

    def time_to_acknowledge(self) -> float:
        """How much longer the request that is in flight is waited for."""
        return 0.0 if self.gave_up else self._sent_at + ACKNOWLEDGE_WITHIN - perf_counter()

    def give_up(self) -> None:
        self.gave_up = True
        if self._duplicate is not None:
            with suppress(OSError):
                self._driver.interrupt(self._connection, self._duplicate)

    def finish(self) -> None:
        """The driver has returned. Close the connection if a request could still hit it."""
        self.gave_up |= not self._is_acknowledged()
        if (duplicate := self._duplicate) is not None:
            if (request := self.in_flight()) is None:
                duplicate.close()
            else:
                request.add_done_callback(lambda _: duplicate.close())
        if self.gave_up:
            self._driver.close(self._connection)

    def _is_acknowledged(self) -> bool:
        return self._request is None or (self._request.done() and self._request.result())


def _send(request: CancelRequest) -> Future[bool]:
    acknowledged: Future[bool] = Future()
    acknowledged.set_running_or_notify_cancel()  # Now nobody who waits for it can cancel it.

    async def run() -> None:
        try:
            async with asyncio.timeout(CANCEL_TIMEOUT):
                await request
        except Exception:
            acknowledged.set_result(False)
        else:
            acknowledged.set_result(True)

    loop = _loop_of(os.getpid())
    loop.call_soon_threadsafe(loop.create_task, run(), context=contextvars.Context())
    return acknowledged


class _RealTimeLoop(asyncio.SelectorEventLoop):
    def time(self) -> float:
        return perf_counter()  # `virtual_time()` replaces `monotonic`.


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """One thread sends all the requests of a process, so a silent server cannot pile threads up."""
    loop = _RealTimeLoop()
    run = contextvars.Context().run
    threading.Thread(
        target=run, args=[loop.run_forever], name="onbudget-cancel", daemon=True
    ).start()
    return loop
