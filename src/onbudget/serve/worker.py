"""One worker: start the app inside the middleware, and serve until the supervisor says to stop."""

import asyncio
import gc
import random
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from types import FrameType

import uvicorn
from uvicorn.lifespan.on import LifespanOn

from onbudget.config.settings import RequestSettings
from onbudget.errors import ConfigError
from onbudget.middleware.asgi import App, Receive, Scope, Send
from onbudget.middleware.probes import PROBES, READINESS, answer_probe
from onbudget.middleware.proxies import ProxyHeaders
from onbudget.middleware.stack import GUARDED, Middleware
from onbudget.serve import signals
from onbudget.serve.address import url_of
from onbudget.serve.apps import adapt, import_app
from onbudget.serve.config import CLEANUP_TIME, ServeConfig, Sockets
from onbudget.serve.connection import Connection
from onbudget.serve.control import SERVING, Command, Control
from onbudget.serve.listener import Listener
from onbudget.serve.shutdown import Shutdown
from onbudget.serve.state import WorkerState
from onbudget.serve.watchdog import Watchdog
from onbudget.serve.wsgi.bridge import Bridge
from onbudget.telemetry.logs import logger


class Worker(uvicorn.Server):
    """It is a `uvicorn.Server` only because libraries such as sse-starlette look for one."""

    server_state: WorkerState

    def __init__(self, config: ServeConfig, sockets: Sockets, control: Control) -> None:
        self._config, self._sockets, self._control = config, sockets, control
        self._probes = {config.options.root_path + path: path for path in PROBES}
        self._answers_probes = True
        trusted = config.server.trusted_proxies or config.forwarded_allow_ips
        super().__init__(
            uvicorn.Config(
                ProxyHeaders(self._dispatch, trusted).__call__,
                interface="asgi3",
                http=Connection,
                root_path=config.options.root_path,
                workers=1,
                proxy_headers=False,
                log_config=None,
            )
        )
        self.server_state = WorkerState()
        self._stop_signal: str | None = None

    def main(self) -> None:
        signals.handle(signals.FATAL, self._on_signal)
        signals.reset_in_forks(self)
        signals.unblock()
        self._app: App = import_app(self._config.options)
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
            draining = self._control.draining and self._probes[scope["path"]] == READINESS
            if self._answers_probes or draining:
                return answer_probe(scope, send, draining=draining)
        if self._script_name and scope.get("root_path") == "":
            scope["root_path"] = self._script_name
        return self._app(scope, receive, send)

    async def _run(self) -> None:
        config, options, control = self._config, self._config.options, self._control
        self.config.load()
        tls = options.tls()
        self._app = adapt(self._app, options)
        self._script_name = self._app.script_name if isinstance(self._app, Bridge) else ""
        watchdog = Watchdog(self._app, options.threads)
        control.stop_timeout = 2 * CLEANUP_TIME
        if not await self._start_lifespan():
            return
        control.stop_timeout = config.stop_timeout
        app_handler = signals.AppHandler(ours=self._on_signal)
        try:
            middleware = await self._add_middleware()
            gc.freeze()  # Objects from start-up stay alive, so the collector can skip them.
            self.server_state.keep_date_current()
            shared = self.config, self.server_state, self.lifespan.state, config.server
            listener = Listener(config, self._sockets, tls, partial(Connection, *shared))
        except ConfigError:
            await self._stop_lifespan()
            raise
        self.started = True
        control.report(SERVING)
        url = url_of(self._sockets.listening, "https" if tls else "http")
        logger.info("Serving %s on %s", options.target, url)
        await self._monitor(watchdog, middleware.settings)

        def notify_app() -> None:
            # To end their streams, apps patch `handle_exit`, read `should_exit` or handle SIGTERM.
            self.handle_exit(signal.SIGTERM, None)
            app_handler.run_once()

        shutdown = Shutdown(control, self.server_state, listener)
        if timed_out := await shutdown.run(config.server, notify_app):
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
        limit = options.max_requests + random.randint(0, options.max_requests_jitter)
        while control.command is Command.SERVE:
            if pool := watchdog.check(settings):
                control.request_replacement(f"{pool} hang")
            elif self._stop_signal:
                control.request_replacement(f"it got {self._stop_signal}")
            elif self.should_exit:
                control.request_replacement("the app asked it to exit")
            elif options.max_requests and self.server_state.total_requests >= limit:
                control.request_replacement(f"it has served {limit} requests", urgent=False)
            await asyncio.sleep(0.1)
