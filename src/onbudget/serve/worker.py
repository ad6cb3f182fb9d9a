"""One worker: start the app inside the middleware, serve, and let the last requests finish."""

import asyncio
import gc
import os
import random
import signal
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from types import FrameType
from typing import Any, cast

import uvicorn
from uvicorn.importer import ImportFromStringError, import_from_string
from uvicorn.lifespan.on import LifespanOn

from onbudget.config.settings import RequestSettings
from onbudget.errors import ConfigError
from onbudget.http.semantics import READS
from onbudget.integrations.registry import instrument
from onbudget.middleware.asgi import App, Receive, Scope, Send
from onbudget.middleware.budget.budget import unanswered
from onbudget.middleware.callers import ProxyHeaders
from onbudget.middleware.frameworks import interface_of, is_async, takes, takes_anything
from onbudget.middleware.problems import PROBES, READINESS, answer_probe
from onbudget.middleware.stack import GUARDED, Middleware
from onbudget.serve import signals
from onbudget.serve.config import CLEANUP_TIME, RETIRE_TIMEOUT, Options, ServeConfig
from onbudget.serve.connection import Connection
from onbudget.serve.control import SERVING, Command, Control
from onbudget.serve.cycle import WorkerState
from onbudget.serve.listener import Listener, Sockets, url_of
from onbudget.serve.watchdog import Watchdog
from onbudget.serve.wsgi.bridge import THREADS, Bridge
from onbudget.telemetry import metrics
from onbudget.telemetry.logs import logger

_UVICORN: Any = {"interface": "asgi3", "workers": 1, "proxy_headers": False, "log_config": None}
IDLE_GRACE = 0.5
"""How long idle connections stay open after the listener closes. A request may be on its way."""


