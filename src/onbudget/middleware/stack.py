"""The middleware: the inbound layers, in their one fixed order."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypedDict, Unpack

from onbudget.config.routes import UNLISTED, RouteTable
from onbudget.config.schema import build, keys_of
from onbudget.config.settings import RequestSettings, RouteSettings
from onbudget.durations import Duration
from onbudget.errors import ConfigError
from onbudget.middleware.asgi import App, Message, Receive, Scope, Send
from onbudget.middleware.budget.cancel_points import add_cancel_points
from onbudget.middleware.budget.failures import FailureLayer
from onbudget.middleware.budget.layer import BudgetLayer
from onbudget.middleware.callers import Callers
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.cors import Cors
from onbudget.middleware.idempotency.layer import IdempotencyLayer
from onbudget.middleware.interfaces import interface_of
from onbudget.middleware.paths import Paths
from onbudget.middleware.probes import PROBES, answer_probe
from onbudget.middleware.ratelimit.layer import RateLimitLayer, limits_rate
from onbudget.middleware.shedding.layer import SheddingLayer
from onbudget.middleware.storage import command_line, naming
from onbudget.middleware.storage.platforms import refuse_default_store
from onbudget.middleware.storage.store import Store
from onbudget.middleware.telemetry import METRICS_PATH, TelemetryLayer, answer_scrape

GUARDED = "onbudget.guarded"
"""Left in the lifespan's state, so that `onbudget serve` knows that the app has a middleware."""
_MOST_ADDRESSES = 16


class Configured(Protocol):
    """What the middleware needs of a loaded `onbudget.toml`."""

    @property
    def server(self) -> RequestSettings: ...
    @property
    def routes(self) -> Mapping[str, RouteSettings]: ...


class Options(TypedDict, total=False):
    budget: Duration | str | None
    overrun: Duration | str
    rate: float | None
    burst: int | None
    caller_rate: float | None
    caller_burst: int | None
    max_concurrency: int | None
    trusted_proxies: Sequence[str]
    caller_header: str | None
    store: str | None
    store_dir: str | None
    name: str | None
    idempotency: bool
    max_keyed_request: int
    max_keyed_response: int
    max_keyed_memory: int
    max_store_size: int
    shedding: bool
    probes: bool
    metrics: bool
    access_log: bool


