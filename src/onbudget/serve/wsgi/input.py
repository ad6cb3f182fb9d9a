"""A request's body, read on the event loop and then given to a WSGI thread as `wsgi.input`."""

import asyncio
import io
from typing import Any

from onbudget.middleware.asgi import Receive
from onbudget.serve.wsgi.buffers import Buffer, Buffers


class CallerGone(ConnectionAbortedError):
    """The caller has left."""


class Input(io.RawIOBase):
    def __init__(self, receive: Receive, buffers: Buffers) -> None:
        self._receive, self._loop = receive, asyncio.get_running_loop()
        self._buffer = Buffer(buffers)
        self._chunk = memoryview(b"")
        """What the thread is reading from. After it come `_buffer`, `_overflow` and the socket."""
        self._overflow = b""
        self._abandoned = False
        self.size = 0
        """How much has arrived."""
        self.arrived = False
        self.reads = 0

    async def read_ahead(self) -> None:
        """Take in the whole body, unless there is no room for it.

        Raises `CallerGone`, or another `OSError` if the disk fails.
        """
        while not self.arrived:
            chunk = await self._from_caller()
            if self.arrived and len(chunk) == self.size:  # Most bodies come in one piece.
                self._chunk = memoryview(chunk)
            elif self._buffer.reserve(len(chunk)):
                await self._buffer.append(chunk)
            else:
                self._overflow = chunk
                return

    def abandon(self) -> None:
        """Free the body. A later read fails, so that the app cannot take a part for the whole."""
        self._abandoned = True
        self._buffer.close()

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self.reads += 1
        while not self._chunk:
            if self.arrived and self._buffer.drained and not (self._overflow or self._abandoned):
                return 0
            waiting = asyncio.run_coroutine_threadsafe(self._next_chunk(), self._loop)
            self._chunk = memoryview(waiting.result())
        size = min(len(target), len(self._chunk))
        target[:size], self._chunk = self._chunk[:size], self._chunk[size:]
        return size

    async def _next_chunk(self) -> bytes:
        if self._abandoned:
            raise CallerGone
        if not self._buffer.drained:
            return await self._buffer.take()
        chunk, self._overflow = self._overflow, b""
        return chunk or await self._from_caller()

    async def _from_caller(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise CallerGone
        chunk: bytes = message.get("body", b"")
        self.size += len(chunk)
        self.arrived = not message.get("more_body")
        return chunk
