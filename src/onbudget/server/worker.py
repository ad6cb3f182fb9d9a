"""One serving process: start the app, guard it, and stop without failing a request."""

import asyncio
import gc
import os
import signal
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import uvicorn

from onbudget.core.errors import ConfigError
from onbudget.core.settings import RequestSettings, RouteSettings, ServerSettings
from onbudget.server.apps import load_app
from onbudget.server.asgi import App, Receive, Scope, Send
from onbudget.server.connection import Connection, send_in_slices
from onbudget.server.listener import Listener
from onbudget.server.middleware import GUARDED, Middleware
from onbudget.server.probes import PROBES, READINESS, answer_probe
from onbudget.telemetry import metrics
from onbudget.telemetry.logs import logger

LINGER = 0.5
"""How long an idle connection stays open once the listener has closed. A request may be on its
way down it, and would be lost."""
LAST_WORDS = 1.0
"""How long cancelled requests get for their clean-up, and then threads to end."""


@dataclass(frozen=True)
class Service:
    """What to serve, and how. It is sent to each worker."""

    target: str
    server: ServerSettings
    routes: Mapping[str, RouteSettings]
    factory: bool = False
    certfile: str | None = None
    keyfile: str | None = None
    log_level: str = "info"

    def tls(self) -> ssl.SSLContext | None:
        if self.certfile is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certfile, self.keyfile)
        except OSError as error:
            raise ConfigError(
                f"Cannot use {self.certfile} for TLS: {error.strerror}. "
                "--ssl-certfile and --ssl-keyfile take a certificate and its key, in PEM."
            ) from None
        return context


class Worker(uvicorn.Server):
    def __init__(self, service: Service, sock: socket.socket) -> None:
        self._service, self._sock = service, sock
        self._app: App = load_app(service.target, factory=service.factory)
        self._guard: Middleware | None = None
        self._answers_probes = True
        self._drain_delay = 0.0
        proxies = list(service.server.trusted_proxies)
        super().__init__(
            uvicorn.Config(
                self._enter,
                interface="asgi3",
                http=type("Connection", (Connection,), {"settings": service.server}),
                proxy_headers=bool(proxies),
                forwarded_allow_ips=proxies,
                access_log=False,  # It would hold query strings.
                log_config=None,
                server_header=False,
            )
        )

    def work(self) -> None:
        new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.SelectorEventLoop
        if find_spec("uvloop"):
            from uvloop import new_event_loop as new_loop
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(self.serve())

    def stop(self, signal_number: int) -> None:
        if not self.should_exit:
            # Only a load balancer needs the delay, and it is not behind a Ctrl+C.
            interactive = signal_number == signal.SIGINT
            self._drain_delay = 0.0 if interactive else self._service.server.drain_delay
            self.should_exit = True

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # Whoever runs the worker calls `stop`.

    def _enter(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("path") in PROBES and scope["type"] == "http":
            draining = self.should_exit and scope["path"] == READINESS
            if self._answers_probes or draining:
                return answer_probe(scope, send, draining=draining)
        if scope.get("scheme") == "https":
            send = partial(send_in_slices, send)
        return self._app(scope, receive, send)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        try:
            self._guard_app()
            if self._guard is not None:  # It was made too late to see the lifespan begin.
                await self._guard.find_store({"type": "lifespan"})
        except ConfigError:
            await self.lifespan.shutdown()
            raise
        gc.freeze()  # What was made at start-up stays, so the collector need not pause over it.
        await self.on_tick(0)  # Sets the Date header before the first response.
        self._listener = Listener(
            self._sock,
            self._protocol,
            self._service.tls(),
            self._service.server.read_header_timeout,
        )
        host, port = self._sock.getsockname()[:2]
        scheme = "https" if self._service.certfile else "http"
        host = f"[{host}]" if ":" in host else host
        logger.info("Serving %s on %s://%s:%d", self._service.target, scheme, host, port)

    def _guard_app(self) -> None:
        """Only now is it known whether the app has a middleware: its lifespan passed through."""
        service = self._service
        own: Middleware | None = self.lifespan.state.pop(GUARDED, None)
        if own is None:
            self._app = self._guard = own = Middleware(self._app, config=service)
        elif service.routes or any(
            value not in (getattr(RequestSettings(), key), getattr(own.settings, key))
            for key, value in vars(service.server).items()
            if hasattr(own.settings, key)
        ):
            logger.warning(
                "The app has its own middleware, which ignores the request-level settings of "
                "onbudget.toml. To apply them, pass it config=onbudget.load()."
            )
        self._answers_probes = own.settings.probes

    def _protocol(self) -> asyncio.Protocol:
        protocol: Any = self.config.http_protocol_class
        return protocol(self.config, self.server_state, self.lifespan.state)  # type: ignore[no-any-return]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state, grace = self.server_state, self._service.server.shutdown_grace
        logger.info("Stopping. A second signal exits at once.")
        metrics.record(metrics.DRAINING, 1, {})
        state.lame_duck = True  # From now on, each response closes its connection.
        for connection in list(state.connections):
            connection.retire(within=self._drain_delay)
        await self._until(lambda: False, self._drain_delay)

        self._listener.close()
        linger = min(LINGER, grace)
        await self._until(lambda: not (state.connections or self._listener.opening), linger)
        for connection in list(state.connections):
            connection.shutdown()
        await self._until(lambda: not (state.connections or state.tasks), grace - linger)

        cut_short = bool(state.connections or state.tasks)
        if cut_short:
            logger.warning("shutdown_grace is over: cancelling %d requests.", len(state.tasks))
            for connection in list(state.connections):
                connection.transport.abort()
            for task in state.tasks:
                task.cancel()
            await self._until(lambda: not state.tasks, LAST_WORDS)
        await self.lifespan.shutdown()
        if self._guard is not None:
            await self._guard.aclose()
        if cut_short:  # A handler's thread may never end, and Python would wait for it.
            timer = threading.Timer(LAST_WORDS, os._exit, [0])
            timer.daemon = True
            timer.start()

    async def _until(self, done: Callable[[], bool], seconds: float) -> None:
        loop = asyncio.get_running_loop()
        end = loop.time() + seconds
        while not done() and loop.time() < end:
            await self._update_once_per_second(0)
            await asyncio.sleep(min(0.02, end - loop.time()))
