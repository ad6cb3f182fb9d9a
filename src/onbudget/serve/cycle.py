"""One request and its response: run the app, and give it the `receive` and `send` of ASGI."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from http.client import responses

from uvicorn.server import ServerState

from onbudget.http.semantics import READS
from onbudget.middleware.asgi import App, Message, Scope, is_event_stream
from onbudget.serve.transport import SLICE, Transport

_logger = logging.getLogger("uvicorn.error")  # Logging set-ups expect an app's errors here.
_STATUS_LINES = {n: f"HTTP/1.1 {n} {responses.get(n, '')}".encode() for n in range(100, 600)}
_has_control_character = re.compile(rb"[^\t\x20-\x7e\x80-\xff]").search


@lru_cache(maxsize=1024)
def _header_name(name: bytes) -> bytes:
    if re.search(rb'[\x00-\x20\x7f"(),:;<=>@\[\\\]{}]', name):
        raise RuntimeError(f"The response has a header with the invalid name {name!r}.")
    return name.lower()


class WorkerState(ServerState):
    """What all the connections of a worker share."""

    keep_alive = True

    def keep_date_current(self) -> None:
        date = formatdate(usegmt=True).encode()
        self.date_line = b"date: " + date
        self.default_headers = [(b"date", date)]  # uvicorn's WebSockets use this.
        asyncio.get_running_loop().call_later(1.01 - time.time() % 1, self.keep_date_current)


class RequestCycle:
    def __init__(
        self, scope: Scope, transport: Transport, state: WorkerState, on_end: Callable[[], None]
    ) -> None:
        self.scope, self._transport, self._state, self._on_end = scope, transport, state, on_end
        self.method: str = scope["method"]
        self._is_http10 = scope["http_version"] == "1.0"
        self.task: asyncio.Task[None] | None = None
        self.keep_alive = self.expects_continue = self.disconnected = False
        self.body = bytearray()
        self.more_body, self._body_delivered = True, False
        self._changed: asyncio.Event | None = None
        self.response_started = self.response_complete = self._chunked = False
        self._content_type = b""
        self._bytes_left: float = 0  # It is infinite for a response with no length.

    @property
    def is_stream(self) -> bool:
        is_open_read = self.method in READS and not self.response_complete
        return is_open_read and is_event_stream(self._content_type)

    def wake(self) -> None:
        if self._changed is not None:
            self._changed.set()

    def disconnect(self) -> None:
        self.disconnected = not self.response_complete
        self.wake()

    async def run(self, app: App) -> None:
        try:
            await app(self.scope, self.receive, self.send)
        except BaseException:
            _logger.exception("Exception in ASGI application\n")
            await self._fail()
        else:
            if not (self.response_complete or self.disconnected):
                _logger.error("The app returned before it had sent a whole response.")
                await self._fail()
        finally:
            self._state.tasks.discard(self.task)

    async def _fail(self) -> None:
        if not self.response_started:
            self.keep_alive, body = False, b"Internal Server Error"
            headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"21")]
            await self.send({"type": "http.response.start", "status": 500, "headers": headers})
            await self.send({"type": "http.response.body", "body": body})
        elif self._is_http10 and self._bytes_left == math.inf and not self.response_complete:
            self._transport.reset()  # A normal close would mean that the response is whole.
        else:
            self._transport.close()

    async def receive(self) -> Message:
        if self.expects_continue:
            self.expects_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not self.response_complete:
            if not self.disconnected:
                self._transport.resume_reading()
            # If the whole body has arrived, the app gets it even after a disconnect.
            is_whole = not (self.more_body or self._body_delivered)
            if is_whole or (self.body and not self.disconnected):
                body, self._body_delivered = bytes(self.body), not self.more_body
                self.body.clear()
                return {"type": "http.request", "body": body, "more_body": self.more_body}
            if self.disconnected:
                break
            self._changed = self._changed or asyncio.Event()
            self._changed.clear()
            await self._changed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        transport = self._transport
        if transport.write_paused and not self.disconnected:
            await transport.drain()
        if self.disconnected:
            return
        expected = "http.response.body" if self.response_started else "http.response.start"
        if self.response_complete or message["type"] != expected:
            raise RuntimeError(f"The app sent the ASGI message {message['type']!r} out of order.")
        if not self.response_started:
            self._write_head(message)
            return
        body, more = message.get("body") or b"", message.get("more_body")
        if transport.is_tls and len(body) > SLICE:
            # TLS would move a large body to a buffer where `write_timeout` cannot see progress.
            for start in range(0, len(body), SLICE):
                piece, is_last = body[start : start + SLICE], start + SLICE >= len(body)
                await self.send({**message, "body": piece, "more_body": more or not is_last})
            return
        if self.method != "HEAD":
            self._bytes_left -= len(body)
            if self._bytes_left < 0 or (not more and 0 < self._bytes_left < math.inf):
                raise RuntimeError("The response's body does not match its Content-Length.")
            if self._chunked:
                chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
                body = chunk if more else chunk + b"0\r\n\r\n"
            transport.write(body)
        if not more:
            self.response_complete = True
            self.wake()
            if not self.keep_alive:
                transport.close()
            self._on_end()

    def _write_head(self, message: Message) -> None:
        status, length, chunked, says_close = message["status"], None, False, False
        lines = [_STATUS_LINES[status], self._state.date_line]
        for name, value in message.get("headers", ()):
            name = _header_name(bytes(name))
            if _has_control_character(value):
                raise RuntimeError(f"The response header {name!r} has an invalid value.")
            if name == b"content-length":
                length = int(value) if length is None else length
            elif name == b"content-type":
                self._content_type = value
            elif name == b"connection":
                says_close |= b"close" in map(bytes.strip, bytes(value).lower().split(b","))
            elif name == b"transfer-encoding":
                if self._is_http10:  # It has no chunks. A body with no length ends with a close.
                    continue
                chunked |= value.lower() == b"chunked"
            lines.append(name + b": " + value)
        if length is None and not chunked:
            if self.method == "HEAD" or status in (204, 304):
                length = 0
            elif chunked := not self._is_http10:
                lines.append(b"transfer-encoding: chunked")
        # A client that gets a response instead of `100 Continue` may or may not send its body.
        # That body would look like its next request, so the connection must close.
        if says_close or not self._state.keep_alive or (self.expects_continue and self.more_body):
            self.keep_alive = False
        if not (self.keep_alive or says_close):
            lines.append(b"connection: close")
        self.response_started, self.expects_continue, self._chunked = True, False, chunked
        self._bytes_left = math.inf if chunked or length is None else length
        write = self._transport.write_soon if length else self._transport.write
        write(b"\r\n".join(lines) + b"\r\n\r\n")
