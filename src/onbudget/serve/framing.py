"""Split a connection's bytes into requests, limit their size, and run them one at a time."""

import asyncio
import contextvars
import logging
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from onbudget.middleware.asgi import HeaderField, header
from onbudget.middleware.problems import problem_body
from onbudget.serve.cycle import RequestCycle, WorkerState
from onbudget.serve.transport import Transport
from onbudget.telemetry import logs

MAX_HEAD = 64 * 1024
"""For the request line and headers together. Also for trailers, and for one chunk's extensions."""
MAX_HEADERS = 256
MAX_BUFFERED = 64 * 1024
"""Reading pauses when this much input waits behind a request, or in a body that is not read."""
PARSE_STEP = 4096
"""The parser cannot be interrupted, and a parsed request takes up to 100 times its size in memory.
So input that may hold more requests is parsed in steps of this size."""

_LIMIT = f"{MAX_HEAD // 1024} KiB"
_REFUSALS = {
    "malformed_request": (400, "The request is not valid HTTP."),
    "read_timeout": (408, "The request arrived too slowly."),
    "url_too_long": (414, f"The URL and the headers may take {_LIMIT} together."),
    "headers_too_large": (431, f"A request may have {MAX_HEADERS} headers, of {_LIMIT} in total."),
    "chunk_framing_too_large": (431, f"Trailers and chunk extensions may take {_LIMIT}."),
}


