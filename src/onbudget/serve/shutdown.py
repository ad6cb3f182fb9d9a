"""A worker's graceful shutdown: stop accepting connections, and let running requests finish."""

import asyncio
from collections.abc import Callable

from onbudget.config.settings import ServerSettings
from onbudget.http.semantics import READS
from onbudget.middleware.budget.budget import unanswered
from onbudget.serve.config import CLEANUP_TIME, RETIRE_TIMEOUT
from onbudget.serve.connection import Connection
from onbudget.serve.control import Command, Control
from onbudget.serve.listener import Listener
from onbudget.serve.state import WorkerState
from onbudget.telemetry import metrics
from onbudget.telemetry.logs import logger

IDLE_GRACE = 0.5
"""How long idle connections stay open after the listener closes. A request may be on its way."""


class Shutdown:
    def __init__(self, control: Control, state: WorkerState, listener: Listener) -> None:
        self._control, self._state, self._listener = control, state, listener

    async def run(self, settings: ServerSettings, notify_app: Callable[[], None]) -> bool:
        """Return whether some requests had to be cancelled."""
        self._state.keep_alive = False  # From now on, each response closes its connection.
        if self._control.command is Command.RETIRE:
            await self._retire()
        else:
            logger.info("Stopping. A second Ctrl+C exits at once.")
            metrics.record(metrics.DRAINING, 1, {})
            await _wait_until(lambda: self._control.command is Command.STOP, settings.drain_delay)
            self._listener.close()
        return await self._finish_requests(settings.shutdown_grace, notify_app)

    async def _retire(self) -> None:
        """Leave the traffic to the other workers, and wait until only streams are left."""
        logger.info("Replaced by a new worker. Finishing the last requests.")
        self._listener.close()
        control = self._control

        def only_streams_left() -> bool:
            self._pass_on_idle_connections()
            connections = self._state.connections
            streams = sum(map(_is_streaming, connections))
            # A write may only be slow, and not hung. So we give up only on reads.
            hung = sum(request.is_read and request.overdue for request in unanswered)
            busy = len(self._state.tasks) > streams + hung
            return not (busy or self._listener.opening or len(connections) > streams)

        await _wait_until(lambda: control.stopping or only_streams_left(), RETIRE_TIMEOUT)
        control.retired = not control.stopping
        control.apply(Command.STOP)

    async def _finish_requests(self, grace: float, notify_app: Callable[[], None]) -> bool:
        state, retired, http = self._state, self._control.retired, self._http_connections
        clock = asyncio.get_running_loop().time
        end = clock() + grace
        await _wait_until(
            lambda: not (self._listener.opening or any(each.is_idle for each in http())),
            min(IDLE_GRACE, grace),
        )
        for connection in list(state.connections):
            # The client of a stream was not told to close, so it may send another request.
            if not (retired and isinstance(connection, Connection)):
                connection.shutdown()
        # An MCP server answers a write with an event stream, which `notify_app` would end early.
        await _wait_until(lambda: not any(map(_is_writing, http())), grace / 2)
        notify_app()

        def finished() -> bool:
            if retired:
                self._pass_on_idle_connections()
            return not (state.connections or state.tasks)

        if await _wait_until(finished, end - clock()):
            return False
        logger.warning("shutdown_grace is over: cancelling %d requests.", len(state.tasks))
        for connection in list(state.connections):
            connection.transport.abort()
        for task in state.tasks:
            task.cancel()
        await _wait_until(lambda: not state.tasks, CLEANUP_TIME)
        return True

    def _pass_on_idle_connections(self) -> None:
        for connection in self._http_connections():
            if (queue := self._listener.queue) and connection.is_idle:
                if not queue.put(connection.transport.inner.get_extra_info("socket").fileno()):
                    break
                connection.transport.abort()  # This closes only our file descriptor.

    def _http_connections(self) -> list[Connection]:
        return [each for each in self._state.connections if isinstance(each, Connection)]


async def _wait_until(done: Callable[[], bool], seconds: float) -> bool:
    clock = asyncio.get_running_loop().time
    end = clock() + seconds
    while not (is_done := done()) and clock() < end:
        await asyncio.sleep(min(0.02, end - clock()))
    return is_done


def _is_streaming(connection: object) -> bool:
    """A WebSocket, or an event stream that answers a read. These may never end."""
    if not isinstance(connection, Connection):
        return True
    return bool(connection.cycle) and connection.cycle.sends_events and not _is_writing(connection)


def _is_writing(connection: Connection) -> bool:
    cycle = connection.cycle
    return bool(cycle and not cycle.response_complete and cycle.method not in READS)
