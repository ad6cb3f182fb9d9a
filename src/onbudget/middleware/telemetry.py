"""The outermost layer: report each request, and pass its trace context on."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onbudget.config.settings import RequestSettings
from onbudget.middleware.asgi import App, Message, Receive, Scope, Send
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.double_counting import Counting
from onbudget.middleware.problems import send_problem
from onbudget.middleware.storage.folders import make_private, store_root
from onbudget.middleware.storage.sharing import Shared, announce
from onbudget.middleware.templates import route_template
from onbudget.telemetry import instrumentations, logs, metrics, propagation
from onbudget.telemetry.instrumentations import FASTAPI_RECORD
from onbudget.telemetry.providers import has_provider, tracer_provider

if TYPE_CHECKING:
    from onbudget.telemetry.prometheus import WorkerMetrics

METRICS_PATH = "/metrics"
_COUNTING = "onbudget.counting"

access_log = logging.getLogger("onbudget.access")
_tally: "WorkerMetrics | OSError | None" = None


class TelemetryLayer:
    def __init__(self, app: App, settings: RequestSettings) -> None:
        self._app, self._settings = app, settings
        self._always = settings.metrics or settings.access_log

    def wanted(self) -> bool:
        return bool(self._always or metrics.sinks or has_provider())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._settings.metrics:
            open_tally(scope, self._settings)
        began, status, seconds = time.monotonic(), 499, None
        outer: Counting | None = scope.get(_COUNTING)
        inside_fastapi = FASTAPI_RECORD in scope
        in_span = has_provider() and propagation.in_a_request_span()
        scope[_COUNTING] = counting = Counting(inside_fastapi, in_span)
        if in_span:
            receive, send = _in_this_context(receive, send)

        async def note_and_send(message: Message) -> None:
            nonlocal status, seconds
            if message["type"] == "http.response.start":
                status = message["status"]
                counting.note_response(scope, message)
                if not inside_fastapi:
                    instrumentations.correct_fastapis_status(scope, status)
            elif not message.get("more_body"):  # A write or a background task may run on.
                seconds = time.monotonic() - began
            await send(message)

        joins = not in_span and tracer_provider()
        try:
            with propagation.callers_trace(scope["headers"]) if joins else nullcontext():
                await self._app(scope, receive, note_and_send)
        except Exception:
            status = 500 if status == 499 else status
            raise
        finally:
            scope[_COUNTING] = outer
            if outer is None:
                seconds = seconds or time.monotonic() - began
                self._report(scope, status, seconds, counting.by_the_app(scope))
            else:
                outer.inner_verdict = counting.by_the_app(scope)

    def _report(self, scope: Scope, status: int, seconds: float, app_counts: bool) -> None:
        context: RequestContext = scope[CONTEXT]
        method = metrics.method_label(scope["method"])
        template = route_template(scope, context.route.name)
        route = {"http.route": template} if template else {}
        labels: dict[str, str | int] = {
            "http.request.method": method,
            "http.response.status_code": status,
            "url.scheme": scope.get("scheme", "http"),
            **route,
            **({"error.type": str(status)} if status >= 500 else {}),
        }
        metrics.record(metrics.SERVER_DURATION, seconds, labels, opentelemetry=not app_counts)
        if context.refusal is not None:
            metrics.record(metrics.REFUSALS, 1, {"reason": context.refusal, **route})
        if context.budget is not None and context.budget.left_at_answer < math.inf:
            metrics.record(metrics.BUDGET_LEFT, max(context.budget.left_at_answer, 0), route)
        if self._settings.access_log:
            line = {"time": round(time.time(), 3), "method": method, "path": scope["path"]}
            line |= {"status": status, "latency_ms": round(seconds * 1000, 3)}
            access_log.info("%s", json.dumps(line | {"reason": context.refusal}))


def _in_this_context(receive: Receive, send: Send) -> tuple[Receive, Send]:
    """We send a 504 and watch for a disconnect in tasks of our own. An instrumentation outside us
    makes a span for each message, and there each would start a new trace."""
    from opentelemetry import context

    requests = context.get_current()

    async def within(channel: Callable[..., Awaitable[Any]], *message: Message) -> Any:
        if context.get_current():
            return await channel(*message)
        token = context.attach(requests)
        try:
            return await channel(*message)
        finally:
            context.detach(token)

    return partial(within, receive), partial(within, send)


def open_tally(scope: Scope, settings: RequestSettings) -> "WorkerMetrics | OSError":
    """The workers of one server share the port that they listen on."""
    global _tally
    if _tally is None:
        from onbudget.telemetry.prometheus import WorkerMetrics

        host, port = scope.get("server") or ("", None)
        folder = store_root(settings) / f".metrics-{port or Path(host).name}"
        try:
            make_private(folder)
            _tally = WorkerMetrics(folder)
            announce(Shared("metrics", folder))
            metrics.sinks.append(_tally)
            metrics.record(metrics.DRAINING, 0, {})
        except OSError as error:
            _tally = error
            logs.logger.error("Metrics cannot be kept in %s: %s. Set store_dir.", folder, error)
    return _tally


async def answer_scrape(scope: Scope, send: Send, settings: RequestSettings) -> None:
    from onbudget.telemetry.prometheus import CONTENT_TYPE

    tally = open_tally(scope, settings)
    if isinstance(tally, OSError):
        await send_problem(scope, send, 503, "store_unavailable", "Metrics cannot be kept.")
        return
    body = await asyncio.to_thread(tally.scrape)
    headers = [(b"content-type", CONTENT_TYPE), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
