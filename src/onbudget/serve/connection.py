"""One client's connection, with the timeouts that uvicorn lacks for a slow or stalled client."""

import asyncio
import contextvars
import math
from collections.abc import Sequence
from typing import Any

from onbudget.config.settings import ServerSettings
from onbudget.serve.framing import Framing
from onbudget.serve.transport import MAX_LINGER, SLICE

MIN_BODY_RATE = 1024
"""After its first `read_timeout`, a body must average this many bytes per second."""


class Connection(Framing):
    """One timer serves all four timeouts, so a request never has to set a timer.

    `reused` is true for a connection that another worker passed on between two requests.
    """

    def __init__(self, for_uvicorn: Sequence[Any], settings: ServerSettings, reused: bool) -> None:
        super().__init__(*for_uvicorn)
        self._settings, self._reused = settings, reused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.transport.is_tls:
            transport.set_write_buffer_limits(SLICE)
            # When the client closes, uvloop drops the data that it has not decrypted yet. With
            # this limit, it does not reach the close until we have read all of that data.
            transport.set_read_buffer_limits(1, 0)  # type: ignore[attr-defined]
        if self._reused:
            self._headers_since = None  # So `idle_timeout` applies.
        limits = self._settings
        shortest = min(limits.read_header_timeout, limits.read_timeout, limits.idle_timeout)
        self._interval = min(shortest, limits.write_timeout / 4, 60) / 2
        self._last_check = self._last_write = self.loop.time()
        self._unsent = 0
        self._set_timer(self._interval)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        self._timer.cancel()
        super().handle_websocket_upgrade()

    def resume_writing(self) -> None:
        self._last_write = self.loop.time()
        super().resume_writing()

    def shutdown(self) -> None:
        """Close the connection, but only after the response that is in progress."""
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
        else:
            self.cycle.keep_alive = False

    @property
    def is_idle(self) -> bool:
        """Nothing is partly read or partly written, so the socket holds all the state."""
        if self.transport.is_closing() or self.transport.unsent():
            return False
        is_reading = self._headers_since is not None or self._in_body
        return self.scope is None or (not is_reading and self.cycle.response_complete)

    def _set_timer(self, seconds: float) -> None:
        self._timer = self.loop.call_later(seconds, self._check, context=contextvars.Context())

    def _check(self) -> None:
        now, unsent = self.loop.time(), self.transport.unsent()
        if unsent != self._unsent:
            self._unsent, self._last_write = unsent, now
        write_due = self._last_write + self._settings.write_timeout if unsent else math.inf
        if write_due <= now:
            self.transport.abort()
            return
        if self._client_waits_for_us():  # That time does not count against the client.
            self._last_read = now
            self._body_since = min(self._body_since + now - self._last_check, now)
            if self._headers_since is not None:
                self._headers_since = now
        self._last_check = now
        if (read_due := self._read_due()) <= now:
            self._close_slow_client()
            read_due = math.inf
        self._set_timer(max(min(self._interval, write_due - now, read_due - now), 0.001))

    def _client_waits_for_us(self) -> bool:
        expects_continue = self.cycle and self.cycle.expects_continue
        return bool(self.transport.read_paused or self.pipeline or expects_continue)

    def _read_due(self) -> float:
        limits, cycle, transport = self._settings, self.cycle, self.transport
        if transport.lingering and not transport.inner.is_closing():
            silence_due = transport.last_discard + limits.read_timeout
            return min(silence_due, transport.linger_start + MAX_LINGER)
        if transport.is_closing() or self._client_waits_for_us():
            return math.inf
        if self._in_body:
            at_min_rate = self._body_since + self._body_bytes / MIN_BODY_RATE
            due = min(self._last_read, at_min_rate) + limits.read_timeout
            return min(due, self._idle_since + MAX_LINGER) if cycle.response_complete else due
        if cycle and not cycle.response_complete:
            return math.inf
        if self._headers_since is not None:
            return self._headers_since + limits.read_header_timeout
        return self._idle_since + limits.idle_timeout

    def _close_slow_client(self) -> None:
        if self.transport.lingering:
            needs_response = False
        elif self._in_body:
            needs_response = not self.cycle.response_started
            self.cycle.disconnect()
        else:  # A client that has sent nothing gets no response.
            needs_response = self._headers_since is not None and self.scope is not None
        if needs_response:
            self._refuse("read_timeout")
        self.transport.inner.close()  # The client has used up its time, so we do not linger.
