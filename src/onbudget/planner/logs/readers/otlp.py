"""OTLP traces as JSON: from the Collector's file exporter, or from Tempo's or Jaeger's API."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from onbudget.planner.logs.parsing.json_stream import paths, values_at
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.row import Row
from onbudget.planner.logs.readers.spans import Span, http_rows, listed_in

NAME = "OTLP"

_SPANS = re.compile(r".*\.(scope_?spans|instrumentation_?library_?spans)", re.IGNORECASE)
_KINDS = {"2": "server", "SPAN_KIND_SERVER": "server", "3": "client", "SPAN_KIND_CLIENT": "client"}


def recognises(source: Source) -> bool:
    # The file exporter may write metrics and logs first.
    signals = {"resourceSpans", "resourceMetrics", "resourceLogs"}
    return any(_SPANS.fullmatch(path) or path in signals for path in paths(source))


def rows(source: Source) -> Iterator[Row]:
    scopes = next(filter(_SPANS.fullmatch, paths(source)), "resourceSpans.item.scopeSpans")
    return http_rows(source, map(_span, values_at(source, f"{scopes}.item.spans.item")))


def _span(span: dict[str, Any]) -> Span:
    try:
        # Not as floats, which cannot hold nanoseconds since 1970.
        start = Decimal(span.get("startTimeUnixNano") or span["start_time_unix_nano"])
        end = Decimal(span.get("endTimeUnixNano") or span["end_time_unix_nano"])
        time, ms = float(start) / 1e9, float(end - start) / 1e6
    except (KeyError, TypeError, ValueError, ArithmeticError):
        time = ms = math.nan
    attributes = {
        str(each.get("key")): next(iter(value.values()))
        for each in listed_in(span.get("attributes"))
        if isinstance(value := each.get("value"), dict) and value
    }
    return Span(
        _KINDS.get(str(span.get("kind")).removesuffix(".0"), ""),
        time,
        ms,
        str(span.get("name")),
        attributes,
    )
