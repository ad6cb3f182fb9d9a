"""A dependency that gives each attempt the fate that its call's hand holds for it.

A call carries its name and its hand in a header, so any HTTP client can be put to the test.
A request without that header gets the number of attempts that have arrived for each name.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from typing import cast

import httptools

from onbudget.lab.raw_client import LOOPBACK
from onbudget.planner.scenario import SimulatedAttempt

HEADER = "Drill-Call"


def announce(name: object, hand: Sequence[SimulatedAttempt]) -> dict[str, str]:
    """The headers for every attempt of one call."""
    return {HEADER: json.dumps([str(name), hand])}


class Attempts(Counter[str]):
    def fate(self, name: str, hand: Sequence[tuple[float, bool, int]]) -> SimulatedAttempt:
        """Count an attempt. One beyond the hand meets the same as the last."""
        self[name] += 1
        return SimulatedAttempt(*hand[min(self[name], len(hand)) - 1])


class _Connection(asyncio.Protocol):
    """Not an ASGI app, which could neither break a connection nor be this cheap."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._parser = httptools.HttpRequestParser(self)
        self._call: bytes | None = None
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == HEADER.lower().encode():
            self._call = value

    def on_message_complete(self) -> None:
        call, self._call = self._call, None
        if call is None:
            self._answer(200, json.dumps(self._attempts).encode())
            return
        fate = self._attempts.fate(*json.loads(call))
        self._timer = asyncio.get_running_loop().call_later(
            fate.seconds, self._transport.abort if fate.error else lambda: self._answer(fate.status)
        )

    def _answer(self, status: int, body: bytes = b"") -> None:
        head = b"HTTP/1.1 %d \r\ncontent-length: %d\r\n\r\n" % (status, len(body))
        self._transport.write(head + body)


async def _serve() -> None:
    attempts = Attempts()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(attempts), LOOPBACK, 0, backlog=4096)
    print(f"Serving faults on http://{LOOPBACK}:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())
