"""A minimal HTTP/1.1 client for loopback. It is fast enough to overload a server from one core."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple, Self, cast

import httptools

LOOPBACK = "127.0.0.1"


class Reply(NamedTuple):
    """The names of `headers` are in lower case."""

    status: int
    headers: dict[bytes, bytes]
    body: bytes


class RawClient:
    """Sends each request once, and closes its connection if there is no answer within `timeout`.
    It opens as many connections as there are requests in flight."""

    def __init__(self, port: int, *, timeout: float, keep_alive: bool = True) -> None:
        self._port, self._timeout, self._keep_alive = port, timeout, keep_alive
        self._idle: list[_Connection] = []

    async def send(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """Raises `TimeoutError`, or another `OSError` if the connection fails."""
        lines = [f"{method} {path} HTTP/1.1", f"Host: {LOOPBACK}", f"Content-Length: {len(body)}"]
        lines += [f"{name}: {value}" for name, value in (headers or {}).items()]
        lines += [] if self._keep_alive else ["Connection: close"]
        while self._idle and self._idle[-1].transport.is_closing():
            self._idle.pop()
        async with asyncio.timeout(self._timeout):
            connection = self._idle.pop() if self._idle else await self._connect()
            try:
                reply = await connection.request("\r\n".join([*lines, "", ""]).encode() + body)
            except BaseException:
                connection.transport.abort()
                raise
        if self._keep_alive:
            self._idle.append(connection)
        else:
            connection.transport.close()
        return reply

    async def open(self, connections: int) -> None:
        """Open connections before the load starts."""
        self._idle += [await self._connect() for _ in range(connections)]

    async def _connect(self) -> "_Connection":
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(_Connection, LOOPBACK, self._port))[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._idle:
            self._idle.pop().transport.abort()


class _Connection(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    _reply: asyncio.Future[Reply] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)

    def request(self, request: bytes) -> asyncio.Future[Reply]:
        self._reply = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(ConnectionResetError("the connection closed with no answer"))

    def on_message_begin(self) -> None:
        self._headers: dict[bytes, bytes] = {}
        self._body = b""

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(Reply(self._parser.get_status_code(), self._headers, self._body))
        if not self._parser.should_keep_alive():
            self.transport.close()