class Worker(uvicorn.Server):
    """It is a `uvicorn.Server` only because libraries such as sse-starlette look for one."""

    server_state: WorkerState

    def __init__(self, config: ServeConfig, sockets: Sockets, control: Control) -> None:
        self._config, self._sockets, self._control = config, sockets, control
        self._probes = {config.options.root_path + path: path for path in PROBES}
        self._retired = False  # This worker stops, but the server does not.
        trusted = config.server.trusted_proxies or config.forwarded_allow_ips
        app, root = ProxyHeaders(self._dispatch, trusted).__call__, config.options.root_path
        super().__init__(uvicorn.Config(app, root_path=root, http=Connection, **_UVICORN))
        self.server_state = WorkerState()
        self._stop_signal: str | None = None

    def main(self) -> None:
        signals.handle(signals.FATAL, self._on_signal)
        signals.reset_in_forks(self)
        signals.unblock()
        if libraries := self._config.server.libraries(default=True):
            instrument(*libraries)
        self._app: App = _import_app(self._config.options)
        signals.handle(signals.STOPS, self._on_signal)  # As in uvicorn, an import cannot take them.
        new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.SelectorEventLoop
        if find_spec("uvloop"):
            from uvloop import new_event_loop as new_loop
        with asyncio.Runner(loop_factory=new_loop) as runner:
            try:
                runner.run(self._run())
            except BaseException:
                self._control.exit_within(2 * CLEANUP_TIME)
                raise

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """If the whole process group got the signal, the supervisor's command follows. If only this
        worker got it, the worker is replaced. Libraries find the server through this method."""
        if number in signals.STOPS:
            self._stop_signal = signal.Signals(number).name
            if not self.started:
                self._control.apply(Command.STOP)

    def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        # The middleware answers probes too, but it does not know that the server is draining.
        # And if the app added it, a check of the app's, such as of the Host header, may come first.
        if scope.get("path") in self._probes and scope["type"] == "http":
            stopping = self._control.stopping and not self._retired
            draining = stopping and self._probes[scope["path"]] == READINESS
            if self._answers_probes or draining:
                return answer_probe(scope, send, draining=draining)
        if self._script_name and scope.get("root_path") == "":
            scope["root_path"] = self._script_name
        return self._app(scope, receive, send)

    async def _run(self) -> None:
        config, options, control = self._config, self._config.options, self._control
        self.config.load()
        tls = config.tls()
        self._app = adapt(self._app, options)
        bridge = self._app if isinstance(self._app, Bridge) else None
        self._script_name = bridge.script_name if bridge else ""
        watchdog = Watchdog(options.threads, bridge.threads if bridge else None)
        control.stop_timeout = 2 * CLEANUP_TIME
        if not await self._start_lifespan():
            return
        control.stop_timeout = config.stop_timeout
        app_handler = signals.AppHandler(ours=self._on_signal)
        try:
            middleware = await self._add_middleware()
            gc.freeze()  # Objects from start-up stay alive, so the collector can skip them.
            self.server_state.keep_date_current()
            shared = self.config, self.server_state, self.lifespan.state
            new_connection = partial(Connection, shared, config.server)
            self._listener = Listener(config, self._sockets, tls, new_connection)
        except ConfigError:
            await self._stop_lifespan()
            raise
        self.started = True
        control.report(SERVING)
        url = url_of(self._sockets.listening, "https" if tls else "http")
        logger.info("Serving %s on %s", options.app, url)
        await self._monitor(watchdog, middleware.settings)
        await self._stop_accepting()
        if timed_out := await self._finish_requests(config.server.shutdown_grace, app_handler):
            # Hung threads may fill the executor, and closing the store needs a thread.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
        timed_out |= await self._stop_lifespan()
        await middleware.aclose()
        if timed_out:  # A handler's thread may never end, and Python would wait for it.
            control.exit_within(CLEANUP_TIME)

    async def _start_lifespan(self) -> bool:
        """Return False if a stop comes first. Closing the loop then cancels the lifespan."""
        self.lifespan = LifespanOn(self.config)
        starting = asyncio.create_task(self.lifespan.startup())
        while not (await asyncio.wait([starting], timeout=0.05))[0]:
            if self._control.stopping:
                logger.warning("Stopping before the app has started: cancelling its lifespan.")
                return False
        if self.lifespan.should_exit:
            raise SystemExit  # uvicorn has logged the cause.
        return True

    async def _stop_lifespan(self) -> bool:
        """Return whether it timed out."""
        try:
            await asyncio.wait_for(self.lifespan.shutdown(), limit := self._config.lifespan_timeout)
        except TimeoutError:
            logger.error("The app's lifespan has not ended after %g s, and is cancelled.", limit)
            return True
        return False

    async def _add_middleware(self) -> Middleware:
        """Wrap the app, unless its lifespan has shown that it has its own middleware."""
        config = self._config
        own: Middleware | None = self.lifespan.state.pop(GUARDED, None)
        middleware = own or Middleware(self._app, config=config)
        self._answers_probes = middleware.settings.probes
        if own is None:
            self._app = middleware.__call__  # Python calls a method faster than an object.
            await middleware.find_store({"type": "lifespan"})  # It has missed the lifespan's start.
        elif config.routes or any(
            value not in (getattr(RequestSettings(), key), getattr(own.settings, key))
            for key, value in vars(config.server).items()
            if hasattr(own.settings, key) and key != "trusted_proxies"  # The server applies that.
        ):
            logger.warning(
                "The app has its own middleware, which ignores the request-level settings of "
                "onbudget.toml. To apply them, pass it config=onbudget.load()."
            )
        return middleware

    async def _monitor(self, watchdog: Watchdog, settings: RequestSettings) -> None:
        """Until the supervisor sends a command, look for a reason to replace this worker."""
        options, control = self._config.options, self._control
        limit = options.limit_max_requests + random.randint(0, options.limit_max_requests_jitter)
        while control.command is Command.SERVE:
            if pool := watchdog.check(settings):
                control.request_replacement(f"{pool} hang")
            elif self._stop_signal:
                control.request_replacement(f"it got {self._stop_signal}")
            elif self.should_exit:
                control.request_replacement("the app asked it to exit")
            elif options.limit_max_requests and self.server_state.total_requests >= limit:
                control.request_replacement(f"it has served {limit} requests", urgent=False)
            await asyncio.sleep(0.1)

    async def _stop_accepting(self) -> None:
        control = self._control
        self.server_state.keep_alive = False  # From now on, each response closes its connection.
        if control.command is Command.RETIRE:
            logger.info("Replaced by a new worker. Finishing the last requests.")
            self._listener.close()
            await _wait_until(lambda: control.stopping or self._only_streams_left(), RETIRE_TIMEOUT)
            self._retired = not control.stopping
            control.apply(Command.STOP)
        else:
            logger.info("Stopping. A second Ctrl+C exits at once.")
            metrics.record(metrics.DRAINING, 1, {})
            delay = self._config.server.drain_delay
            await _wait_until(lambda: control.command is Command.STOP, delay)
            self._listener.close()

    def _only_streams_left(self) -> bool:
        """Pass on the idle connections. A WebSocket is a stream too, and streams may never end."""
        self._listener.pass_on(self._http_connections())
        streaming = (each.cycle and each.cycle.is_stream for each in self._http_connections())
        if self._listener.opening or not all(streaming):
            return False
        # A write may only be slow, and not hung. So we give up only on reads.
        hung = sum(request.is_read and request.overdue for request in unanswered)
        return len(self.server_state.tasks) <= len(self.server_state.connections) + hung

    async def _finish_requests(self, grace: float, app_handler: signals.AppHandler) -> bool:
        """Return whether some requests had to be cancelled."""
        state, retired, http = self.server_state, self._retired, self._http_connections
        clock, opening = asyncio.get_running_loop().time, self._listener.opening
        end, idle_grace = clock() + grace, min(IDLE_GRACE, grace)
        await _wait_until(lambda: not (opening or any(each.is_idle for each in http())), idle_grace)
        for connection in list(state.connections):
            # The client of a stream was not told to close, so it may send another request.
            if not (retired and isinstance(connection, Connection)):
                connection.shutdown()
        # An MCP server answers a write with an event stream, which the next step would end early.
        await _wait_until(lambda: not any(map(_is_writing, http())), grace / 2)
        # To end their streams, apps patch `handle_exit`, read `should_exit` or handle SIGTERM.
        self.handle_exit(signal.SIGTERM, None)
        app_handler.run_once()

        def finished() -> bool:
            if retired:
                self._listener.pass_on(http())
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

    def _http_connections(self) -> list[Connection]:
        return [each for each in self.server_state.connections if isinstance(each, Connection)]


