"""Report a call and its attempts to those who listen, and log its failure."""

import logging
import sys
from typing import Any

from onbudget.retries.attempt import AttemptState
from onbudget.retries.call import Call
from onbudget.retries.operation import Operation, describe_failure
from onbudget.telemetry import instrumentations, logs, metrics
from onbudget.telemetry.instrumentations import has_provider, tracer_provider


def start_report(call: Call, operation: Operation[Any]) -> "Report | None":
    """`None` if nobody listens, so that such a call builds no records."""
    listens = operation.listeners or operation.hooks.on_attempt is not None or metrics.sinks
    if listens or ("opentelemetry" in sys.modules and has_provider()):
        return Report(call, operation)
    return None


class Report:
    def __init__(self, call: Call, operation: Operation[Any]) -> None:
        from onbudget.retries.telemetry import Metrics, Spans  # Most programs never need it.

        self._call, self._hooks, self._listeners = call, operation.hooks, list(operation.listeners)
        self._reported: set[AttemptState] = set()
        self.spans: Spans | None = None
        suppressed = bool(operation.instrumentation) and instrumentations.is_suppressed()
        provider = tracer_provider()
        replaced = instrumentations.is_replaced(operation.instrumentation)
        operation.propagates_trace = bool(provider) or replaced
        # The app's dashboards may rely on what the instrumentation that we replace would send.
        old_names = replaced and instrumentations.uses_old_conventions()
        if provider and not suppressed:
            self.spans = Spans(provider, call, operation, old_names)
            self._listeners.append(self.spans)
        if metrics.wanted():
            self._listeners.append(Metrics(operation, old_names, export=not suppressed))

    def attempt_ended(self, attempt: AttemptState) -> None:
        if attempt not in self._reported:
            self._reported.add(attempt)
            record = self._call.record(attempt)
            for listener in self._listeners:
                listener.on_attempt(record)
            self._hooks.report(record)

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
