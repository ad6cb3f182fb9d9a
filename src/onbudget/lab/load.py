"""Open-loop load: calls start when they are due, even if earlier calls have not ended.

A generator that waits for answers slows down with the system that it measures, and so never sees
the queue that real callers would.
"""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple, TypeVar, cast

import httptools

from onbudget.deadlines.timers import clock

T = TypeVar("T")

LOOPBACK = "127.0.0.1"


class CallResult(NamedTuple, Generic[T]):
    due: float  # Seconds from the start of the load.
    late: float  # How long after that it started. It is large if the generator is short of CPU.
    seconds: float  # From when it was due until it ended.
    result: T | Exception


def steady(rate: float, duration: float) -> Iterator[float]:
    """Evenly spaced arrivals."""
    return (number / rate for number in range(round(rate * duration)))


def poisson(rate: float, duration: float, rng: random.Random) -> Iterator[float]:
    """Arrivals of independent callers."""
    due = 0.0
    while (due := due + rng.expovariate(rate)) < duration:
        yield due


async def open_loop(
    call: Callable[[int], Awaitable[T]],
    arrivals: Iterable[float],
    on_end: Callable[[CallResult[T]], object] | None = None,
) -> list[CallResult[T]]:
    """Start `call(0)`, `call(1)` and so on at `arrivals`. The results come in that order."""
    now = clock()
    start = now()
    results: dict[int, CallResult[T]] = {}

    async def timed(number: int, due: float) -> None:
        late = now() - start - due
        try:
            result: T | Exception = await call(number)
        except Exception as error:
            # Its traceback would keep a whole request alive for the rest of the run.
            error.__cause__ = error.__context__ = None
            result = error.with_traceback(None)
        results[number] = CallResult(due, late, now() - start - due, result)
        if on_end is not None:
            on_end(results[number])

    async with asyncio.TaskGroup() as calls:
        for number, due in enumerate(arrivals):
            if (wait := start + due - now()) > 0:
                await asyncio.sleep(wait)
            calls.create_task(timed(number, due))
    return [results[number] for number in range(len(results))]


def percentile(values: Iterable[float], rank: float) -> float:
    """The nearest-rank percentile, as in the planner."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * rank / 100 - 1e-9), 1) - 1]


class Reply(NamedTuple):
    """The names of `headers` are in lower case."""

    status: int
    headers: dict[bytes, bytes]
    body: bytes


class RawClient(AbstractContextManager["RawClient"]):
    """A minimal HTTP/1.1 client for loopback, fast enough to overload a server from one core.
    It sends each request once, and closes its connection if there is no answer within `timeout`.
    It opens as many connections as there are requests in flight."""

    def __init__(self, port: int, *, timeout: float, keep_alive: bool = True) -> None:
        self._port, self._timeout, self._keep_alive = port, timeout, keep_alive
        self._idle: list[_Connection] = []

    async def send(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Raises `TimeoutError`, or another `OSError` if the connection fails."""
        lines = [f"{method} {path} HTTP/1.1", f"Host: {LOOPBACK}", f"Content-Length: {len(body)}"]
        lines += [f"{name}: {value}" for name, value in (headers or {}).items()]
        lines += [] if self._keep_alive else ["Connection: close"]
        while self._idle and self._idle[-1].transport.is_closing():
            self._idle.pop()
        async with asyncio.timeout(self._timeout):
            connection = self._idle.pop() if self._idle else await self._connect()
            connection.reply = asyncio.get_running_loop().create_future()
            connection.transport.write("\r\n".join([*lines, "", ""]).encode() + body)
            try:
                reply = await connection.reply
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

    def __exit__(self, *_: object) -> None:
        while self._idle:
            self._idle.pop().transport.abort()


class HttpConnection(asyncio.Protocol):
    """One end of a connection. The `on_` methods are the parser's callbacks."""

    parser_type: Any

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.parser = self.parser_type(self)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.body = b""

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self.body += body


class _Connection(HttpConnection):
    parser_type = httptools.HttpResponseParser
    reply: asyncio.Future[Reply] | None = None

    def connection_lost(self, error: Exception | None) -> None:
        if self.reply is not None and not self.reply.done():
            self.reply.set_exception(ConnectionResetError("the connection closed with no answer"))

    def on_message_complete(self) -> None:
        if self.reply is not None and not self.reply.done():
            self.reply.set_result(Reply(self.parser.get_status_code(), self.headers, self.body))
        if not self.parser.should_keep_alive():
            self.transport.close()
