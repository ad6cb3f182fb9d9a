"""Report a call and its attempts to those who listen, and log its failure."""

import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from onbudget.retries.attempt import AttemptState
from onbudget.retries.call import Call
from onbudget.retries.hooks import UserHook
from onbudget.retries.messages import describe_failure
from onbudget.retries.operation import Operation
from onbudget.telemetry import instrumentations, logs, metrics
from onbudget.telemetry.instrumentations import has_provider, tracer_provider

R = TypeVar("R")


def start_report(call: Call, operation: Operation[Any]) -> "Report | None":
    """`None` if nobody listens, so that such a call builds no records."""
    if operation.listeners or operation.hooks.on_attempt is not None or metrics.sinks:
        return Report(call, operation)
    if "opentelemetry" in sys.modules and has_provider():
        return Report(call, operation)
    return None


class Report:
    def __init__(self, call: Call, operation: Operation[Any]) -> None:
        from onbudget.retries.telemetry import Metrics, Spans  # Most programs never need it.

        self._call, self._listeners = call, list(operation.listeners)
        self._reported: set[AttemptState] = set()
        self._spans: Spans | None = None
        suppressed = bool(operation.instrumentation) and instrumentations.is_suppressed()
        provider, replaced = (
            tracer_provider(),
            instrumentations.is_replaced(operation.instrumentation),
        )
        operation.propagates_trace = bool(provider) or replaced
        if provider and not suppressed:
            self._spans = Spans(provider, call, operation)
            self._listeners.append(self._spans)
        if metrics.wanted():
            self._listeners.append(Metrics(operation, export=not suppressed))
        if operation.hooks.on_attempt is not None:
            self._listeners.append(UserHook(operation.hooks.on_attempt))

    def traced(
        self, send: Callable[[AttemptState], R], *, blocking: bool
    ) -> Callable[[AttemptState], R]:
        return send if self._spans is None else self._spans.around(send, blocking=blocking)

    def attempt_ended(self, attempt: AttemptState) -> None:
        if attempt not in self._reported:
            self._reported.add(attempt)
            record = self._call.record(attempt)
            for listener in self._listeners:
                listener.on_attempt(record)

    def call_ended(self) -> None:
        for attempt in self._call.attempts:
            self.attempt_ended(attempt)
        for listener in self._listeners:
            listener.on_end(self._call)


def log_failure(call: Call, operation: Operation[Any]) -> None:
    # The caller gets each failure itself. These two show that the dependency is in trouble.
    logs.throttled(
        logging.WARNING if call.ended_by in ("breaker", "quota") else logging.INFO,
        "call_failed",
        lambda: describe_failure(call, operation.subject(redacted=True)).replace("\n  ", " | "),
        dependency=call.dependency.name,
        limit=call.ended_by,
    )
