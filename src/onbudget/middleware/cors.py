"""Give our refusals the app's CORS headers, or a browser hides them from the page that called.

Every framework sets these in its own way. So we remember what the app's responses to an origin
carried. If there has been none, we ask its CORS library with a preflight, as a browser would.
"""

import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Iterable
from typing import NamedTuple, TypeAlias

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Router

from onbudget.deadlines.timers import clock
from onbudget.middleware import frameworks
from onbudget.middleware.asgi import App, HeaderField, Message, Scope, Send, has_body, header
from onbudget.middleware.context import CONTEXT
from onbudget.telemetry.instrumentations import suppressing
from onbudget.telemetry.providers import has_provider

REMEMBERED = 1024
FRESH_FOR = 60.0
PREFLIGHT_WAIT = 0.05
"""The longest that a refusal waits for the app's answer to a preflight."""
MAX_PREFLIGHTS = 8

_ORIGIN, _EXPOSED = b"access-control-allow-origin", b"access-control-expose-headers"
_KEPT = (_ORIGIN, _EXPOSED, b"access-control-allow-credentials")
_OURS = (_EXPOSED, b"Retry-After, Retry-After-Ms, X-Should-Retry")
_OF_THE_REQUEST = (
    *("type", "asgi", "http_version", "scheme", "server", "client", "app", "state"),
    *("path", "raw_path", "root_path"),
)
_LIBRARIES = ("corsheaders.middleware", "flask_cors", "quart_cors")
_ANY_PATH = "/"

Key: TypeAlias = tuple[bytes, str]


class _Known(NamedTuple):
    headers: list[HeaderField]
    at: float


class Cors:
    def __init__(self, app: App) -> None:
        self._app = app
        self._known: dict[Key, _Known] = {}
        self._asking: dict[Key, asyncio.Task[None]] = {}
        self._handled: set[tuple[str | None, str]] = set()
        """The routes and first segments where a preflight has reached a handler."""

    def is_free_preflight(self, scope: Scope) -> bool:
        """A browser cannot show its page the refusal of a preflight, so we refuse none. Anyone can
        send one, though, so this ends wherever one turns out to do a handler's work."""
        if scope.get("method") != "OPTIONS" or (key := _key(scope)) is None:
            return False
        return (
            header(scope, b"access-control-request-method") is not None
            and not (has_body(scope) or header(scope, b"cookie") or header(scope, b"authorization"))
            and (scope[CONTEXT].route.name, key[1]) not in self._handled
            and len(self._handled) < REMEMBERED
        )

    def learning(self, scope: Scope, send: Send) -> Send:
        """`send` for the app, which notes the CORS headers of its response."""
        if (key := _key(scope)) is None:
            return send
        place = (scope[CONTEXT].route.name, key[1]) if self.is_free_preflight(scope) else None

        def note_and_send(message: Message) -> Awaitable[None]:
            # A framework makes its 500 outside the middleware that adds them.
            if message["type"] == "http.response.start" and message["status"] < 499:
                self._remember(key, message.get("headers", ()))
                if place is not None and _is_a_handlers(message):
                    self._handled.add(place)
            return send(message)

        return note_and_send

    async def headers_for(self, scope: Scope) -> list[HeaderField]:
        if (key := _key(scope)) is None:
            return []
        known = self._known.get(key)
        stale = known is None or clock()() - known.at > FRESH_FOR
        may_ask = stale and key not in self._asking and len(self._asking) < MAX_PREFLIGHTS
        if may_ask and (app := self._whom_to_ask()) is not None:
            asking = asyncio.create_task(self._ask(app, key, scope), context=contextvars.Context())
            asking.add_done_callback(lambda _: self._asking.pop(key, None))
            self._asking[key] = asking
        if known is None and key in self._asking:
            await asyncio.wait([self._asking[key]], timeout=PREFLIGHT_WAIT)
        known = self._known.get(key) or self._known.get((key[0], _ANY_PATH))
        return [*known.headers, _OURS, (b"vary", b"Origin")] if known and known.headers else []

    def _remember(self, key: Key, headers: Iterable[HeaderField]) -> None:
        kept = [(name.lower(), value) for name, value in headers if name.lower() in _KEPT]
        known = _Known(kept if _ORIGIN in dict(kept) else [], clock()())
        for each in (key, (key[0], _ANY_PATH)) if known.headers else (key,):
            if self._known.pop(each, None) is None and len(self._known) >= REMEMBERED:
                del self._known[next(iter(self._known))]
            self._known[each] = known

    async def _ask(self, app: App, key: Key, scope: Scope) -> None:
        preflight = {name: scope[name] for name in _OF_THE_REQUEST if name in scope}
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
                async with asyncio.timeout(FRESH_FOR):
                    await app(preflight, receive, send)
        except Exception:  # A browser would get no CORS headers from such an app either.
            self._remember(key, ())

    def _whom_to_ask(self) -> App | None:
        """Only an app with a library that answers preflights. In another, a view might run."""
        layers = list(frameworks.layers(self._app))
        for layer in layers:
            if isinstance(layer, CORSMiddleware):
                return layer
            if frameworks.is_starlette(layer) and layer.middleware_stack is None:  # Never called.
                if any(each.cls is CORSMiddleware for each in layer.user_middleware):
                    return self._app
            elif frameworks.is_a(layer, "litestar.app", "Litestar"):
                return self._app if layer.cors_config else None
        if isinstance(layers[-1], Router):
            return None
        return self._app if any(name in sys.modules for name in _LIBRARIES) else None


def _is_a_handlers(start: Message) -> bool:
    """Whether the answer to a preflight is neither a CORS library's nor a router's."""
    fields = {name.lower(): value for name, value in start.get("headers", ())}
    return not (
        start["status"] in (204, 400, 404, 405)
        or fields.get(b"content-length") == b"0"
        or b"access-control-allow-methods" in fields
    )


def _key(scope: Scope) -> Key | None:
    """The origin and the path's first segment, since an app may allow only `/api`.
    `None` unless a page of another origin is calling."""
    origin = header(scope, b"origin")
    if origin is None or len(origin) > 256 or header(scope, b"sec-fetch-site") == b"same-origin":
        return None
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return origin, path[1:64].partition("/")[0]
