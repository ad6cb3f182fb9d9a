"""The shedding layer: refuse with 503, before any work is done, what could not be done in time."""

import contextvars
import math
from collections import Counter
from collections.abc import Awaitable
from functools import partial

from onbudget.config.settings import RequestSettings
from onbudget.deadlines.timers import Timers
from onbudget.middleware.asgi import Receive, Scope, Send
from onbudget.middleware.budget.budget import OnAnswer
from onbudget.middleware.budget.layer import BudgetLayer
from onbudget.middleware.budget.state import BudgetState
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.problems import send_problem
from onbudget.middleware.shedding.loop_lag import LoopLagLimiter
from onbudget.middleware.shedding.partitions import Partition, Partitions

COST_THRESHOLD = 0.005
"""A partition whose requests take less than this cannot be using more CPU than that on each."""
SHEDDABLE_PAUSE = 0.5
"""Sheddable routes are refused for this long after a normal route was shed."""
_DETAILS = {
    "max_concurrency": "Too many requests are in progress.",
    "overloaded": "The server is overloaded.",
}


class SheddingLayer:
    def __init__(self, budgets: BudgetLayer, settings: RequestSettings) -> None:
        self._run, self._settings = budgets.__call__, settings
        self._partitions = Partitions()
        self._loop_lag = LoopLagLimiter(0.0)
        self._ticking_on: Timers | None = None
        self._last_arrival = self._last_shed = -math.inf
        self._running = 0
        """For `max_concurrency`. Unlike `in_flight`, it includes requests that are streaming."""
        self._running_on: Counter[str | None] = Counter()

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        context: RequestContext = scope[CONTEXT]
        name, route = context.route.name, context.route.settings
        cap, route_cap = self._settings.max_concurrency, route.max_concurrency
        capped = cap or route_cap
        if capped and (self._running == cap or self._running_on[name] == route_cap):
            return self._refuse(scope, receive, send, "max_concurrency")
        on_answer: OnAnswer | None = None
        if self._settings.shedding and route.priority != "critical":
            partitions, path = self._partitions, scope["method"] + scope["path"][:200]
            partition = partitions.listed[name] if name else partitions.find(path)
            if not self._admits(partition, route.priority, context):
                return self._refuse(scope, receive, send, "overloaded")
            partition.in_flight += 1
            unknown_path = path if partition is partitions.unknown else None
            on_answer = partial(self._on_answer, partition, unknown_path)
        running = self._run(scope, receive, send, on_answer)
        return self._counted(name, running) if capped else running

    async def _counted(self, route: str | None, running: Awaitable[None]) -> None:
        self._running += 1
        self._running_on[route] += 1
        try:
            await running
        finally:
            self._running -= 1
            self._running_on[route] -= 1

    def _refuse(self, scope: Scope, receive: Receive, send: Send, reason: str) -> Awaitable[None]:
        context: RequestContext = scope[CONTEXT]
        if context.cors.is_free_preflight(scope, context.route.name):
            return self._run(scope, receive, send)
        return send_problem(scope, send, 503, reason, _DETAILS[reason])

    def _admits(self, partition: Partition, priority: str, context: RequestContext) -> bool:
        now = self._last_arrival = context.arrived
        if self._ticking_on is not context.timers:
            self._ticking_on, self._loop_lag = context.timers, LoopLagLimiter(now)
            self._tick(context.timers)
        if priority == "sheddable" and now - self._last_shed < SHEDDABLE_PAUSE:
            return False
        baseline = partition.baseline
        weight = baseline / COST_THRESHOLD + 0.02 if baseline < COST_THRESHOLD else 1.0
        if partition.admits(now) and self._loop_lag.admits(partition, weight, now):
            return True
        if priority == "normal":
            self._last_shed = now
        return False

    def _tick(self, timers: Timers) -> None:
        now = timers.clock()
        if self._loop_lag.due - self._last_arrival > 1:  # An idle server needs no timer.
            self._ticking_on = None
        elif self._ticking_on is timers:
            self._loop_lag.tick(now)
            delay = self._loop_lag.due - now
            timers.loop.call_later(delay, self._tick, timers, context=contextvars.Context())

    def _on_answer(
        self, partition: Partition, unknown_path: str | None, budget: BudgetState | None
    ) -> None:
        partition.in_flight -= 1
        if budget is None:
            return
        if budget.gave_up_at is not None:
            partition.record_abandoned(budget.gave_up_at - budget.began)
        if budget.status is None or budget.status >= 400:
            return  # An error may be quick because it never reached the pool.
        if unknown_path is None or self._partitions.learn(unknown_path) is partition:
            now = budget.answered_at
            partition.record_latency(now - budget.began, now, now - self._loop_lag.last_idle)
