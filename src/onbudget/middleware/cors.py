"""Give our refusals the app's CORS headers. Without them, a browser hides a refusal from its page.

Every framework sets these in its own way. So we remember what the app's responses to an origin
carried. If there has been none, we ask its CORS library with a preflight, as a browser would.
"""

import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Iterable
from functools import cached_property
from typing import TypeAlias

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Router

from onbudget.deadlines.timers import clock
from onbudget.middleware import frameworks
from onbudget.middleware.asgi import App, HeaderField, Message, Scope, Send, has_body, header
from onbudget.middleware.paths import strip_root
from onbudget.telemetry.instrumentations import has_provider, suppressing

MAX_ENTRIES = 1024
MAX_AGE = 60.0
PREFLIGHT_WAIT = 0.05
"""The longest that a refusal waits for the app's answer to a preflight."""
MAX_PREFLIGHTS = 8

_ORIGIN, _EXPOSED = b"access-control-allow-origin", b"access-control-expose-headers"
_KEPT = (_ORIGIN, _EXPOSED, b"access-control-allow-credentials")
_EXPOSE_RETRY_HINTS = (_EXPOSED, b"Retry-After, Retry-After-Ms, X-Should-Retry")
_COPIED_FROM_SCOPE = (
    *("type", "asgi", "http_version", "scheme", "server", "client", "app", "state"),
    *("path", "raw_path", "root_path"),
)
_LIBRARIES = ("corsheaders.middleware", "flask_cors", "quart_cors")
_ANY_PATH = "/"

_Key: TypeAlias = tuple[bytes, str]


class Cors:
    def __init__(self, app: App) -> None:
        self._app = app
        self._cache: dict[_Key, tuple[list[HeaderField], float]] = {}
        """The CORS headers of a response, and when we saw them."""
        self._preflights: dict[_Key, asyncio.Task[None]] = {}
        self._handled: set[tuple[str | None, str]] = set()
        """The routes and first segments where a preflight has reached a handler."""

    def is_free_preflight(self, scope: Scope, route: str | None) -> bool:
        """A page cannot read the refusal of a preflight, so we refuse none. But anyone can send
        one, so this does not apply where a preflight has reached a handler."""
        if scope.get("method") != "OPTIONS" or (key := _key(scope)) is None:
            return False
        return (
            header(scope, b"access-control-request-method") is not None
            and not (has_body(scope) or header(scope, b"cookie") or header(scope, b"authorization"))
            and (route, key[1]) not in self._handled
            and len(self._handled) < MAX_ENTRIES
        )

    def recording(self, scope: Scope, route: str | None, send: Send) -> Send:
        """Wrap `send`, so that it records the CORS headers of the app's response."""
        if (key := _key(scope)) is None:
            return send
        place = (route, key[1]) if self.is_free_preflight(scope, route) else None

        def record_and_send(message: Message) -> Awaitable[None]:
            # A framework makes its 500 outside the middleware that adds them.
            if message["type"] == "http.response.start" and message["status"] < 499:
                self._remember(key, message.get("headers", ()))
                if place is not None and _came_from_handler(message):
                    self._handled.add(place)
            return send(message)

        return record_and_send

    async def headers_for(self, scope: Scope) -> list[HeaderField]:
        if (key := _key(scope)) is None:
            return []
        stale = key not in self._cache or clock()() - self._cache[key][1] > MAX_AGE
        may_ask = stale and key not in self._preflights and len(self._preflights) < MAX_PREFLIGHTS
        if may_ask and (app := self._preflight_target) is not None:
            asking = self._preflight(app, key, scope)
            self._preflights[key] = asyncio.create_task(asking, context=contextvars.Context())
            self._preflights[key].add_done_callback(lambda _: self._preflights.pop(key, None))
        if key not in self._cache and key in self._preflights:
            await asyncio.wait([self._preflights[key]], timeout=PREFLIGHT_WAIT)
        headers, _ = self._cache.get(key) or self._cache.get((key[0], _ANY_PATH), ([], 0.0))
        return [*headers, _EXPOSE_RETRY_HINTS, (b"vary", b"Origin")] if headers else []

    def _remember(self, key: _Key, headers: Iterable[HeaderField]) -> None:
        kept = [(name.lower(), value) for name, value in headers if name.lower() in _KEPT]
        kept, now = kept if _ORIGIN in dict(kept) else [], clock()()
        for each in (key, (key[0], _ANY_PATH)) if kept else (key,):
            if self._cache.pop(each, None) is None and len(self._cache) >= MAX_ENTRIES:
                del self._cache[next(iter(self._cache))]
            self._cache[each] = kept, now

    async def _preflight(self, app: App, key: _Key, scope: Scope) -> None:
        preflight = {name: scope[name] for name in _COPIED_FROM_SCOPE if name in scope}
        preflight |= {"method": "OPTIONS", "query_string": b""}
        preflight["state"] = dict(scope.get("state", ()))
        preflight["headers"] = [
            *(field for field in scope["headers"] if field[0] in (b"host", b"origin")),
            (b"access-control-request-method", scope["method"].encode()),
        ]
        unread, answered = [{"type": "http.request", "body": b""}], asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await answered.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._remember(key, message.get("headers", ()))
            elif not message.get("more_body"):
                answered.set()

        try:
            with suppressing(has_provider()):
                async with asyncio.timeout(MAX_AGE):
                    await app(preflight, receive, send)
        except Exception:  # A browser would get no CORS headers from such an app either.
            self._remember(key, ())

    @cached_property
    def _preflight_target(self) -> App | None:
        """We ask only an app whose library answers preflights. In another app, a view might run."""
        layers = list(frameworks.layers(self._app))
        for layer in layers:
            if isinstance(layer, CORSMiddleware):
                return layer
            if frameworks.is_starlette(layer) and layer.middleware_stack is None:  # Not built yet.
                if any(each.cls is CORSMiddleware for each in layer.user_middleware):
                    return self._app
            elif frameworks.is_a(layer, "litestar.app", "Litestar"):
                return self._app if layer.cors_config else None
        if isinstance(layers[-1], Router):
            return None
        return self._app if any(name in sys.modules for name in _LIBRARIES) else None


def _came_from_handler(start: Message) -> bool:
    """Whether the answer to a preflight came from neither a CORS library nor a router."""
    fields = {name.lower(): value for name, value in start.get("headers", ())}
    return not (
        start["status"] in (204, 400, 404, 405)
        or fields.get(b"content-length") == b"0"
        or b"access-control-allow-methods" in fields
    )


def _key(scope: Scope) -> _Key | None:
    """The origin and the path's first segment, because an app may allow only `/api`.
    `None` unless a page of another origin is calling."""
    origin = header(scope, b"origin")
    if origin is None or len(origin) > 256 or header(scope, b"sec-fetch-site") == b"same-origin":
        return None
    return origin, strip_root(scope)[1:64].partition("/")[0]
