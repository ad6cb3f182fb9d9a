"""One serving process: start the app, guard it, and stop without failing a request."""

import asyncio
import gc
import signal
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from types import FrameType
from typing import Any

import uvicorn

from onbudget.config.settings import RequestSettings
from onbudget.errors import ConfigError
from onbudget.http.semantics import READS
from onbudget.middleware.asgi import App, Receive, Scope, Send
from onbudget.middleware.budget.budget import unanswered
from onbudget.middleware.probes import PROBES, READINESS, answer_probe
from onbudget.middleware.proxies import ProxyHeaders
from onbudget.middleware.stack import GUARDED, Middleware
from onbudget.serve import signals
from onbudget.serve.address import url_of
from onbudget.serve.apps import adapt, import_app
from onbudget.serve.config import CLEAN_UP, RETIRE_LIMIT, Service
from onbudget.serve.connection import send_in_slices
from onbudget.serve.connection_queue import Handover, MovableConnection
from onbudget.serve.control import SERVING, Control, Order, Routine
from onbudget.serve.cycle import Exchange
from onbudget.serve.listener import Listener
from onbudget.serve.process import Sockets
from onbudget.serve.watchdog import Pools
from onbudget.serve.wsgi.bridge import Bridge
from onbudget.telemetry import metrics
from onbudget.telemetry.logs import logger

LINGER = 0.5
"""How long an idle connection stays open once the server has stopped listening. A request may be
on its way down it, and would be lost."""


