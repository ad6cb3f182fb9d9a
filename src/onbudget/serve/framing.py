"""Split a connection's bytes into requests, within limits on their size, and keep them apart."""

import asyncio
import contextvars
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from onbudget.middleware.asgi import HeaderField, header
from onbudget.middleware.problems import problem_body
from onbudget.serve.cycle import Exchange, ExpectingExchange, Http10Exchange
from onbudget.serve.transport import LingeringTransport
from onbudget.telemetry import logs

MAX_HEAD = 64 * 1024
"""For the request line and headers together. Also for trailers, and for one chunk's extensions."""
MAX_HEADERS = 256
MAX_HELD = 64 * 1024
"""Reading stops when this much is waiting behind a request that has not been answered."""
STEP = 4096
"""The parser cannot be stopped part way, and a parsed request takes up to a hundred times its
size in memory. So it gets only this much at a time of what may be further requests."""

_REFUSALS = {
    "malformed_request": (400, "The request is not valid HTTP."),
    "read_timeout": (408, "The request arrived too slowly."),
    "url_too_long": (414, f"The URL and the headers may take {MAX_HEAD // 1024} KiB together."),
    "headers_too_large": (
        431,
        f"A request may have {MAX_HEADERS} headers, which take {MAX_HEAD // 1024} KiB together.",
    ),
    "chunk_framing_too_large": (
        431,
        f"Trailers and chunk extensions may take {MAX_HEAD // 1024} KiB.",
    ),
}


class _Flow(FlowControl):
    """uvicorn resumes reading whenever an app calls `receive`, however much is waiting."""

    full = False

    def resume_reading(self) -> None:
        if self.read_paused and not self.full:
            FlowControl.resume_reading(self)


