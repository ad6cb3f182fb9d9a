"""Give our refusals the app's CORS headers, or a browser hides them from the page that called.

Every framework sets these in its own way. So we remember what the app's responses to an origin
carried. If there has been none, we ask the app with a preflight, as a browser would.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Iterable
from typing import NamedTuple, TypeAlias

from onbudget.core.alarms import clock
from onbudget.server import frameworks
from onbudget.server.asgi import App, Header, Message, Scope, Send, header

REMEMBERED = 1024
FRESH_FOR = 60.0
PREFLIGHT_WAIT = 0.05
"""The longest that a refusal waits for the app's answer to a preflight."""
MOST_PREFLIGHTS = 8

_ORIGIN, _EXPOSED = b"access-control-allow-origin", b"access-control-expose-headers"
_KEPT = (_ORIGIN, _EXPOSED, b"access-control-allow-credentials")
_OURS = (_EXPOSED, b"Retry-After, Retry-After-Ms, X-Should-Retry")
_OF_THE_REQUEST = (
    *("type", "asgi", "http_version", "scheme", "server", "client", "app", "state"),
    *("path", "raw_path", "root_path", "query_string"),
)

Key: TypeAlias = tuple[bytes, str]


class _Known(NamedTuple):
    headers: list[Header]
    at: float


def is_preflight(scope: Scope) -> bool:
    return (
        scope.get("method") == "OPTIONS"
        and header(scope, b"origin") is not None
        and header(scope, b"access-control-request-method") is not None
    )


class Cors:
    def __init__(self, app: App) -> None:
        self._app = app
        self._known: dict[Key, _Known] = {}
        self._asking: dict[Key, asyncio.Task[None]] = {}

    def learning(self, scope: Scope, send: Send) -> Send:
        """`send` for the app, which notes the CORS headers of its response."""
        if (key := _key(scope)) is None:
            return send

        def note_and_send(message: Message) -> Awaitable[None]:
            # A framework makes its 500 outside the middleware that adds them.
            if message["type"] == "http.response.start" and message["status"] < 499:
                self._remember(key, message.get("headers", ()))
            return send(message)

        return note_and_send

    async def headers_for(self, scope: Scope) -> list[Header]:
        if (key := _key(scope)) is None:
            return []
        known = self._known.get(key)
        stale = known is None or clock()() - known.at > FRESH_FOR
        if stale and key not in self._asking and len(self._asking) < MOST_PREFLIGHTS:
            asking = asyncio.create_task(self._ask(key, scope), context=contextvars.Context())
            asking.add_done_callback(lambda _: self._asking.pop(key, None))
            self._asking[key] = asking
        if known is None and key in self._asking:
            await asyncio.wait([self._asking[key]], timeout=PREFLIGHT_WAIT)
            known = self._known.get(key)
        return [*known.headers, _OURS, (b"vary", b"Origin")] if known and known.headers else []

    def _remember(self, key: Key, headers: Iterable[Header]) -> None:
        kept = [(name.lower(), value) for name, value in headers if name.lower() in _KEPT]
        if self._known.pop(key, None) is None and len(self._known) >= REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[key] = _Known(kept if _ORIGIN in dict(kept) else [], clock()())

    async def _ask(self, key: Key, scope: Scope) -> None:
        preflight = {name: scope[name] for name in _OF_THE_REQUEST if name in scope}
        preflight |= {"method": "OPTIONS", "state": dict(scope.get("state", ()))}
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
            async with asyncio.timeout(FRESH_FOR):
                await self._whom_to_ask()(preflight, receive, send)
        except Exception:  # A browser would get no CORS headers from such an app either.
            self._remember(key, ())

    def _whom_to_ask(self) -> App:
        """Starlette's own middleware if there is one, so that the app's logs stay its callers'."""
        for layer in frameworks.layers(self._app):
            if frameworks.is_a(layer, "starlette.middleware.cors", "CORSMiddleware"):
                return layer  # type: ignore[no-any-return]
        return self._app


def _key(scope: Scope) -> Key | None:
    """The origin and the path's first segment, since an app may allow only `/api`.
    `None` unless a page of another origin is calling."""
    origin = header(scope, b"origin")
    if origin is None or len(origin) > 256 or header(scope, b"sec-fetch-site") == b"same-origin":
        return None
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return origin, path[1:64].partition("/")[0]
