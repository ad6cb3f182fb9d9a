"""Inject a scenario's faults into an httpx2 client, or in front of an ASGI app."""

import asyncio
import random
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, TypeAlias
from unittest.mock import patch

import httpx2
from httpx2 import Request, Response

from onbudget.client.current import current_attempt
from onbudget.client.httpx import AsyncClient, Client
from onbudget.errors import ConfigError
from onbudget.http.semantics import KEY_HEADER, KEY_NAME
from onbudget.lab.faultserver import apply_outcome
from onbudget.middleware.asgi import App, Receive, Scope, Send, header
from onbudget.planner.scenario import ScenarioLike, SimulatedAttempt, scenario_of
from onbudget.private_names import require
from onbudget.retries.dependency import Origins

Handler: TypeAlias = Callable[[Request], Any]
Answer: TypeAlias = Handler | httpx2.BaseTransport | httpx2.AsyncBaseTransport | None

_BROKEN = "The scenario broke this connection."


class _Faults:
    """Draws the outcome of each attempt. `attempts` counts those that have arrived."""

    def __init__(self, scenario: ScenarioLike, seed: int | None) -> None:
        self.attempts = 0
        self._rng = random.Random(seed)
        self._scenario = scenario_of(scenario)
        self._kind = lru_cache(maxsize=10_000)(lambda _: self._scenario.draw_request(self._rng))

    def _next_outcome(self, request: Hashable) -> SimulatedAttempt:
        """A call keeps its kind. If the call is not onbudget's, `request` has to identify it."""
        self.attempts += 1
        in_flight = current_attempt.get()
        kind = self._kind(in_flight[0] if in_flight else request)
        return self._scenario.draw_attempt(kind, self._rng)


class FaultyTransport(_Faults, httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """A transport, for a sync or an async client, that behaves as a scenario says.

    Args:
        scenario: A scenario, a table in the shape of its file, or the path of such a file.
        answer: Answers the attempts that get through: a transport, or a function from a request
            to a response. By default each gets an empty 200.
        seed: The same seed gives the same faults. `None` gives different faults each time.
    """

    def __init__(
        self, scenario: ScenarioLike, answer: Answer = None, *, seed: int | None = 0
    ) -> None:
        super().__init__(scenario, seed)
        answer = answer or (lambda request: Response(200))
        self._answer: Any = httpx2.MockTransport(answer) if callable(answer) else answer

    def handle_request(self, request: Request) -> Response:
        outcome, wait = self._draw(request)
        time.sleep(wait)
        return _fault(request, outcome, wait) or self._answer.handle_request(request)

    async def handle_async_request(self, request: Request) -> Response:
        outcome, wait = self._draw(request)
        await asyncio.sleep(wait)
        return _fault(request, outcome, wait) or await self._answer.handle_async_request(request)

    def _draw(self, request: Request) -> tuple[SimulatedAttempt, float]:
        """The outcome, and how long the client waits for it."""
        outcome = self._next_outcome((request.method, request.url, request.headers.get(KEY_HEADER)))
        limit = request.extensions.get("timeout", {}).get("read")
        return outcome, outcome.seconds if limit is None else min(outcome.seconds, limit)

    def close(self) -> None:
        self._answer.close()

    async def aclose(self) -> None:
        await self._answer.aclose()


def _fault(request: Request, outcome: SimulatedAttempt, wait: float) -> Response | None:
    """Raise or return what replaces the answer. It is `None` if the attempt gets through."""
    if wait < outcome.seconds:
        raise httpx2.ReadTimeout("timed out", request=request)
    if outcome.error:
        raise httpx2.ReadError(_BROKEN, request=request)
    return None if outcome.status == 200 else Response(outcome.status)


@contextmanager
def inject(
    client: httpx2.Client | httpx2.AsyncClient,
    scenario: ScenarioLike,
    answer: Answer = None,
    *,
    seed: int | None = 0,
) -> Iterator[FaultyTransport]:
    """Give an existing client a `FaultyTransport` for the length of a block.

    The block has a retry quota and a breaker of its own, so that no test affects the next.
    """
    if not isinstance(client, httpx2.Client | httpx2.AsyncClient):
        raise ConfigError(f"inject() takes a client of onbudget or of httpx2, not {client!r}.")
    require("httpx2", (client, "_transport _mounts"))  # It has no public way to replace these.
    transport = FaultyTransport(scenario, answer, seed=seed)
    with patch.multiple(client, _transport=transport, _mounts={}), ExitStack() as stack:
        if isinstance(client, Client | AsyncClient):
            stack.enter_context(patch.object(client._onbudget, "origins", Origins()))
        yield transport


class FaultyApp(_Faults):
    """An ASGI app behind a scenario's latency and faults, to stand in for a bad dependency."""

    def __init__(self, app: App, scenario: ScenarioLike, *, seed: int | None = 0) -> None:
        super().__init__(scenario, seed)
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = scope["method"], scope["path"], scope["query_string"], header(scope, KEY_NAME)
        outcome = self._next_outcome(request)
        await apply_outcome(outcome, self.app, scope, receive, send)
        if outcome.error:
            # A server closes the connection, because the response has begun. If there is no
            # server, the error itself reaches the client.
            raise httpx2.ReadError(_BROKEN)
        return None
