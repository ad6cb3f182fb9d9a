"""Close a connection without destroying the last response on it.

A socket that is closed with unread data sends a reset. A peer that is still sending then fails
before it reads our answer, and nginx makes a 502 of that. So we stop writing first, and discard
what arrives until the peer has finished.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl

MAX_DISCARDED = 64 * 2**20
MAX_LINGER = 30.0


class LingeringTransport:
    """Stands in for a transport, since uvicorn closes that itself after a last response."""

    def __init__(
        self, transport: asyncio.Transport, flow: FlowControl, unread: Callable[[], float]
    ) -> None:
        """`unread` tells how many more bytes the peer is going to send, or `math.inf`."""
        self.inner, self._flow, self._unread = transport, flow, unread
        self.write: Callable[[bytes], None] = transport.write
        self.is_closing: Callable[[], bool] = transport.is_closing
        self.lingering = False
        self.since = self.heard = -math.inf
        """When it began to linger, and when the peer last sent something."""
        self._to_come = 0.0
        self.discarded = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def close(self) -> None:
        if self.is_closing():
            return
        self._to_come = self._unread()
        if not self._to_come:
            self.inner.close()
            return
        self.lingering, self.write, self.is_closing = True, lambda data: None, lambda: True
        self.since = self.heard = asyncio.get_running_loop().time()
        if self.inner.can_write_eof():  # TLS cannot.
            with suppress(OSError):
                self.inner.write_eof()
        FlowControl.resume_reading(self._flow)  # Whatever the reason for the pause was.

    def discard(self, size: int) -> None:
        """Count bytes that nobody will read, whether the connection is to close or to go on."""
        self.heard = asyncio.get_running_loop().time()
        self._to_come -= size
        self.discarded += size
        if self.lingering and self._to_come <= 0:
            self.inner.close()
        elif self.discarded > MAX_DISCARDED:
            self.inner.abort()  # TLS would go on reading after a `close`.

    def lost(self) -> None:
        self._unread = float  # Breaks a reference cycle with the protocol.
