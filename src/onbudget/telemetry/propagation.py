"""Carry the trace context from a request's headers to the headers of the calls that it makes."""

import sys
from collections.abc import Iterable, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

from onbudget.telemetry.instrumentations import with_value

_CALLERS_SPAN = "onbudget.callers_span"
_LISTS = ("baggage", "tracestate")
"""The headers that may be split over several lines."""


def in_a_request_span() -> bool:
    """Whether code outside our middleware has opened a span for this request, sampled or not.

    A server can carry a context over from the previous request on a connection. The span in such
    a context has ended, or is the one that `callers_trace` put there.
    """
    from opentelemetry import context, trace

    values = context.get_current()
    # `get_current_span` returns the same for no span and for the span of a no-op tracer.
    if not any(isinstance(v, trace.Span) for key, v in values.items() if key != _CALLERS_SPAN):
        return False
    span = trace.get_current_span()
    ids = span.get_span_context()
    ended = ids.trace_flags.sampled and not ids.is_remote and not span.is_recording()
    ours = _CALLERS_SPAN in values and (span is values[_CALLERS_SPAN] or not ids.is_valid)
    return not (ended or ours)


def callers_trace(headers: Iterable[tuple[bytes, bytes]]) -> AbstractContextManager[None]:
    """Run a block in the caller's trace, with the caller's baggage."""
    from opentelemetry import propagate, trace

    carrier: dict[str, str] = {}
    for raw_name, raw_value in headers:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        if name not in carrier:
            carrier[name] = value
        elif name in _LISTS:
            carrier[name] += "," + value
    callers = propagate.extract(carrier)
    span = trace.get_current_span(callers)
    if any(f"opentelemetry.instrumentation.{name}" in sys.modules for name in ("asgi", "wsgi")):
        # The frameworks' instrumentations are built on these two. They open a SERVER span only if
        # no span is current, so only `parent_of_a_call` may see the caller's span.
        callers = trace.set_span_in_context(trace.INVALID_SPAN, callers)
    return with_value(_CALLERS_SPAN, span, callers)


def parent_of_a_call() -> Any:
    """The context in which a call's span starts."""
    from opentelemetry import context, trace

    span = context.get_value(_CALLERS_SPAN)
    if isinstance(span, trace.Span) and not trace.get_current_span().get_span_context().is_valid:
        return trace.set_span_in_context(span)
    return context.get_current()


def inject(headers: MutableMapping[str, str]) -> None:
    """Add the current context to a request, and keep the baggage that it has, such as Sentry's."""
    from opentelemetry import propagate

    theirs: str | bytes | None = headers.get("baggage")
    propagate.inject(headers)
    if theirs and theirs != (ours := headers["baggage"]):
        theirs = theirs.decode("latin-1") if isinstance(theirs, bytes) else theirs
        members = (member.strip() for member in f"{ours},{theirs}".split(","))
        by_name = {member.partition("=")[0].strip(): member for member in members if member}
        headers["baggage"] = ",".join(by_name.values())
