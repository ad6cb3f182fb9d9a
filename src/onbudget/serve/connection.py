"""uvicorn's HTTP protocol, with the limits that it lacks on a client that stalls or drips."""

import asyncio
import contextvars
import math
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from onbudget.config.settings import ServerSettings
from onbudget.middleware.asgi import Message, Send
from onbudget.serve.framing import Framing
from onbudget.serve.transport import MAX_LINGER

MIN_BODY_RATE = 1024
"""Bytes a second that a body must average, once it has had `read_timeout`."""
SLICE = 64 * 1024


async def send_in_slices(send: Send, message: Message) -> None:
    """TLS would pass a large body on whole to a buffer in which we cannot see it move."""
    body = message.get("body", b"") if message["type"] == "http.response.body" else b""
    last = max(len(body) - 1, 0) // SLICE * SLICE
    for start in range(0, last, SLICE):
        await send({**message, "body": body[start : start + SLICE], "more_body": True})
    await send({**message, "body": body[last:]} if last else message)


class Connection(Framing):
    """One timer serves all four limits. Events only note the time; when the timer fires it
    works out what is due, and either acts or sleeps on. So a request sets no timer."""

    settings: ClassVar[ServerSettings]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.scheme == "https":
            transport.set_write_buffer_limits(SLICE)
        limits = self.settings
        self._tick = min(limits.read_header_timeout, limits.read_timeout, limits.write_timeout / 4)
        self._tick = min(self._tick, limits.idle_timeout, 60) / 2
        now = self.loop.time()
        self._headers_since: float | None = now
        self._body_since: float | None = None
        self._heard = self._idle_since = self._looked = self._drained = now
        self._unsent = 0
        self._timer = self._sleep(self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        self._timer.cancel()
        super().handle_websocket_upgrade()

    def on_message_begin(self) -> None:
        HttpToolsProtocol.on_message_begin(self)  # Quicker than `super()`, on every request.
        if self._headers_since is None:
            self._headers_since = self.loop.time()

    def on_headers_complete(self) -> None:
        self._headers_since = None
        self._body_since = self._heard = self.loop.time()
        Framing.on_headers_complete(self)

    def on_body(self, body: bytes) -> None:
        self._heard = self.loop.time()
        Framing.on_body(self, body)

    def on_message_complete(self) -> None:
        self._body_since = None
        Framing.on_message_complete(self)

    def on_response_complete(self) -> None:
        self._idle_since = self.loop.time()
        Framing.on_response_complete(self)

    def resume_writing(self) -> None:
        self._drained = self.loop.time()
        super().resume_writing()

    def _sleep(self, seconds: float) -> asyncio.TimerHandle:
        return self.loop.call_later(seconds, self._look, context=contextvars.Context())

    def _look(self) -> None:
        now = self.loop.time()
        write_due, read_due = self._write_due(now), self._read_due(now)
        self._looked = now
        if write_due <= now:
            self.transport.abort()
            return
        if read_due <= now:
            self._hang_up()
            read_due = math.inf
        self._timer = self._sleep(max(min(self._tick, write_due - now, read_due - now), 0.001))

    def _write_due(self, now: float) -> float:
        unsent = self.transport.get_write_buffer_size()
        if unsent != self._unsent:
            self._unsent, self._drained = unsent, now
        return self._drained + self.settings.write_timeout if unsent else math.inf

    def _read_due(self, now: float) -> float:
        limits, cycle, transport = self.settings, self.cycle, self.transport
        if transport.inner.is_closing():
            return math.inf
        if transport.lingering:
            return min(transport.heard + limits.read_timeout, transport.since + MAX_LINGER)
        if self.flow.read_paused or self.pipeline or (cycle and cycle.waiting_for_100_continue):
            # The client is waiting for us, so this stretch is not held against it.
            self._heard = now
            if self._body_since is not None:
                self._body_since = min(self._body_since + now - self._looked, now)
            if self._headers_since is not None:
                self._headers_since = now
            return math.inf
        if self._in_body and self._body_since is not None:
            earned = self._body_since + self._body_bytes / MIN_BODY_RATE
            due = min(self._heard, earned) + limits.read_timeout
            return min(due, self._idle_since + MAX_LINGER) if cycle.response_complete else due
        if cycle and not cycle.response_complete:
            return math.inf
        if self._headers_since is not None:
            return self._headers_since + limits.read_header_timeout
        return self._idle_since + limits.idle_timeout

    def _hang_up(self) -> None:
        if self.transport.lingering:
            owed_an_answer = False
        elif self._in_body:
            owed_an_answer = not self.cycle.response_started
            self._disconnect(self.cycle)
        else:  # A connection on which nothing was said is closed in silence.
            owed_an_answer = self._headers_since is not None and self.scope is not None
        if owed_an_answer:
            self._write_refusal("read_timeout")
        self.transport.inner.close()  # A slow client has had its time, so we do not linger.