async def _wait_until(done: Callable[[], bool], seconds: float) -> bool:
    clock = asyncio.get_running_loop().time
    end = clock() + seconds
    while not (is_done := done()) and clock() < end:
        await asyncio.sleep(min(0.02, end - clock()))
    return is_done


def _is_writing(connection: Connection) -> bool:
    cycle = connection.cycle
    return bool(cycle and not cycle.response_complete and cycle.method not in READS)


def _import_app(options: Options) -> Any:
    sys.path.insert(0, os.path.abspath(options.app_dir))
    try:
        return import_from_string(options.app)
    except ImportFromStringError as error:
        raise ConfigError(f"{error} Name the app as MODULE:APP, such as orders:app.") from None


def adapt(app: Any, options: Options) -> App:
    """Call this on the event loop, because a factory may need the loop, as it has in uvicorn."""
    name = options.app
    if options.factory and not takes(app, 0):
        raise ConfigError(f"--factory needs a function with no arguments, and {name} is not one.")
    if options.factory or (takes(app, 0) and not is_async(app)):
        try:
            app, name = app(), f"What {name} returns"
        except TypeError:
            if options.factory or not takes_anything(app):
                raise
    # A plain function that takes any arguments must be WSGI: gunicorn runs it and uvicorn does not.
    match "wsgi" if takes_anything(app) else interface_of(app):
        case "asgi3":
            return cast(App, app)
        case "asgi2":
            return lambda scope, receive, send: app(scope)(receive, send)
        case "wsgi":
            return Bridge(app, options.threads or THREADS)
    raise ConfigError(f"{name} is a {type(app).__name__}, and not an ASGI or WSGI app.")
