"""A connection's transport, with flow control and a lingering close.

Closing a socket with unread data sends a reset. A client that is still sending then fails before
it reads our response, and nginx turns that into a 502. So, like nginx's `lingering_close`, we stop
writing first, and discard what arrives until the client has finished.
"""

import asyncio
import math
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from uvicorn.protocols.http.flow_control import FlowControl

MAX_DISCARDED = 64 * 2**20
MAX_LINGER = 30.0
SLICE = 64 * 1024


class Transport(FlowControl):
    def __init__(self, inner: asyncio.Transport, unread: Callable[[], float]) -> None:
        """`unread` returns how many more bytes the client is going to send, or `math.inf`."""
        super().__init__(inner)
        self.inner, self.unread = inner, unread
        self.is_tls = inner.get_extra_info("sslcontext") is not None
        self.abort = inner.abort
        self._loop = asyncio.get_running_loop()
        self._head = b""
        self.input_full = self.lingering = False
        self.linger_start = self.last_discard = -math.inf
        self._bytes_to_come = 0.0
        self.discarded = 0

    def write(self, data: bytes) -> None:
        if self._head:
            if len(data) <= SLICE:
                data, self._head = self._head + data, b""
            else:
                self.flush()
        if not (self.lingering or self.inner.is_closing()):
            self.inner.write(data)

    def write_soon(self, head: bytes) -> None:
        """Send a response's head with its body, which saves a system call and a packet. If the
        body is not ready, the head waits only until the next turn of the event loop."""
        self._head += head
        self._loop.call_soon(self.flush)

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def unsent(self) -> int:
        return len(self._head) + self.inner.get_write_buffer_size()

    def resume_reading(self) -> None:
        if self.read_paused and not self.input_full:
            super().resume_reading()

    def is_closing(self) -> bool:
        return self.lingering or self.inner.is_closing()

    def close(self) -> None:
        if self.is_closing():
            return
        self.flush()
        self._bytes_to_come = self.unread()
        if not self._bytes_to_come:
            self.inner.close()
            return
        self.lingering, self.input_full = True, False
        self.linger_start = self.last_discard = self._loop.time()
        if self.inner.can_write_eof():  # TLS cannot.
            with suppress(OSError):
                self.inner.write_eof()
        self.resume_reading()

    def reset(self) -> None:
        if not self.inner.is_closing() and (sock := self.inner.get_extra_info("socket")):
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.inner.abort()

    def discard(self, size: int) -> None:
        """Count bytes that nobody will read, whether or not the connection is closing."""
        self.last_discard = self._loop.time()
        self._bytes_to_come -= size
        self.discarded += size
        if self.lingering and self._bytes_to_come <= 0:
            self.inner.close()
        elif self.discarded > MAX_DISCARDED:
            self.inner.abort()  # TLS would keep reading after `close`.
