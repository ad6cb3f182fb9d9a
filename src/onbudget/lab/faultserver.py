"""Choose the outcome of each attempt of a run of calls, and serve those outcomes.

A call carries its name and its outcomes in a header, so the server can test any HTTP client. A
request without that header gets the number of attempts that have arrived for each name.
"""

import asyncio
import json
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import httptools

from onbudget.lab.load import LOOPBACK, HttpConnection
from onbudget.middleware.asgi import App, Receive, Scope, Send
from onbudget.planner.scenario import Fault, Scenario, SimulatedAttempt

HEADER = "Drill-Call"

AttemptOutcomes: TypeAlias = list[SimulatedAttempt]
"""What happens to each attempt of one call."""
Calls: TypeAlias = list[AttemptOutcomes]


def stratify(scenario: Scenario, count: int, attempts: int, rng: random.Random) -> Calls:
    """Give a scenario's faults to `count` calls by stratified sampling.

    With independent draws, a fault of 10% hits 84 of 1,000 calls in one run and 117 in the next.
    Here it hits 100 of them, and 10 of those again on their second attempt. Each call still has the
    scenario's probabilities, but the totals of the run hardly depend on chance.
    """
    calls: Calls = [[] for _ in range(count)]
    rest = calls
    for number, request in enumerate(scenario.requests):
        shares = sum(later.share for later in scenario.requests[number:])
        taken, rest = _split(rest, request.share / shares if shares else 1, rng)
        # The calls in a stratum have had the same faults. Each fault hits its share of each one.
        strata: list[tuple[tuple[Fault, ...], Calls]] = [((), taken)]
        for _ in range(attempts):
            for fault in scenario.faults:
                before, strata, certain = strata, [], replace(fault, rate=1)
                for faults, stratum in before:
                    hit, spared = _split(stratum, fault.rate, rng)
                    strata += [((*faults, certain), hit)] if hit else []
                    strata += [(faults, spared)] if spared else []
            for faults, stratum in strata:
                for outcomes in stratum:
                    outcomes.append(Scenario((request,), faults).draw_attempt(request, rng))
            strata = [((), stratum) for _, stratum in strata]
    rng.shuffle(calls)
    return calls


def _split(calls: Calls, share: float, rng: random.Random) -> tuple[Calls, Calls]:
    """Round at random, so that a share of less than one call is still right on average."""
    count = math.floor(len(calls) * share + rng.random())
    return calls[:count], calls[count:]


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


class _Connection(HttpConnection):
    """An ASGI app could not reset a connection, and would use more CPU."""

    parser_type = httptools.HttpRequestParser
    _attempts = AttemptCounter()  # All connections share it.
    _timer: asyncio.TimerHandle | None = None

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def on_message_complete(self) -> None:
        if (call := self.headers.get(HEADER.lower().encode())) is None:
            self._answer(200, json.dumps(self._attempts).encode())
            return
        seconds, error, status = self._attempts.next_outcome(*json.loads(call))
        end = self.transport.abort if error else lambda: self._answer(status)
        self._timer = asyncio.get_running_loop().call_later(seconds, end)

    def _answer(self, status: int, body: bytes = b"") -> None:
        head = b"HTTP/1.1 %d \r\ncontent-length: %d\r\n\r\n" % (status, len(body))
        self.transport.write(head + body)


async def _serve() -> None:
    server = await asyncio.get_running_loop().create_server(_Connection, LOOPBACK, 0, backlog=4096)
    print(f"Serving faults on http://{LOOPBACK}:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())
