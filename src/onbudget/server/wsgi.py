"""Make a WSGI app speak ASGI. a2wsgi does the work, and copies the deadline into its threads."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from typing import Any, cast

from a2wsgi import WSGIMiddleware

from onbudget.core.deadline import remaining
from onbudget.server.asgi import VISIT, App, Message, Receive, Scope, Send, header
from onbudget.server.threads import stuck

THREADS = 40
_CALLER = "onbudget.wsgi"


def bridge(wsgi_app: Any, size: int = THREADS) -> "Bridge":
    return Bridge(wsgi_app, size)


class Bridge:
    """An ASGI app that runs a WSGI app in a pool of `size` threads."""

    def __init__(self, wsgi_app: Any, size: int) -> None:
        self._app = wsgi_app
        self._threads = cast(App, WSGIMiddleware(self._in_thread, workers=size))
        self._running: set[object] = set()
        self.script_name = os.environ.get("SCRIPT_NAME", "").rstrip("/")
        """A prefix that requests arrive with, as under gunicorn. Where a scope has no `root_path`,
        the server should set it to this before the middleware matches routes."""

    def stuck_threads(self) -> int:
        """How many threads still run a request that was given up `overrun` ago."""
        return len(self._running & stuck)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._threads(scope, receive, send)
            return
        scope[_CALLER] = caller = _Caller(scope, receive, send)
        try:
            await self._threads(scope, caller.receive, caller.send)
        except _Gone:
            pass
        finally:
            caller.stop_watching()

    def _in_thread(self, environ: Any, start_response: Any) -> Iterator[bytes]:
        # A request cannot be taken out of the queue for a thread, but it need not run. Its caller
        # has had a 504. This 503 tells the idempotency layer that nothing was done.
        if remaining() == 0:
            start_response("503 Service Unavailable", [("Content-Length", "0")])
            return
        if "CONTENT_LENGTH" not in environ:
            environ["wsgi.input_terminated"] = True  # Or a chunked body would read as empty.
        scope = environ["asgi.scope"]
        budget = visit.budget if (visit := scope.get(VISIT)) else None
        self._running.add(budget)
        try:
            yield from scope[_CALLER].while_there(self._app(environ, start_response))
        finally:
            self._running.discard(budget)


class _Gone(ConnectionAbortedError):
    """The caller has left."""


class _Caller:
    """a2wsgi never notices a disconnect. It would take one for the end of a request's body, and
    would go on for ever with an endless response, holding a thread."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        sized = header(scope, b"content-length") not in (None, b"0")
        self._body_read = not (sized or header(scope, b"transfer-encoding"))
        self._chunks = 0
        self._watch: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise _Gone
        self._body_read = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        await self._send(message)
        self._chunks += bool(message.get("more_body"))
        # The watch would eat an unread body, so it waits until the app surely does not want it.
        if self._watch is None and self._chunks >= (2 if self._body_read else 100):
            self._watch = asyncio.create_task(self._until_gone())

    async def _until_gone(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    def stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()

    def while_there(self, response: Iterable[bytes]) -> Iterator[bytes]:
        try:
            for chunk in response:
                if self._watch is not None and self._watch.done():
                    raise _Gone
                yield chunk
        finally:
            if hasattr(response, "close"):
                response.close()
