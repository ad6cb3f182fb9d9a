"""Move a session's bytes over a socket: for many tasks at once, or for one thread."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpcore2

from onbudget.client.httpx.http2.session import READ_SIZE, Session, Stream
from onbudget.client.httpx.sockets import timeout_of

_BROKEN = (httpcore2.NetworkError, httpcore2.RemoteProtocolError)


class AsyncConnection(Session):
    """It reads and writes in its own tasks, so cancelling a request never loses a frame."""

    def __init__(self, network: httpcore2.AsyncNetworkStream, negotiated: asyncio.Event) -> None:
        """`negotiated` is set once the server's settings have arrived, or never will."""
        super().__init__()
        self._network, self._negotiated = network, negotiated
        self._reading = self._spawn(self._read())
        self._writing = self._spawn(self._write())

    async def handle_async_request(self, request: httpcore2.Request) -> httpcore2.Response:
        stream = self.open(request)
        body = _AsyncBody(self, stream)
        try:
            self.flush()
            if stream.sending:
                await self._upload(stream)
            await _until(stream.has_head, stream, "read")
        except BaseException:
            await body.aclose()
            raise
        return stream.response(body, self._network)

    async def _upload(self, stream: Stream) -> None:
        timeout = timeout_of(stream.request, "write")
        stream.body_begun = True
        async for chunk in stream.request.stream:
            rest = memoryview(chunk)
            while rest:
                # The window is checked last, because other streams use it up too.
                if not (await asyncio.wait([self._writing], timeout=timeout))[0]:
                    raise httpcore2.WriteTimeout("timed out")
                await _until(lambda: self.can_send(stream), stream, "write")
                rest = self.send(stream, rest)
                self.flush()
            if not stream.sending:
                break
        self.end_request(stream)
        self.flush()

    def flush(self) -> None:
        if self._writing.done() and not self._reading.done():
            self._writing = self._spawn(self._write())

    async def aclose(self) -> None:
        self._writing.cancel()
        self._reading.cancel()
        await self._shut()

    async def _shut(self) -> None:
        self.fail()
        self._negotiated.set()
        await self._network.aclose()

    def abandon(self) -> None:
        """Stop the reading task, which keeps the socket open. Any thread may call this."""
        with suppress(RuntimeError):  # The loop has closed.
            self._reading.get_loop().call_soon_threadsafe(self._reading.cancel)

    async def _write(self) -> None:
        try:
            while data := self._h2.data_to_send():
                await self._network.write(data)
        except httpcore2.NetworkError:
            # The reader finds out too, after any answers that the server sent before it closed.
            self.available = False

    async def _read(self) -> None:
        try:
            while True:
                self.receive(await self._network.read(READ_SIZE))
                if self.max_streams is not None:
                    self._negotiated.set()
                self.flush()
        except _BROKEN as error:
            self.fail(error)
        finally:
            await self._shut()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return asyncio.create_task(work, context=contextvars.Context())


async def _until(ready: Callable[[], bool], stream: Stream, step: str) -> None:
    if ready():
        return
    try:
        async with asyncio.timeout(timeout_of(stream.request, step)):
            while not ready():
                stream.changed.clear()
                await stream.changed.wait()
    except TimeoutError:
        late = httpcore2.ReadTimeout if step == "read" else httpcore2.WriteTimeout
        raise late("timed out") from None


@dataclass
class _AsyncBody:
    _connection: AsyncConnection
    _stream: Stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        stream = self._stream
        while stream.chunks or not stream.ended:
            await _until(stream.has_data, stream, "read")
            if stream.chunks:
                chunk = self._connection.read(stream)
                self._connection.flush()
                yield chunk

    async def aclose(self) -> None:
        self._connection.close_stream(self._stream)
        self._connection.flush()


class SyncConnection(Session):
    """It carries one request at a time, whose thread does the reading and the writing."""

    def __init__(self, network: httpcore2.NetworkStream) -> None:
        super().__init__()
        self._network = network

    def handle_request(self, request: httpcore2.Request) -> httpcore2.Response:
        if self._h2.highest_outbound_stream_id:  # It has been used before.
            self._catch_up()
        stream = self.open(request)
        if stream.sending:
            self._upload(stream)
        self.until(stream.has_head, stream, "read")
        return stream.response(_SyncBody(self, stream), self._network)

    def _catch_up(self) -> None:
        """Read what the server sent while the connection was idle, such as a GOAWAY."""
        try:
            with suppress(httpcore2.ReadTimeout):  # The bytes were only for TLS.
                while self._network.get_extra_info("is_readable"):
                    self.receive(self._network.read(READ_SIZE, 0.001))
        except _BROKEN as error:
            self.fail(error)

    def _upload(self, stream: Stream) -> None:
        stream.body_begun = True
        for chunk in stream.request.stream:
            rest = memoryview(chunk)
            while rest:
                self.until(lambda: self.can_send(stream), stream, "write")
                rest = self.send(stream, rest)
                if not self._flush(stream):
                    return
            if not stream.sending:
                break
        self.end_request(stream)

    def until(self, ready: Callable[[], bool], stream: Stream, step: str) -> None:
        while not ready():
            self._flush(stream)
            try:
                self.receive(self._network.read(READ_SIZE, timeout_of(stream.request, step)))
            except _BROKEN as error:
                self.fail(error)

    def _flush(self, stream: Stream) -> bool:
        try:
            self._network.write(self._h2.data_to_send(), timeout_of(stream.request, "write"))
        except httpcore2.WriteError:  # The server may have said why before it closed.
            self.available = False
            return False
        return True

    def close(self) -> None:
        self.fail()
        self._network.close()


@dataclass
class _SyncBody:
    _connection: SyncConnection
    _stream: Stream

    def __iter__(self) -> Iterator[bytes]:
        stream = self._stream
        while stream.chunks or not stream.ended:
            self._connection.until(stream.has_data, stream, "read")
            if stream.chunks:
                yield self._connection.read(stream)

    def close(self) -> None:
        self._connection.close_stream(self._stream)
