"""Move a session's bytes over a socket: for many tasks at once, or for one thread."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any

import httpcore2

from onbudget.client.httpx.http2.session import READ_SIZE, Session, Stream

_BROKEN = (httpcore2.NetworkError, httpcore2.RemoteProtocolError)


def _timeout(request: httpcore2.Request, step: str) -> float | None:
    timeout: float | None = request.extensions.get("timeout", {}).get(step)
    return timeout


class AsyncConnection:
    """Tasks of its own read and write, so a request that is cancelled never loses a frame."""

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
            await _until(stream.has_head, changed, _timeout(request, "read"), httpcore2.ReadTimeout)
        except BaseException:
            self.close_stream(stream)
            raise
        return stream.response(_AsyncBody(self, request, stream, changed), self._network)

    async def _upload(self, request: Any, stream: Stream, changed: asyncio.Event) -> None:
        session, timeout = self.session, _timeout(request, "write")
        stream.body_begun = True
        async for chunk in request.stream:
            rest = memoryview(chunk)
            while rest:
                # Checked last, since other streams use up the same window.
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
        """For the garbage collector, in any thread. The reading task keeps the socket alive."""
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


class _AsyncBody:
    def __init__(
        self,
        connection: AsyncConnection,
        request: httpcore2.Request,
        stream: Stream,
        changed: asyncio.Event,
    ) -> None:
        self._connection, self._request = connection, request
        self._stream, self._changed = stream, changed

    async def __aiter__(self) -> AsyncIterator[bytes]:
        stream = self._stream
        while stream.chunks or not stream.ended:
            timeout = _timeout(self._request, "read")
            await _until(stream.has_data, self._changed, timeout, httpcore2.ReadTimeout)
            if stream.chunks:
                chunk = self._connection.session.read(stream)
                self._connection.flush()
                yield chunk

    async def aclose(self) -> None:
        self._connection.close_stream(self._stream)


class BlockingConnection:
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
        return stream.response(_BlockingBody(self, request, stream), self._network)

    def _catch_up(self) -> None:
        """Take in what the server sent while the connection was idle, such as that it closed."""
        try:
            while self._network.get_extra_info("is_readable"):
                with suppress(httpcore2.ReadTimeout):  # It was for TLS alone.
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
                self.session.receive(self._network.read(READ_SIZE, _timeout(request, step)))
            except _BROKEN as error:
                self.session.fail(error)

    def _flush(self, request: httpcore2.Request) -> bool:
        try:
            self._network.write(self.session.outgoing(), _timeout(request, "write"))
        except httpcore2.WriteError:  # The server may have said why before it closed.
            self.session.available = False
            return False
        return True

    def close(self) -> None:
        self.session.fail(httpcore2.ReadError("The connection was closed."))
        self._network.close()


class _BlockingBody:
    def __init__(
        self, connection: BlockingConnection, request: httpcore2.Request, stream: Stream
    ) -> None:
        self._connection, self._request, self._stream = connection, request, stream

    def __iter__(self) -> Iterator[bytes]:
        stream = self._stream
        while stream.chunks or not stream.ended:
            self._connection.until(stream.has_data, self._request, "read")
            if stream.chunks:
                yield self._connection.session.read(stream)

    def close(self) -> None:
        self._connection.session.close(self._stream)
