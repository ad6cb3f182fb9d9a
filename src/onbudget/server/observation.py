"""The outermost layer: report each request, and pass its trace context on."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from onbudget.core.settings import RequestSettings
from onbudget.server.asgi import (
    VISIT,
    App,
    Message,
    Receive,
    Scope,
    Send,
    Visit,
    send_problem,
)
from onbudget.server.templates import route_template
from onbudget.stores.folders import make_private
from onbudget.stores.store import store_root
from onbudget.telemetry import logs, metrics
from onbudget.telemetry.providers import meter_provider, tracer_provider

if TYPE_CHECKING:
    from onbudget.telemetry.prometheus import Tally

METRICS_PATH = "/metrics"

access_log = logging.getLogger("onbudget.access")
_tally: "Tally | OSError | None" = None


class ObservationLayer:
    def __init__(self, app: App, settings: RequestSettings) -> None:
        self._app, self._settings = app, settings
        self._always = settings.metrics or settings.access_log

    def wanted(self) -> bool:
        return bool(self._always or metrics.sinks or meter_provider() or tracer_provider())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit: Visit = scope[VISIT]
        if self._settings.metrics:
            open_tally(scope, self._settings)
        began, status, seconds, framework_counts = time.monotonic(), 499, None, False

        async def note_and_send(message: Message) -> None:
            nonlocal status, seconds, framework_counts
            if message["type"] == "http.response.start":
                status, framework_counts = message["status"], bool(scope.get("fastapi.telemetry"))
            elif not message.get("more_body"):  # A write or a background task may run on.
                seconds = time.monotonic() - began
            await send(message)

        detach = _join_the_callers_trace(scope) if tracer_provider() else None
        try:
            await self._app(scope, receive, note_and_send)
        except Exception:
            status = 500 if status == 499 else status
            raise
        finally:
            if detach is not None:
                detach()
            if visit.outer is None:
                self._report(scope, status, seconds or time.monotonic() - began, framework_counts)

    def _report(self, scope: Scope, status: int, seconds: float, framework_counts: bool) -> None:
        visit: Visit = scope[VISIT]
        method = metrics.method_label(scope["method"])
        template = route_template(scope, visit.route.name)
        route = {"http.route": template} if template else {}
        labels: dict[str, str | int] = {
            "http.request.method": method,
            "http.response.status_code": status,
            "url.scheme": scope.get("scheme", "http"),
            **route,
            **({"error.type": str(status)} if status >= 500 else {}),
        }
        # FastAPI reports this one to OpenTelemetry itself, and a sum would count it twice.
        metrics.record(metrics.SERVER_DURATION, seconds, labels, opentelemetry=not framework_counts)
        if visit.refusal is not None:
            metrics.record(metrics.REFUSALS, 1, {"reason": visit.refusal, **route})
        if visit.budget is not None and visit.budget.left_at_answer < math.inf:
            metrics.record(metrics.BUDGET_LEFT, max(visit.budget.left_at_answer, 0), route)
        if self._settings.access_log:
            line = {"time": round(time.time(), 3), "method": method, "path": scope["path"]}
            line |= {"status": status, "latency_ms": round(seconds * 1000, 3)}
            access_log.info("%s", json.dumps(line | {"reason": visit.refusal}))


def _join_the_callers_trace(scope: Scope) -> Callable[[], None] | None:
    """Calls then belong to the caller's trace, even if nothing opens a span for the request."""
    from opentelemetry import context, propagate, trace

    if trace.get_current_span().is_recording():
        return None
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    token = context.attach(propagate.extract(headers))
    return lambda: context.detach(token)


def open_tally(scope: Scope, settings: RequestSettings) -> "Tally | OSError":
    """The workers of one server share the port that they listen on."""
    global _tally
    if _tally is None:
        from onbudget.telemetry.prometheus import Tally

        host, port = scope.get("server") or ("", None)
        folder = store_root(settings) / f".metrics-{port or Path(host).name}"
        try:
            make_private(folder)
            _tally = Tally(folder)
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