class Middleware:
    """Keep every request of an ASGI app inside its limits.

    Args:
        config: A loaded `onbudget.toml`. The other arguments override it.
        routes: Settings for single routes, as `{"POST /reports": {"budget": 8}}`.
        caller: Names the caller of a request, given its ASGI scope. Each caller has its own
            `caller_rate` and its own idempotency keys.
        options: The request-level keys of `[server]`.
    """

    def __init__(
        self,
        app: App,
        *,
        config: Configured | None = None,
        routes: Mapping[str, Mapping[str, Any]] | None = None,
        caller: Callable[[Scope], str | None] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.app = app
        self._fault: ConfigError | None = None
        self._store: Store | None = None
        self._located = False
        self._addresses: set[str] = set()
        self._last_address: object = object()
        self._cors = Cors(app)
        self._paths: Paths | None = None
        try:
            if interface_of(app) == "wsgi":
                raise ConfigError(
                    "Middleware needs an ASGI app, and this is a WSGI app. Run it unchanged with "
                    "`onbudget serve MODULE:APP`, and put the settings in onbudget.toml."
                )
            self.settings = _settings(config, options)
            listed = dict(config.routes if config else {})
            for key, table in (routes or {}).items():
                listed[key] = build(RouteSettings, table, f"routes[{key!r}]:", written=False)
            self._routes = RouteTable(listed)
            self._own_paths = (*PROBES, METRICS_PATH) if self.settings.metrics else PROBES
            self._chain = self._layers(listed, caller)
            # Under any other program, only the first call shows whether a server makes it.
            if self._store and self.settings.store is None and command_line.server():
                refuse_default_store()
            self._observed = TelemetryLayer(self._chain, self.settings)
        except ConfigError as fault:
            # Starlette builds its middleware inside the lifespan call. Servers take an error
            # there for a lack of lifespan support, and start regardless.
            if sys._getframe(1).f_code.co_name != "build_middleware_stack":
                raise
            self._fault = fault

    def _layers(
        self, routes: Mapping[str, RouteSettings], caller: Callable[[Scope], str | None] | None
    ) -> App:
        """Innermost first. A request meets them in the opposite order."""
        # Bound methods, which Python calls faster than it does instances.
        chain: App = FailureLayer(self.app).__call__
        callers = Callers(self.settings, caller)
        if self.settings.idempotency:
            self._store = Store(self.settings)
            chain = IdempotencyLayer(chain, self.settings, callers, self._store).__call__
        elif any(route.require_key or route.transaction for route in routes.values()):
            raise ConfigError("require_key and transaction need idempotency, which is off.")
        self._budgets = BudgetLayer(chain, self.settings)
        chain = SheddingLayer(self._budgets.__call__, self.settings).__call__
        self._websockets: App = self.app
        if limits_rate(self.settings, routes):
            self._store = self._store or Store(self.settings)
            limits = self.settings, routes, callers, self._store
            chain = RateLimitLayer(chain, *limits).__call__
            self._websockets = RateLimitLayer(self.app, *limits)
        return chain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("server") != self._last_address:
            await self.find_store(scope)
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
            return
        if self._fault is not None:
            raise ConfigError(str(self._fault))
        paths = self._paths or self._look_into_app()
        is_http, own = scope["type"] == "http", self._own_paths
        if not (is_http or scope["type"] == "websocket"):
            await self.app(scope, receive, send)
        elif not (is_http and scope["path"].endswith(own) and paths.routed(scope) in own):
            route = UNLISTED
            if not self._routes.is_empty:  # A WebSocket has no method.
                route = self._routes.match(scope.get("method", "GET"), paths.routed(scope))
            scope[CONTEXT] = context = RequestContext(route, scope.get(CONTEXT), self._cors)
            chain, outer_app = self._websockets, scope.get("app")
            if is_http:
                chain = self._observed if self._observed.wanted() else self._chain
            try:
                await chain(scope, receive, send)
            finally:  # This also breaks a cycle, which would cost more to collect than all of this.
                scope[CONTEXT] = outer = context.outer
                if outer is not None:
                    outer.refusal = context.refusal
                if paths.is_hidden and scope.get("app") is not outer_app:
                    paths.learn_from(scope["app"])
        elif paths.routed(scope) == METRICS_PATH:
            await answer_scrape(scope, send, self.settings)
        elif self.settings.probes:
            await answer_probe(scope, send)
        else:
            await self.app(scope, receive, send)

    def _look_into_app(self) -> Paths:
        """With the first request, by when the app has all its routes."""
        self._budgets.has_cancel_points = add_cancel_points(self.app)
        self._paths = Paths(self.app)
        return self._paths

    async def aclose(self) -> None:
        """Store the last outcomes and let go of the store, for an app that has no lifespan."""
        if self._store is not None:
            await self._store.close()

    async def find_store(self, scope: Scope) -> None:
        """Tell the store which app this is, and on which address a call has come in."""
        self._last_address = address = scope.get("server")
        if self._store is None or self._fault is not None:
            return
        if not self._located:
            self._located = True
            try:
                naming.locate(self._store, self.settings, scope, (self, self.app))
            except ConfigError as fault:
                self._fault = fault
        # An adapter such as Mangum takes the address from the Host header, so there may be any.
        if len(self._addresses) < _MOST_ADDRESSES and str(address) not in self._addresses:
            self._addresses.add(str(address))
            if self.settings.idempotency:
                await self._store.serve_on(naming.addresses(scope))

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.get("state", {})[GUARDED] = self

        async def close_and_send(message: Message) -> None:
            if self._store is not None and message["type"].startswith("lifespan.shutdown."):
                await self._store.end_lifespan()
            await send(message)

        if self._fault is None:
            await self.app(scope, receive, close_and_send)
        else:
            await receive()
            await send({"type": "lifespan.startup.failed", "message": str(self._fault)})


def _settings(config: Configured | None, options: Mapping[str, Any]) -> RequestSettings:
    # Where state is kept is the deployment's business, so an app with no file takes that too.
    table: dict[str, Any] = {
        key: value
        for key in ("store", "store_dir", "name")
        if (value := os.environ.get(f"ONBUDGET_{key.upper()}"))
    }
    if config is not None:
        table = {key: getattr(config.server, key) for key in keys_of(RequestSettings)}
        # A burst that followed from the file's rate follows from the new one.
        for rate, burst in (("rate", "burst"), ("caller_rate", "caller_burst")):
            if rate in options:
                del table[burst]
    return build(RequestSettings, table | dict(options), "Middleware:", written=False)