class Framing(HttpToolsProtocol):
    transport: LingeringTransport  # type: ignore[assignment]
    flow: _Flow

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.scheme == "https":
            # uvloop drops what it has not yet decrypted when the peer closes. With this limit,
            # it does not read as far as the close until we have taken all of that.
            transport.set_read_buffer_limits(1, 0)  # type: ignore[attr-defined]
        self.flow = _Flow(transport)
        self.transport = LingeringTransport(transport, self.flow, self._unread)
        # Later callbacks may run in the context of a request, such as one that resumed reading.
        self._context = contextvars.copy_context()
        self._serving: Any = None
        """The request whose turn it is. `cycle` is the last one parsed."""
        self._held = b""
        self._then: Callable[[], None] | None = None
        """How HTTP ends on this connection, once the requests so far are answered."""
        self._framing_bytes = 0
        """Bytes parsed since the last complete head, piece of a body or complete request."""
        self._in_body = False
        self._body_bytes = 0
        self._length: float | None = None
        self._headers_as_sent: list[HeaderField] | None = None
        self.url = b""

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnect(self._serving)
        self.transport.lost()
        self.pipeline.clear()
        self._held, self._then = b"", None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.transport.lingering:
            self.transport.discard(len(data))
            return
        data, at = self._held + data, 0
        while at < len(data) and not (self.pipeline or self._then):
            step = STEP if self._framing_bytes < MAX_HEAD - STEP else MAX_HEAD - self._framing_bytes
            if self._in_body and step < (left := self._body_left()) < math.inf:
                step = int(left)
            at += self._parse(data[at : at + step])
        self._held = data[at:]
        if (self._held or self.flow.full) and self in self.connections:  # Not a WebSocket by now.
            self.flow.full = len(self._held) > MAX_HELD and not self.transport.is_closing()
            if self.flow.full:
                self.flow.pause_reading()
            else:
                self.flow.resume_reading()

    def _parse(self, piece: bytes) -> int:
        """Returns how much of `piece` was used."""
        self._framing_bytes += len(piece)
        used = len(piece)
        try:
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                used = upgrade.args[0]
                self._upgrade_or_decline()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # The second is CONNECT.
            self._refuse_in_turn(self._excess() or "malformed_request")
        else:
            if self._framing_bytes and (excess := self._excess()):
                self._refuse_in_turn(excess)
            elif self._in_body and self._length is None:  # Before the app can change the headers.
                declared = header(self.scope, b"content-length")  # type: ignore[arg-type]
                self._length = int(declared.lstrip(b"0") or 0) if declared else math.inf
        return used

    def _excess(self) -> str | None:
        if self._framing_bytes < MAX_HEAD and len(self.headers or ()) <= MAX_HEADERS:
            return None
        if self._in_body:
            return "chunk_framing_too_large"
        return "url_too_long" if len(self.url) > MAX_HEAD // 2 else "headers_too_large"

    def _body_left(self) -> float:
        return (self._length or math.inf) - self._body_bytes

    def _unread(self) -> float:
        if self._then or self._held or self.pipeline:
            return math.inf
        return self._body_left() if self._in_body else 0

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            raise httptools.HttpParserError
        self._framing_bytes = 0
        if self.parser.should_upgrade():
            return
        if self._headers_as_sent is not None:
            self.headers[:], self._headers_as_sent = self._headers_as_sent, None
        HttpToolsProtocol.on_headers_complete(self)
        self._in_body, self._body_bytes, self._length = True, 0, None
        self.headers = []  # Trailers go here. In the scope they would pass for checked headers.

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        self._body_bytes += len(body)
        if self.cycle.response_complete:
            self.transport.discard(len(body))
        else:
            HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        if self._in_body:  # The parser also ends a request at its offer of an upgrade.
            self._in_body = False
            self._framing_bytes = self.transport.discarded = 0
            self.cycle.more_body = False
            self.cycle.message_event.set()

    def _upgrade_or_decline(self) -> None:
        method = self.parser.get_method()
        if method == b"GET" and self._get_upgrade() == b"websocket":
            if self._should_upgrade():
                self.scope["method"] = "GET"
                self._end_with(self._hand_over)
                return
            advice = "A caller asked for a WebSocket. To serve it: pip install websockets"
            logs.throttled(logging.WARNING, "no_websockets", advice)
        # The parser has skipped the body, so a new one is given the same head without the offer.
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b: %b" % field for field in self.headers if field[0] != b"upgrade"]
        self._headers_as_sent = self.headers
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    def _hand_over(self) -> None:
        FlowControl.resume_reading(self.flow)
        self.transport.lost()
        self.transport = self.transport.inner  # type: ignore[assignment]
        self._context.copy().run(self.handle_websocket_upgrade)

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        # uvicorn has no way to name another class for it.
        if cycle.scope["http_version"] == "1.0":
            cycle.__class__ = Http10Exchange
        else:
            cycle.__class__ = ExpectingExchange if cycle.waiting_for_100_continue else Exchange
        self._serving = cycle
        task = self.loop.create_task(cycle.run_asgi(app), context=self._context.copy())
        task.add_done_callback(self.tasks.discard)
        self.tasks.add(task)

    def on_response_complete(self) -> None:
        """uvicorn's own steps, without its timer for each response."""
        self.server_state.total_requests += 1
        if self.transport.is_closing():
            return
        self.flow.resume_reading()
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())
        elif self._then:
            self._then()
        if self._held and not (self.pipeline or self._then):
            self.data_received(b"")

    def _end_with(self, action: Callable[[], None]) -> None:
        self._then = action
        if self._serving is None or self._serving.response_complete or self._serving.disconnected:
            action()

    def _refuse_in_turn(self, reason: str) -> None:
        """Good requests that came before the bad one get their answers first."""
        owed = True
        if self._in_body and self.pipeline:
            self.pipeline.popleft()
            self.cycle = self.pipeline[0][0] if self.pipeline else self._serving
        elif self._in_body:
            owed = not self.cycle.response_started
            self._disconnect(self.cycle)
        self._in_body = False
        self._end_with(partial(self._refuse, reason) if owed else self.transport.close)

    def _refuse(self, reason: str) -> None:
        self._write_refusal(reason)
        self.transport.close()

    def _write_refusal(self, reason: str) -> None:
        status, detail = _REFUSALS[reason]
        message = f"Answered {status} on a connection: {detail}"
        logs.throttled(logging.INFO, "refused", message, reason=reason, status=status, route=None)
        body = problem_body(status, reason, detail)
        head = [
            *self.server_state.default_headers,
            (b"content-type", b"application/problem+json"),
            (b"content-length", b"%d" % len(body)),
            (b"connection", b"close"),
        ]
        if not self.transport.is_closing():
            lines = b"".join(b"%b: %b\r\n" % field for field in head)
            self.transport.write(STATUS_LINE[status] + lines + b"\r\n" + body)

    @staticmethod
    def _disconnect(cycle: Any) -> None:
        if cycle is not None:
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
