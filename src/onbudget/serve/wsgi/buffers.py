"""Buffers for bodies, so that a WSGI thread does not have to wait for a slow client."""

import asyncio
import io
import shutil
import tempfile
from typing import Any

from onbudget.middleware.asgi import Receive
from onbudget.middleware.idempotency.spool import Spool, Spools

MAX_BODY = 64 * 2**20
MEMORY = 32 * 2**20
DISK = 2**30


class BufferPool:
    """The memory and disk space that the requests of one worker share."""

    def __init__(self) -> None:
        self.spools = Spools(MEMORY)
        try:
            disk = min(DISK, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        except OSError:  # No folder can be written to.
            disk = 0
        self.free = MEMORY + disk


class Buffer(Spool):
    """One body. Call `reserve` before each `append`. Only `close` frees the space."""

    def __init__(self, buffers: BufferPool) -> None:
        super().__init__(buffers.spools)
        self._buffers, self._reserved = buffers, 0

    def reserve(self, size: int) -> bool:
        if size > min(self._buffers.free, MAX_BODY - self._reserved):
            return False
        self._buffers.free -= size
        self._reserved += size
        return True

    def close(self) -> None:
        self._buffers.free += self._reserved
        self._reserved = 0
        super().close()


class ClientDisconnected(ConnectionAbortedError):
    """The client has closed the connection."""


class Input(io.RawIOBase):
    """A request's body, read on the event loop and then given to a thread as `wsgi.input`."""

    def __init__(self, receive: Receive, buffers: BufferPool) -> None:
        self._receive, self._loop = receive, asyncio.get_running_loop()
        self._buffer = Buffer(buffers)
        # The thread reads `_chunk`, then `_buffer`, then `_overflow`, and then the socket.
        self._chunk = memoryview(b"")
        self._overflow = b""
        self._discarded = False
        self.size = self.reads = 0
        self.arrived = False

    async def read_ahead(self) -> None:
        """Buffer the whole body if it fits. Raises `ClientDisconnected`, or a disk's `OSError`."""
        while not self.arrived:
            chunk = await self._from_client()
            if self.arrived and len(chunk) == self.size:  # Most bodies come in one piece.
                self._chunk = memoryview(chunk)
            elif self._buffer.reserve(len(chunk)):
                await self._buffer.append(chunk)
            else:
                self._overflow = chunk
                return

    def discard(self) -> None:
        """Free the body. A later read fails, so the app cannot mistake a part for the whole."""
        self._discarded = True
        self._buffer.close()

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self.reads += 1
        while not self._chunk:
            if self.arrived and self._buffer.drained and not (self._overflow or self._discarded):
                return 0
            waiting = asyncio.run_coroutine_threadsafe(self._next_chunk(), self._loop)
            self._chunk = memoryview(waiting.result())
        size = min(len(target), len(self._chunk))
        target[:size], self._chunk = self._chunk[:size], self._chunk[size:]
        return size

    async def _next_chunk(self) -> bytes:
        if self._discarded:
            raise ClientDisconnected
        if not self._buffer.drained:
            return await self._buffer.take()
        chunk, self._overflow = self._overflow, b""
        return chunk or await self._from_client()

    async def _from_client(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnected
        chunk: bytes = message.get("body", b"")
        self.size += len(chunk)
        self.arrived = not message.get("more_body")
        return chunk
