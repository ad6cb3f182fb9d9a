"""The overload layer: refuse with 503, before any work is done, what could not be done in time."""

import contextvars
import math
from collections.abc import Awaitable
from functools import partial

from onbudget.config.settings import RequestSettings, RouteSettings
from onbudget.deadlines.timers import Timers
from onbudget.middleware.asgi import App, Receive, Scope, Send
from onbudget.middleware.budget.budget import Budget
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.problems import send_problem
from onbudget.middleware.shedding.loop_lag import Backlog
from onbudget.middleware.shedding.partitions import Lane, Lanes

DEAR = 0.005
"""A lane whose requests take less than this cannot be using more CPU than that on each."""
MAKE_WAY_FOR = 0.5
"""Sheddable routes are refused for this long after a normal one had to be."""


class SheddingLayer:
    def __init__(self, app: App, settings: RequestSettings) -> None:
        self._app, self._settings = app, settings
        self._lanes = Lanes()
        self._backlog = Backlog(0.0)
        self._running = 0
        self._ticking_on: Timers | None = None
        self._last_arrival = self._last_shed = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[CONTEXT]
        path = scope["method"] + scope["path"][:200]
        lane, route = self._lanes.find(path, context.route), context.route.settings
        at_cap = self._running == self._settings.max_concurrency
        if at_cap or lane.running == route.max_concurrency:
            detail = "Too many requests are in progress."
            await self._refuse(scope, receive, send, "max_concurrency", detail)
            return
        if self._settings.shedding and route.priority != "critical":
            if not self._admits(lane, route, context):
                await self._refuse(scope, receive, send, "overloaded", "The server is overloaded.")
                return
            lane.in_flight += 1
            context.on_answer = partial(
                self._account, lane, path if lane is self._lanes.strangers else None
            )
        self._running += 1
        lane.running += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._running -= 1
            lane.running -= 1
            if context.on_answer is not None and context.budget is None:  # It had expired already.
                lane.in_flight -= 1

    def _refuse(
        self, scope: Scope, receive: Receive, send: Send, reason: str, detail: str
    ) -> Awaitable[None]:
        if scope[CONTEXT].cors.is_free_preflight(scope):
            return self._app(scope, receive, send)
        return send_problem(scope, send, 503, reason, detail)

    def _admits(self, lane: Lane, route: RouteSettings, context: RequestContext) -> bool:
        timers = context.timers
        now = self._last_arrival = context.arrived
        if self._ticking_on is not timers:
            self._ticking_on, self._backlog = timers, Backlog(now)
            self._tick(timers)
        if route.priority == "sheddable" and now - self._last_shed < MAKE_WAY_FOR:
            return False
        weight = lane.unhindered / DEAR + 0.02 if lane.unhindered < DEAR else 1.0
        if lane.admits(now) and self._backlog.admits(lane, weight, now):
            return True
        if route.priority == "normal":
            self._last_shed = now
        return False

    def _tick(self, timers: Timers) -> None:
        now = timers.clock()
        if self._backlog.due - self._last_arrival > 1:  # An idle server is left in peace.
            self._ticking_on = None
        elif self._ticking_on is timers:
            self._backlog.tick(now)
            timers.loop.call_later(
                self._backlog.due - now, self._tick, timers, context=contextvars.Context()
            )

    def _account(self, lane: Lane, path: str | None, budget: Budget) -> None:
        lane.in_flight -= 1
        now = budget.answered_at
        if budget.gave_up_at is not None:
            lane.gave_up(budget.gave_up_at - budget.began)
        # An error may be quick because it never reached the pool.
        answered = budget.status is not None and budget.status < 400
        if answered and (path is None or self._lanes.learn(path) is lane):
            lane.answered(now - budget.began, now, now - self._backlog.last_idle)