class Worker(uvicorn.Server):
    """It follows the supervisor's orders. uvicorn's `should_exit` is only news for the app."""

    def __init__(self, service: Service, sockets: Sockets, control: Control) -> None:
        self._service, self._sock, self._control = service, sockets.listening, control
        self._handover = Handover(*sockets.handover) if sockets.handover else None
        for end in sockets.handover:
            end.setblocking(False)
        options, proxies = service.options, service.forwarded_allow_ips
        self._probes = {options.root_path + path: path for path in PROBES}
        self._answers_probes = True
        self._script_name = ""
        self._retired = False
        self._signalled: str | None = None
        super().__init__(
            uvicorn.Config(
                ProxyHeaders(self._enter, service.server.trusted_proxies or proxies).__call__,
                interface="asgi3",
                http=type("Connection", (MovableConnection,), {"settings": service.server}),
                root_path=options.root_path,
                limit_max_requests=options.max_requests,
                limit_max_requests_jitter=options.max_requests_jitter,
                workers=1,
                proxy_headers=False,
                access_log=False,  # It would hold query strings.
                log_config=None,
                server_header=False,
            )
        )

    def work(self) -> None:
        self._handle(*signals.FATAL)
        signals.reset_in_forks(self)
        signals.unblock()
        self._app: App = import_app(self._service.options)
        self._handle(*signals.STOPS)  # As under uvicorn, an import cannot take these over.
        new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.SelectorEventLoop
        if find_spec("uvloop"):
            from uvloop import new_event_loop as new_loop
        with asyncio.Runner(loop_factory=new_loop) as runner:
            try:
                runner.run(self.serve())
            except BaseException:
                self._control.exit_within(2 * CLEAN_UP)
                raise

    def _handle(self, *numbers: int) -> None:
        for number in numbers:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """If the whole group got the signal, the supervisor's order follows. If only this worker
        did, it is replaced. Libraries find the server as the owner of this method."""
        if number in signals.STOPS:
            self._signalled = f"it got {signal.Signals(number).name}"
            if not self.started:
                self._control.follow(Order.STOP)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def _enter(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("path") in self._probes and scope["type"] == "http":
            draining = self._control.stopping and not self._retired
            draining &= self._probes[scope["path"]] == READINESS
            if self._answers_probes or draining:
                return answer_probe(scope, send, draining=draining)
        if self._script_name and scope.get("root_path") == "":
            scope["root_path"] = self._script_name
        if scope.get("scheme") == "https" and self._tls:
            send = partial(send_in_slices, send)
        return self._app(scope, receive, send)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        service, options = self._service, self._service.options
        self._tls = options.tls()
        self._app = adapt(self._app, options)
        self._script_name = self._app.script_name if isinstance(self._app, Bridge) else ""
        self._pools = Pools(self._app, options.threads)
        self._control.time_to_stop = 2 * CLEAN_UP
        if not await self._start_lifespan():
            self.should_exit = True
            return
        self._control.time_to_stop = service.stop_limit
        self._apps_handler = signals.Witness(ours=self._on_signal)
        try:
            await self._guard_app()
            gc.freeze()  # What was made at start-up stays, so the collector need not pause over it.
            await self._update_once_per_second(0)  # Sets the Date header for the first response.
            self._listener = Listener(
                self._sock,
                self._handover,
                self._protocol,
                tls=self._tls,
                handshake_timeout=service.server.read_header_timeout,
                backlog=options.backlog,
            )
        except ConfigError:
            await self._end_lifespan()
            raise
        self.started = True
        self._control.report(SERVING)
        url = url_of(self._sock, "https" if self._tls else "http")
        logger.info("Serving %s on %s", options.target, url)

    async def _start_lifespan(self) -> bool:
        """False if we were told to stop first. Closing the loop then cancels the lifespan."""
        starting = asyncio.create_task(self.lifespan.startup())
        while not (await asyncio.wait([starting], timeout=0.05))[0]:
            if self._control.stopping:
                logger.warning("Stopping before the app has started: cancelling its lifespan.")
                return False
        if self.lifespan.should_exit:
            raise SystemExit  # uvicorn has logged the cause.
        return True

    async def _guard_app(self) -> None:
        """Only now is it known whether the app has a middleware: its lifespan passed through."""
        service = self._service
        own: Middleware | None = self.lifespan.state.pop(GUARDED, None)
        self._guard = own or Middleware(self._app, config=service)
        self._answers_probes = self._guard.settings.probes
        if own is None:
            self._app = self._guard
            # It was made too late to see the lifespan begin.
            await self._guard.find_store({"type": "lifespan"})
        elif service.routes or any(
            value not in (getattr(RequestSettings(), key), getattr(own.settings, key))
            for key, value in vars(service.server).items()
            if hasattr(own.settings, key) and key != "trusted_proxies"  # The server applies that.
        ):
            logger.warning(
                "The app has its own middleware, which ignores the request-level settings of "
                "onbudget.toml. To apply them, pass it config=onbudget.load()."
            )

    def _protocol(self) -> MovableConnection:
        protocol: Any = self.config.http_protocol_class
        return protocol(self.config, self.server_state, self.lifespan.state)  # type: ignore[no-any-return]

    async def main_loop(self) -> None:
        def ordered() -> bool:
            if self._control.order is Order.SERVE and (complaint := self._complaint()):
                self._control.complain(complaint)
            return self._control.order is not Order.SERVE

        await self._until(ordered, every=0.1)

    def _complaint(self) -> str | None:
        """Why this worker should be replaced."""
        if pool := self._pools.used_up(self._guard.settings):
            return f"{pool} hang"
        if self._signalled or self.should_exit:
            return self._signalled or "the app asked it to exit"
        if self.limit_max_requests and self.server_state.total_requests >= self.limit_max_requests:
            return Routine(f"it has served {self.limit_max_requests} requests")
        return None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.server_state.lame_duck = True  # From now on, each response closes its connection.
        for connection in list(self.server_state.connections):
            connection.retire(within=0)
        if self._control.order is Order.RETIRE:
            await self._retire()
        else:
            await self._drain()
        cut_short = await self._finish_requests()
        if cut_short:  # Hung threads may fill the executor, and closing the store needs one.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
        cut_short |= await self._end_lifespan()
        await self._guard.aclose()
        if cut_short:  # A handler's thread may never end, and Python would wait for it.
            self._control.exit_within(CLEAN_UP)

    async def _drain(self) -> None:
        logger.info("Stopping. A second Ctrl+C exits at once.")
        metrics.record(metrics.DRAINING, 1, {})
        delay = self._service.server.drain_delay
        await self._until(lambda: self._control.order is Order.STOP, delay)
        self._listener.close()

    async def _retire(self) -> None:
        """Leave the traffic to the others, and wait until only streams are left."""
        logger.info("Replaced by a new worker. Finishing the last requests.")
        self._listener.close()

        def only_streams_left() -> bool:
            self._hand_over()
            connections = self.server_state.connections
            streams = sum(map(_is_streaming, connections))
            # A write may be slow and not hung, so only reads are given up.
            hung = sum(request.is_read and request.overdue for request in unanswered)
            busy = len(self.server_state.tasks) > streams + hung
            return not (busy or self._listener.opening or len(connections) > streams)

        await self._until(lambda: self._control.stopping or only_streams_left(), RETIRE_LIMIT)
        self._retired = not self._control.stopping
        self._control.follow(Order.STOP)

    def _hand_over(self) -> None:
        for connection in self._http_connections():
            if self._handover and connection.idle and not self._handover.send(connection):
                break

    async def _finish_requests(self) -> bool:
        """Returns whether some had to be cancelled."""
        state, grace = self.server_state, self._service.server.shutdown_grace
        clock = asyncio.get_running_loop().time
        end = clock() + grace
        await self._until(
            lambda: not (self._listener.opening or any(c.idle for c in self._http_connections())),
            min(LINGER, grace),
        )
        for connection in list(state.connections):
            # A stream's client was not told to close, and may send a request once that has ended.
            if not (self._retired and isinstance(connection, MovableConnection)):
                connection.shutdown()
        # An MCP server answers a write with an event stream, which the news would end half way.
        await self._until(lambda: not any(map(_is_writing, self._http_connections())), grace / 2)
        self._tell_the_app()

        def finished() -> bool:
            if self._retired:
                self._hand_over()
            return not (state.connections or state.tasks)

        if await self._until(finished, end - clock()):
            return False
        logger.warning("shutdown_grace is over: cancelling %d requests.", len(state.tasks))
        for connection in list(state.connections):
            connection.transport.abort()
        for task in state.tasks:
            task.cancel()
        await self._until(lambda: not state.tasks, CLEAN_UP)
        return True

    def _tell_the_app(self) -> None:
        """Apps end their streams when uvicorn stops. They learn of it by patching `handle_exit`,
        by reading `should_exit`, or by a handler of their own for SIGTERM."""
        self.handle_exit(signal.SIGTERM, None)
        if self._apps_handler.has_run:  # The whole group got the signal.
            return
        if callable(handler := signal.getsignal(signal.SIGTERM)) and handler != self._on_signal:
            signal.raise_signal(signal.SIGTERM)

    async def _end_lifespan(self) -> bool:
        """Returns whether it ran out of time."""
        try:
            async with asyncio.timeout(limit := self._service.lifespan_limit):
                await self.lifespan.shutdown()
        except TimeoutError:
            logger.error("The app's lifespan has not ended after %g s, and is cancelled.", limit)
            return True
        return False

    def _http_connections(self) -> list[MovableConnection]:
        return [c for c in self.server_state.connections if isinstance(c, MovableConnection)]

    async def _until(
        self, done: Callable[[], bool], seconds: float = float("inf"), every: float = 0.02
    ) -> bool:
        loop = asyncio.get_running_loop()
        end = loop.time() + seconds
        while not (outcome := done()) and loop.time() < end:
            await self._update_once_per_second(0)
            await asyncio.sleep(min(every, end - loop.time()))
        return outcome


def _is_streaming(connection: object) -> bool:
    """A WebSocket, or an event stream that answers a read. These may have no end."""
    if not isinstance(connection, MovableConnection):
        return True
    cycle = connection.cycle
    return isinstance(cycle, Exchange) and cycle.sends_events and not _is_writing(connection)


def _is_writing(connection: MovableConnection) -> bool:
    cycle = connection.cycle
    return bool(cycle and not cycle.response_complete and cycle.scope["method"] not in READS)
