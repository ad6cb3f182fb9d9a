"""A server that gives each attempt the outcome that was chosen for it.

A call carries its name and its outcomes in a header, so this can test any HTTP client. A request
without that header gets the number of attempts that have arrived for each name.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from typing import cast

import httptools

from onbudget.lab.raw_client import LOOPBACK
from onbudget.middleware.asgi import App, Receive, Scope, Send
from onbudget.planner.scenario import SimulatedAttempt

HEADER = "Drill-Call"


def headers_for(name: object, outcomes: Sequence[SimulatedAttempt]) -> dict[str, str]:
    """The headers for every attempt of one call."""
    return {HEADER: json.dumps([str(name), outcomes])}


class AttemptCounter(Counter[str]):
    def next_outcome(self, name: str, outcomes: list[tuple[float, bool, int]]) -> SimulatedAttempt:
        """Count an attempt. If there are more attempts than outcomes, the last one repeats."""
        self[name] += 1
        return SimulatedAttempt(*outcomes[min(self[name], len(outcomes)) - 1])


async def apply_outcome(
    outcome: SimulatedAttempt, app: App, scope: Scope, receive: Receive, send: Send
) -> None:
    """Apply an outcome in front of an ASGI app. After an `error`, the response is unfinished."""
    await asyncio.sleep(outcome.seconds)
    if outcome.status == 200 and not outcome.error:
        return await app(scope, receive, send)
    await send({"type": "http.response.start", "status": outcome.status, "headers": []})
    if not outcome.error:
        await send({"type": "http.response.body"})
    return None


class _Connection(asyncio.Protocol):
    """An ASGI app could not reset a connection, and would use more CPU."""

    def __init__(self, attempts: AttemptCounter) -> None:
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
        seconds, error, status = self._attempts.next_outcome(*json.loads(call))
        end = self._transport.abort if error else lambda: self._answer(status)
        self._timer = asyncio.get_running_loop().call_later(seconds, end)

    def _answer(self, status: int, body: bytes = b"") -> None:
        head = b"HTTP/1.1 %d \r\ncontent-length: %d\r\n\r\n" % (status, len(body))
        self._transport.write(head + body)


async def _serve() -> None:
    attempts = AttemptCounter()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(attempts), LOOPBACK, 0, backlog=4096)
    print(f"Serving faults on http://{LOOPBACK}:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())