class Framing(HttpToolsProtocol):
    """The parser calls the `on_` methods. They also record the times that the timeouts need."""

    transport: Transport  # type: ignore[assignment]
    server_state: WorkerState
    cycle: Any
    pipeline: deque[Any]
    scope: Any

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = self.transport = Transport(transport, self._unread)
        # Later callbacks may run in the context of a request, such as one that resumed reading.
        self._context = contextvars.copy_context()
        self._running: Any = None  # The request that the app has. `cycle` is the last one parsed.
        self._unparsed = self.url = b""
        self._last_action: Callable[[], None] | None = None  # It follows the last response.
        self._framing_bytes = 0  # Parsed since the last head, piece of a body or request ended.
        self._in_body = False
        self._body_bytes = 0
        self._body_length: float | None = None
        self._original_headers: list[HeaderField] | None = None
        self._body_since = self._last_read = self._idle_since = self.loop.time()
        self._headers_since: float | None = self._idle_since

    def connection_lost(self, exc: Exception | None) -> None:
        if self._running is not None:
            self._running.disconnect()
        self.cycle = self._running = None  # These lines break reference cycles.
        self.transport.unread = float
        self.pipeline.clear()
        self._unparsed, self._last_action = b"", None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        transport = self.transport
        if transport.lingering:
            transport.discard(len(data))
            return
        data, at, self._unparsed = self._unparsed + data, 0, b""
        while at < len(data) and not (self.pipeline or self._last_action):
            room = MAX_HEAD - self._framing_bytes
            step = PARSE_STEP if room > PARSE_STEP else room
            if self._in_body and step < (left := self._body_left()) < math.inf:
                step = int(left)
            at += self._parse(data[at : at + step])
        self._unparsed = data[at:]
        if (self._unparsed or transport.input_full) and self in self.connections:  # No WebSocket.
            transport.input_full = len(self._unparsed) > MAX_BUFFERED and not transport.is_closing()
            if transport.input_full:
                transport.pause_reading()
            else:
                transport.resume_reading()

    def _parse(self, piece: bytes) -> int:
        """Return how many bytes of `piece` were used."""
        used = len(piece)
        self._framing_bytes += used
        try:
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                used = upgrade.args[0]
                self._upgrade_or_decline()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # The second is CONNECT.
            self._queue_refusal(self._exceeded_limit() or "malformed_request")
        else:
            if self._framing_bytes and (limit := self._exceeded_limit()):
                self._queue_refusal(limit)
            elif self._in_body and self._body_length is None:  # Before the app changes headers.
                length = header(self.scope, b"content-length")
                self._body_length = int(length.strip().lstrip(b"0") or 0) if length else math.inf
        return used

    def _exceeded_limit(self) -> str | None:
        if self._framing_bytes < MAX_HEAD and len(self.headers or ()) <= MAX_HEADERS:
            return None
        if self._in_body:
            return "chunk_framing_too_large"
        return "url_too_long" if len(self.url) > MAX_HEAD // 2 else "headers_too_large"

    def _body_left(self) -> float:
        return (self._body_length or math.inf) - self._body_bytes

    def _unread(self) -> float:
        if self._last_action or self._unparsed or self.pipeline:
            return math.inf
        return self._body_left() if self._in_body else 0

    def on_message_begin(self) -> None:
        HttpToolsProtocol.on_message_begin(self)
        if self._headers_since is None:
            self._headers_since = self.loop.time()

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            raise httptools.HttpParserError
        self._framing_bytes, self._headers_since = 0, None
        parser, scope = self.parser, self.scope
        scope["method"] = parser.get_method().decode("ascii")
        if parser.should_upgrade():
            return
        if self._original_headers is not None:
            self.headers[:], self._original_headers = self._original_headers, None
        url = httptools.parse_url(self.url)
        path = url.path.decode("ascii")
        scope["path"] = self.root_path + (unquote(path) if "%" in path else path)
        scope["raw_path"] = self.root_path.encode("ascii") + url.path
        scope["query_string"] = url.query or b""
        scope["http_version"] = version = parser.get_http_version()
        self.cycle = RequestCycle(scope, self.transport, self.server_state, self._on_response_end)
        if version != "1.0":  # It has no `100 Continue`, and we do not keep its connections open.
            self.cycle.keep_alive = parser.should_keep_alive()
            self.cycle.expects_continue = self.expect_100_continue
        self._in_body, self._body_bytes, self._body_length = True, 0, None
        self._body_since = self._last_read = self.loop.time()
        self.headers = []  # For trailers. In the scope, they would look like checked headers.
        if self._running is None or self._running.response_complete:
            self._start(self.cycle)
        else:
            self.transport.pause_reading()
            self.pipeline.appendleft(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._framing_bytes, self._last_read = 0, self.loop.time()
        self._body_bytes += len(body)
        if self.cycle.response_complete:
            self.transport.discard(len(body))
            return
        self.cycle.body += body
        self.cycle.wake()
        if len(self.cycle.body) > MAX_BUFFERED:
            self.transport.pause_reading()

    def on_message_complete(self) -> None:
        if self._in_body:  # The parser also calls this after a head that asks for an upgrade.
            self._in_body = self.cycle.more_body = False
            self._framing_bytes = self.transport.discarded = 0
            self.cycle.wake()

    def _start(self, cycle: RequestCycle) -> None:
        self._running = cycle
        cycle.task = self.loop.create_task(cycle.run(self.app), context=self._context.copy())
        if not cycle.task.done():  # An eager task may have ended already.
            self.server_state.tasks.add(cycle.task)

    def _on_response_end(self) -> None:
        self.server_state.total_requests += 1
        self._idle_since = self.loop.time()
        if self.transport.is_closing():
            return
        self.transport.resume_reading()
        if self.pipeline:
            self._start(self.pipeline.pop())
        elif self._last_action:
            self._last_action()
        if self._unparsed and not (self.pipeline or self._last_action):
            self.data_received(b"")

    def _upgrade_or_decline(self) -> None:
        method = self.parser.get_method()
        if method == b"GET" and self._get_upgrade() == b"websocket":
            if self.ws_protocol_class is not None:
                self._end_with(self._switch_to_websocket)
                return
            advice = "A client asked for a WebSocket. To serve it, run: pip install websockets"
            logs.throttled(logging.WARNING, "no_websockets", advice)
        # The parser has skipped the body. So a new parser gets the same head without `Upgrade`.
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b: %b" % field for field in self.headers if field[0] != b"upgrade"]
        self._original_headers = self.headers
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    def _switch_to_websocket(self) -> None:
        self.transport.flush()
        self.transport.input_full, self.transport.unread = False, float
        self.transport.resume_reading()
        self.transport = self.transport.inner  # type: ignore[assignment]
        self._context.copy().run(self.handle_websocket_upgrade)

    def _end_with(self, action: Callable[[], None]) -> None:
        self._last_action = action
        if self._running is None or self._running.response_complete or self._running.disconnected:
            action()

    def _queue_refusal(self, reason: str) -> None:
        """The good requests that came before the bad one get their responses first."""
        can_respond = True
        if self._in_body and self.pipeline:
            self.pipeline.popleft()
            self.cycle = self.pipeline[0] if self.pipeline else self._running
        elif self._in_body:
            can_respond = not self.cycle.response_started
            self.cycle.disconnect()
        self._in_body = False
        self._end_with(partial(self._refuse, reason) if can_respond else self.transport.close)

    def _refuse(self, reason: str) -> None:
        status, detail = _REFUSALS[reason]
        message = f"Answered {status} on a connection: {detail}"
        logs.throttled(logging.INFO, "refused", message, reason=reason, status=status, route=None)
        body = problem_body(status, reason, detail)
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
        lines += [self.server_state.date_line, b"content-type: application/problem+json"]
        lines += [b"content-length: %d" % len(body), b"connection: close", b"", body]
        self.transport.write(b"\r\n".join(lines))
        self.transport.close()
