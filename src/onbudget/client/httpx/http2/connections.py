"""Move a session's bytes over a socket: for many tasks at once, or for one thread."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpcore2

from onbudget.client.httpx.http2.session import READ_SIZE, Session, Stream
from onbudget.client.httpx.negotiation import timeout_of

_BROKEN = (httpcore2.NetworkError, httpcore2.RemoteProtocolError)


class AsyncConnection:
    """It reads and writes in its own tasks, so cancelling a request never loses a frame."""

    def __init__(self, network: httpcore2.AsyncNetworkStream, negotiated: asyncio.Event) -> None:
        """`settled` is set once the server's settings have arrived, or never will."""
        self.session = Session()
        self._network, self._negotiated = network, negotiated
        self._reading = self._spawn(self._read())
        self._writing = self._spawn(self._write())

    async def handle_async_request(self, request: httpcore2.Request) -> httpcore2.Response:
        changed = asyncio.Event()
        stream = self.session.open(request, changed.set)
        try:
            self.flush()
            if stream.sending:
                await self._upload(request, stream, changed)
            await _until(
                stream.has_head, changed, timeout_of(request, "read"), httpcore2.ReadTimeout
            )
        except BaseException:
            self.close_stream(stream)
            raise
        return stream.response(_AsyncBody(self, request, stream, changed), self._network)

    async def _upload(self, request: Any, stream: Stream, changed: asyncio.Event) -> None:
        session, timeout = self.session, timeout_of(request, "write")
        stream.body_begun = True
        async for chunk in request.stream:
            rest = memoryview(chunk)
            while rest:
                # The window is checked last, because other streams use it up too.
                if not (await asyncio.wait([self._writing], timeout=timeout))[0]:
                    raise httpcore2.WriteTimeout("timed out")
                await _until(
                    lambda: session.can_send(stream), changed, timeout, httpcore2.WriteTimeout
                )
                rest = session.send(stream, rest)
                self.flush()
            if not stream.sending:
                break
        session.end_request(stream)
        self.flush()

    def close_stream(self, stream: Stream) -> None:
        self.session.close(stream)
        self.flush()

    def flush(self) -> None:
        if self._writing.done() and not self._reading.done():
            self._writing = self._spawn(self._write())

    async def aclose(self) -> None:
        self.session.fail(httpcore2.ReadError("The connection was closed."))
        self._negotiated.set()
        self._writing.cancel()
        self._reading.cancel()
        await self._network.aclose()

    def abandon(self) -> None:
        """Stop the reading task, which keeps the socket open. Any thread may call this."""
        with suppress(RuntimeError):  # The loop has closed.
            self._reading.get_loop().call_soon_threadsafe(self._reading.cancel)

    async def _write(self) -> None:
        try:
            while data := self.session.outgoing():
                await self._network.write(data)
        except httpcore2.NetworkError:
            # The reader finds out too, after any answers that the server sent before it closed.
            self.session.available = False

    async def _read(self) -> None:
        session = self.session
        try:
            while True:
                session.receive(await self._network.read(READ_SIZE))
                if session.max_streams is not None:
                    self._negotiated.set()
                self.flush()
        except _BROKEN as error:
            session.fail(error)
        finally:
            session.fail(httpcore2.ReadError("The connection was closed."))
            self._negotiated.set()
            await self._network.aclose()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return asyncio.create_task(work, context=contextvars.Context())


async def _until(
    ready: Callable[[], bool], changed: asyncio.Event, timeout: float | None, late: type[Exception]
) -> None:
    if ready():
        return
    try:
        async with asyncio.timeout(timeout):
            while not ready():
                changed.clear()
                await changed.wait()
    except TimeoutError:
        raise late("timed out") from None


@dataclass
class _AsyncBody:
    _connection: AsyncConnection
    _request: httpcore2.Request
    _stream: Stream
    _changed: asyncio.Event

    async def __aiter__(self) -> AsyncIterator[bytes]:
        stream = self._stream
        while stream.chunks or not stream.ended:
            timeout = timeout_of(self._request, "read")
            await _until(stream.has_data, self._changed, timeout, httpcore2.ReadTimeout)
            if stream.chunks:
                chunk = self._connection.session.read(stream)
                self._connection.flush()
                yield chunk

    async def aclose(self) -> None:
        self._connection.close_stream(self._stream)


class SyncConnection:
    """It carries one request at a time, whose thread does the reading and the writing."""

    def __init__(self, network: httpcore2.NetworkStream) -> None:
        self.session = Session()
        self._network = network
        self._used = False

    def handle_request(self, request: httpcore2.Request) -> httpcore2.Response:
        if self._used:
            self._catch_up()
        self._used = True
        stream = self.session.open(request, lambda: None)
        if stream.sending:
            self._upload(request, stream)
        self.until(stream.has_head, request, "read")
        return stream.response(_SyncBody(self, request, stream), self._network)

    def _catch_up(self) -> None:
        """Read what the server sent while the connection was idle, such as a GOAWAY."""
        try:
            while self._network.get_extra_info("is_readable"):
                with suppress(httpcore2.ReadTimeout):  # The bytes were only for TLS.
                    self.session.receive(self._network.read(READ_SIZE, 0.001))
                    continue
                return
        except _BROKEN as error:
            self.session.fail(error)

    def _upload(self, request: Any, stream: Stream) -> None:
        session = self.session
        stream.body_begun = True
        for chunk in request.stream:
            rest = memoryview(chunk)
            while rest:
                self.until(lambda: session.can_send(stream), request, "write")
                rest = session.send(stream, rest)
                if not self._flush(request):
                    return
            if not stream.sending:
                break
        session.end_request(stream)

    def until(self, ready: Callable[[], bool], request: httpcore2.Request, step: str) -> None:
        while not ready():
            self._flush(request)
            try:
                self.session.receive(self._network.read(READ_SIZE, timeout_of(request, step)))
            except _BROKEN as error:
                self.session.fail(error)

    def _flush(self, request: httpcore2.Request) -> bool:
        try:
            self._network.write(self.session.outgoing(), timeout_of(request, "write"))
        except httpcore2.WriteError:  # The server may have said why before it closed.
            self.session.available = False
            return False
        return True

    def close(self) -> None:
        self.session.fail(httpcore2.ReadError("The connection was closed."))
        self._network.close()


@dataclass
class _SyncBody:
    _connection: SyncConnection
    _request: httpcore2.Request
    _stream: Stream

    def __iter__(self) -> Iterator[bytes]:
        stream = self._stream
        while stream.chunks or not stream.ended:
            self._connection.until(stream.has_data, self._request, "read")
            if stream.chunks:
                yield self._connection.session.read(stream)

    def close(self) -> None:
        self._connection.session.close(self._stream)
