"""The spans and metrics of a call."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from onbudget.http.paths import fold_ids
from onbudget.outcomes import Attempt
from onbudget.retries.attempt import AttemptState
from onbudget.retries.call import Call
from onbudget.retries.hooks import Listener
from onbudget.retries.operation import Operation
from onbudget.telemetry import metrics, propagation
from onbudget.telemetry.metrics import Labels

R = TypeVar("R")

_OLD_NAMES = {
    "http.request.method": "http.method",
    "http.response.status_code": "http.status_code",
    "server.address": "net.peer.name",
    "server.port": "net.peer.port",
    "url.scheme": "http.scheme",
}


class Spans(Listener):
    """A span for the call. Under it, each attempt has one, which is current while it runs."""

    def __init__(
        self, provider: Any, call: Call, operation: Operation[Any], old_names: bool
    ) -> None:
        from opentelemetry import trace  # It is optional, and `Metrics` works without it.

        self._api, self._old_names = trace, old_names
        self._tracer, self._labels = provider.get_tracer("onbudget"), operation.labels()
        self._method = self._labels.get("http.request.method")
        name = f"{self._method} {call.dependency.name}" if self._method else call.dependency.name
        if self._method:
            route = fold_ids(call.target[1])
            self._labels |= {"url.scheme": operation.origin[0], "url.template": route}
        parent = propagation.parent_of_a_call()
        self._span = self._tracer.start_span(name, parent, attributes=self._labels)
        self._attempts: dict[int, Any] = {}
        self._ends: dict[int, int] = {}

    def around(
        self, send: Callable[[AttemptState], R], *, blocking: bool
    ) -> Callable[[AttemptState], R]:
        def traced(attempt: AttemptState) -> Any:
            with self._attempt(attempt.number):
                return send(attempt)

        async def traced_async(attempt: AttemptState) -> Any:
            with self._attempt(attempt.number):
                return await cast(Awaitable[Any], send(attempt))

        return traced if blocking else cast(Callable[[AttemptState], R], traced_async)

    @contextmanager
    def _attempt(self, number: int) -> Iterator[None]:
        self._attempts[number] = span = self._tracer.start_span(
            self._method or "attempt",
            self._api.set_span_in_context(self._span),
            self._api.SpanKind.CLIENT if self._method else self._api.SpanKind.INTERNAL,
            self._labels | ({"http.request.resend_count": number - 1} if number > 1 else {}),
        )
        try:
            # An exception's text may hold a URL with its query, so none is recorded.
            with self._api.use_span(span, record_exception=False, set_status_on_exception=False):
                yield
        finally:
            self._ends[number] = time.time_ns()

    def on_attempt(self, attempt: Attempt) -> None:
        if (span := self._attempts.get(attempt.number)) is None:
            return  # A hedge that was cancelled before its task ran.
        span.set_attributes(ending := _ending(attempt))
        if self._old_names:
            span.set_attributes(_renamed({**self._labels, **ending}))
        if attempt.reason is not None:
            span.set_status(self._api.StatusCode.ERROR, attempt.reason)
        span.end(self._ends.get(attempt.number))

    def on_end(self, call: Call) -> None:
        outcome = _outcome(call)
        self._span.set_attribute("onbudget.attempts", len(call.attempts))
        self._span.set_attribute("onbudget.outcome", outcome)
        if outcome not in ("success", "interrupted"):
            self._span.set_status(self._api.StatusCode.ERROR, outcome)
        self._span.end()


class Metrics(Listener):
    def __init__(self, operation: Operation[Any], old_names: bool, *, export: bool) -> None:
        self._operation, self._old_names, self._export = operation, old_names, export

    def on_attempt(self, attempt: Attempt) -> None:
        if attempt.method is None:
            return
        labels, seconds = {**self._operation.labels(), **_ending(attempt)}, attempt.duration
        metrics.record(metrics.ATTEMPT_DURATION, seconds, labels, opentelemetry=self._export)
        if self._export and self._old_names:
            old = _renamed(labels | {"url.scheme": self._operation.origin[0]})
            metrics.export(metrics.OLD_ATTEMPT_DURATION, round(seconds * 1000), old)

    def on_end(self, call: Call) -> None:
        now, dependency = call.clock(), call.dependency
        name = {"dependency": dependency.name}
        outcome = {"outcome": _outcome(call)}
        metrics.record(metrics.CALL_DURATION, now - call.started, name | outcome)
        metrics.record(metrics.RETRIES, max(len(call.attempts) - 1, 0), name)
        metrics.record(metrics.QUOTA, math.floor(dependency.quota.balance(now)), name)
        metrics.record(metrics.BREAKER_OPEN, int(dependency.breaker.open), name)


def _renamed(labels: Labels) -> Labels:
    return {old: labels[name] for name, old in _OLD_NAMES.items() if name in labels}


def _outcome(call: Call) -> str:
    return "success" if call.answered else call.ended_by or "interrupted"


def _ending(attempt: Attempt) -> Labels:
    labels: dict[str, str | int] = {}
    if attempt.status is not None:
        labels["http.response.status_code"] = attempt.status
    if attempt.status is not None and attempt.status >= 400:
        labels["error.type"] = str(attempt.status)
    elif attempt.reason is not None:
        labels["error.type"] = attempt.reason if attempt.outcome == "failed" else "timeout"
    elif attempt.outcome != "answered":
        labels["error.type"] = "interrupted"
    return labels
