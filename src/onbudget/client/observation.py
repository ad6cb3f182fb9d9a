"""Report a call and its attempts as spans, metrics and logs."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from onbudget.client.work import Work
from onbudget.core.attempt import Attempt
from onbudget.core.call import Call
from onbudget.core.endings import story
from onbudget.telemetry import instrumentations, logs, metrics, propagation
from onbudget.telemetry.metrics import Labels

R = TypeVar("R")

_OLD_NAMES = {
    "http.request.method": "http.method",
    "http.response.status_code": "http.status_code",
    "server.address": "net.peer.name",
    "server.port": "net.peer.port",
    "url.scheme": "http.scheme",
}


def start_trace(provider: Any, call: Call, work: Work[Any]) -> "Trace | None":
    if work.instrumentation and instrumentations.is_suppressed():
        return None
    return Trace(provider, call, work)


class Trace:
    """A span for the call, and under it one for each attempt, which is current while that runs."""

    def __init__(self, provider: Any, call: Call, work: Work[Any]) -> None:
        self._tracer, self._call, self._labels = (
            provider.get_tracer("onbudget"),
            call,
            work.labels(),
        )
        self._method = self._labels.get("http.request.method")
        name = f"{self._method} {call.dependency.name}" if self._method else call.dependency.name
        if self._method:
            scheme, path = work.location()
            self._labels |= {"url.scheme": scheme, "url.template": path}
        self._old_names = _owes_old_names(work)
        parent = propagation.parent_of_a_call()
        self._span = self._tracer.start_span(name, parent, attributes=self._labels)
        self._attempts: list[tuple[Attempt, Any]] = []
        self._ends: dict[Attempt, int] = {}

    def around(self, send: Callable[[Attempt], R], *, blocking: bool) -> Callable[[Attempt], R]:
        def traced(attempt: Attempt) -> Any:
            with self._attempt(attempt):
                return send(attempt)

        async def traced_async(attempt: Attempt) -> Any:
            with self._attempt(attempt):
                return await cast(Awaitable[Any], send(attempt))

        return traced if blocking else cast(Callable[[Attempt], R], traced_async)

    @contextmanager
    def _attempt(self, attempt: Attempt) -> Iterator[None]:
        from opentelemetry import trace

        resent = {"http.request.resend_count": attempt.number - 1} if attempt.number > 1 else {}
        span = self._tracer.start_span(
            self._method or "attempt",
            trace.set_span_in_context(self._span),
            trace.SpanKind.CLIENT if self._method else trace.SpanKind.INTERNAL,
            {**self._labels, **resent},
        )
        self._attempts.append((attempt, span))
        try:
            # An exception's text may hold a URL with its query, so none is recorded.
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                yield
        finally:
            self._ends[attempt] = time.time_ns()

    def end(self) -> None:
        from opentelemetry.trace import StatusCode

        for attempt, span in self._attempts:
            span.set_attributes(ending := _ending(attempt))
            if self._old_names:
                span.set_attributes(_renamed({**self._labels, **ending}))
            if attempt.failure is not None:
                span.set_status(StatusCode.ERROR, attempt.failure.reason)
            span.end(self._ends.get(attempt))
        outcome = _outcome(self._call)
        self._span.set_attributes(
            {"onbudget.attempts": len(self._call.attempts), "onbudget.outcome": outcome}
        )
        if outcome not in ("success", "interrupted"):
            self._span.set_status(StatusCode.ERROR, outcome)
        self._span.end()


def measure(call: Call, work: Work[Any]) -> None:
    now, labels, dependency = call.clock(), work.labels(), call.dependency
    if "http.request.method" in labels:
        export = not instrumentations.is_suppressed()
        old_names = export and _owes_old_names(work)
        for attempt in call.attempts:
            seconds, own = min(attempt.ended, now) - attempt.started, {**labels, **_ending(attempt)}
            metrics.record(metrics.ATTEMPT_DURATION, seconds, own, opentelemetry=export)
            if old_names:
                old = _renamed(own | {"url.scheme": work.location()[0]})
                metrics.export(metrics.OLD_ATTEMPT_DURATION, round(seconds * 1000), old)
    whom = {"dependency": dependency.name}
    metrics.record(metrics.CALL_DURATION, now - call.started, whom | {"outcome": _outcome(call)})
    metrics.record(metrics.RETRIES, max(len(call.attempts) - 1, 0), whom)
    metrics.record(metrics.QUOTA, math.floor(dependency.quota.balance), whom)
    metrics.record(metrics.BREAKER_OPEN, int(dependency.breaker.open), whom)


def log_failure(call: Call, work: Work[Any]) -> None:
    # The caller hears of each failure itself. These two say that the dependency is in trouble.
    level = logging.WARNING if call.ended_by in ("breaker", "quota") else logging.INFO
    if fields := logs.due(
        level, "call_failed", dependency=call.dependency.name, limit=call.ended_by
    ):
        logs.write(level, story(call, work.subject(redacted=True)).replace("\n  ", " | "), fields)


def _owes_old_names(work: Work[Any]) -> bool:
    """The app's dashboards may be built on what the instrumentation that we replace would send."""
    replaced = instrumentations.is_replaced(work.instrumentation)
    return replaced and instrumentations.uses_old_conventions()


def _renamed(labels: Labels) -> Labels:
    return {old: labels[name] for name, old in _OLD_NAMES.items() if name in labels}


def _outcome(call: Call) -> str:
    if call.answered:
        return "success"
    return call.ended_by or "interrupted"


def _ending(attempt: Attempt) -> Labels:
    labels: dict[str, str | int] = {}
    if attempt.status is not None:
        labels["http.response.status_code"] = attempt.status
    if attempt.status is not None and attempt.status >= 400:
        labels["error.type"] = str(attempt.status)
    elif attempt.failure is not None:
        labels["error.type"] = "timeout" if attempt.failure.timed_out else attempt.failure.reason
    elif attempt.ended == math.inf:
        labels["error.type"] = "interrupted"
    return labels
