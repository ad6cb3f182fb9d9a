"""Put a scenario's faults under an httpx2 client, or in front of an ASGI app."""

import asyncio
import random
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeAlias
from unittest.mock import patch

import httpx2

from onbudget.client.current import current_attempt
from onbudget.errors import ConfigError
from onbudget.http.semantics import KEY_HEADER
from onbudget.middleware.asgi import App, Receive, Scope, Send, header
from onbudget.planner.scenario import ScenarioLike, SimulatedAttempt, scenario_of
from onbudget.retries.dependency import Origins

Handler: TypeAlias = Callable[[httpx2.Request], Any]
Answer: TypeAlias = Handler | httpx2.BaseTransport | httpx2.AsyncBaseTransport | None

_BROKEN = "The scenario broke this connection."


class _Faults:
    """`attempts` counts what has arrived."""

    def __init__(self, scenario: ScenarioLike, seed: int | None) -> None:
        self.attempts = 0
        self._rng = random.Random(seed)
        self._scenario = scenario_of(scenario)
        self._kind = lru_cache(maxsize=10_000)(lambda _: self._scenario.draw_request(self._rng))

    def _fate(self, request: Hashable) -> SimulatedAttempt:
        """A call keeps its kind. If it is not onbudget's, only its request can tell it apart."""
        self.attempts += 1
        in_flight = current_attempt.get()
        kind = self._kind(in_flight[0] if in_flight else request)
        return self._scenario.draw_attempt(kind, self._rng)


class FaultyTransport(_Faults, httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """A transport, for a sync or an async client, that behaves as a scenario says.

    Args:
        scenario: A scenario, a table in the shape of its file, or the path of that.
        answer: Answers the attempts that get through: a transport, or a function from a request
            to a response. By default each gets an empty 200.
        seed: The same seed gives the same faults. `None` gives others each time.
    """

    def __init__(
        self, scenario: ScenarioLike, answer: Answer = None, *, seed: int | None = 0
    ) -> None:
        super().__init__(scenario, seed)
        answer = answer or (lambda request: httpx2.Response(200))
        self._answer: Any = httpx2.MockTransport(answer) if callable(answer) else answer

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        seconds, ending = self._meet(request)
        time.sleep(seconds)
        return ending() or self._answer.handle_request(request)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        seconds, ending = self._meet(request)
        await asyncio.sleep(seconds)
        return ending() or await self._answer.handle_async_request(request)

    def _meet(self, request: httpx2.Request) -> tuple[float, Callable[[], httpx2.Response | None]]:
        """How long to wait, and what then takes the place of the answer, if anything."""
        fate = self._fate((request.method, request.url, request.headers.get(KEY_HEADER)))
        limit = request.extensions.get("timeout", {}).get("read")
        wait = fate.seconds if limit is None else min(fate.seconds, limit)

        def ending() -> httpx2.Response | None:
            if wait < fate.seconds:
                raise httpx2.ReadTimeout("timed out", request=request)
            if fate.error:
                raise httpx2.ReadError(_BROKEN, request=request)
            return None if fate.status == 200 else httpx2.Response(fate.status)

        return wait, ending

    def close(self) -> None:
        self._answer.close()

    async def aclose(self) -> None:
        await self._answer.aclose()


@contextmanager
def inject(
    client: httpx2.Client | httpx2.AsyncClient,
    scenario: ScenarioLike,
    answer: Answer = None,
    *,
    seed: int | None = 0,
) -> Iterator[FaultyTransport]:
    """Put a `FaultyTransport` under a client that exists already, for the length of a block.

    The block has a retry quota and a breaker of its own, so that no test affects the next.
    """
    if not isinstance(client, httpx2.Client | httpx2.AsyncClient):
        raise ConfigError(f"inject() takes a client of onbudget or of httpx2, not {client!r}.")
    transport = FaultyTransport(scenario, answer, seed=seed)
    with patch.multiple(client, _transport=transport, _mounts={}):
        if caller := getattr(client, "_onbudget", None):
            with patch.object(caller, "origins", Origins()):
                yield transport
        else:
            yield transport


class FaultyApp(_Faults):
    """An ASGI app behind a scenario's latency and faults, to stand in for a bad dependency."""

    def __init__(self, app: App, scenario: ScenarioLike, *, seed: int | None = 0) -> None:
        super().__init__(scenario, seed)
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        key = header(scope, KEY_HEADER.lower().encode())
        fate = self._fate((scope["method"], scope["path"], scope["query_string"], key))
        await asyncio.sleep(fate.seconds)
        if fate.error:
            # A server hangs up on an error once the response has begun. With no server between,
            # the error itself reaches the client.
            await send({"type": "http.response.start", "status": 200, "headers": []})
            raise httpx2.ReadError(_BROKEN)
        if fate.status == 200:
            return await self.app(scope, receive, send)
        await send({"type": "http.response.start", "status": fate.status, "headers": []})
        return await send({"type": "http.response.body"})
