"""Traces from OpenTelemetry and Jaeger, and the HAR files that browsers save."""

import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.json_stream import get_nested, values_at
from onbudget.planner.logs.parsing.records import LogFile
from onbudget.planner.logs.parsing.units import UNITS, duration_of
from onbudget.planner.logs.row import Row, as_label, outcome_of, time_of

HAR_PATH = re.compile(r"log\.(entries|pages|creator)")


def read_har(file: LogFile) -> Iterator[Row]:
    """HTTP Archive, as browsers and proxies save it. An entry's `time` is in ms."""
    for entry in values_at(file, "log.entries.item"):
        request, response = entry.get("request"), entry.get("response")
        url = str(get_nested(request, "url"))
        if url.startswith(("data:", "blob:", "file:", "about:", "chrome", "moz-extension:")):
            file.skip("not a request")
            continue
        outcome = outcome_of(get_nested(response, "status"), get_nested(response, "_error"))
        time, method = time_of(str(entry.get("startedDateTime"))), get_nested(request, "method")
        yield Row(duration_of(entry.get("time")), outcome, time, str(method), url)


class _TraceSpan(NamedTuple):
    kind: str
    time: float
    ms: float
    name: str
    attributes: dict[str, Any]

    def first(self, *names: str) -> str:
        """The first attribute that is present. Old and new semantic conventions differ."""
        return next((str(self.attributes[name]) for name in names if name in self.attributes), "")


def _http_rows(file: LogFile, spans: Iterable[_TraceSpan]) -> Iterator[Row]:
    """The HTTP server spans, or the client spans if there are none. Both would count twice."""
    key = file.options.use("key") or ""
    clients: list[Row] = []
    served, others = False, 0
    for span in spans:
        method = span.first("http.request.method", "http.method")
        status = span.first("http.response.status_code", "http.status_code")
        if not (method or status) or span.kind not in ("server", "client"):
            others += 1
            continue
        url = span.first("url.full", "http.url", "http.target", "url.path")
        if url and "?" not in url and (query := span.first("url.query")):
            url = f"{url}?{query}"
        outcome = outcome_of(status, span.first("error.type"))
        label = as_label(span.first("http.route") or span.name.removeprefix(f"{method} "))
        row = Row(span.ms, outcome, span.time, method, url or label, span.first(key))
        if span.kind == "server":
            served = True
            yield row
        elif served:
            others += 1
        else:
            clients.append(row)
    if not (served or clients):
        raise ConfigError(
            "none of its spans is an HTTP request: a server or client span with the attribute "
            "http.request.method or http.method. Add HTTP instrumentation, or export other traces."
        )
    file.skip("spans of other kinds", others + served * len(clients))
    if not served:
        yield from clients


def _objects_in(value: Any) -> list[dict[str, Any]]:
    """The objects in what should be a list of them."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


_OTLP_SCOPES = re.compile(r"(?i:.*\.(scope_?spans|instrumentation_?library_?spans))")
# The file exporter may write metrics and logs first.
OTLP_PATH = re.compile(rf"{_OTLP_SCOPES.pattern}|resource(Spans|Metrics|Logs)")
_OTLP_KINDS = dict.fromkeys(("2", "SPAN_KIND_SERVER"), "server")
_OTLP_KINDS |= dict.fromkeys(("3", "SPAN_KIND_CLIENT"), "client")


def read_otlp(file: LogFile) -> Iterator[Row]:
    """OTLP JSON, from the Collector's file exporter or from the API of Tempo or Jaeger."""
    scopes = next(filter(_OTLP_SCOPES.fullmatch, file.json_paths), "resourceSpans.item.scopeSpans")
    return _http_rows(file, map(_otlp_span, values_at(file, f"{scopes}.item.spans.item")))


def _otlp_span(span: dict[str, Any]) -> _TraceSpan:
    try:
        # A float is not precise enough for nanoseconds since 1970.
        start = Decimal(span.get("startTimeUnixNano") or span["start_time_unix_nano"])
        end = Decimal(span.get("endTimeUnixNano") or span["end_time_unix_nano"])
        time, ms = float(start) / 1e9, float(end - start) / 1e6
    except (KeyError, TypeError, ValueError, ArithmeticError):
        time = ms = math.nan
    attributes = {
        str(each.get("key")): next(iter(value.values()))
        for each in _objects_in(span.get("attributes"))
        if isinstance(value := each.get("value"), dict) and value
    }
    kind = _OTLP_KINDS.get(str(span.get("kind")).removesuffix(".0"), "")
    return _TraceSpan(kind, time, ms, str(span.get("name")), attributes)


JAEGER_PATH = re.compile(r"((?:item\.)?(?:data\.item\.)?spans\.item)\.operationName")


def read_jaeger(file: LogFile) -> Iterator[Row]:
    """Jaeger's JSON, from its UI or its query API. Times are in microseconds."""
    path = next(found[1] for each in file.json_paths if (found := JAEGER_PATH.fullmatch(each)))
    return _http_rows(file, map(_jaeger_span, values_at(file, path)))


def _jaeger_span(span: dict[str, Any]) -> _TraceSpan:
    tags = {str(tag.get("key")): tag.get("value") for tag in _objects_in(span.get("tags"))}
    time, ms = time_of(str(span.get("startTime"))), duration_of(span.get("duration"), UNITS["us"])
    kind = str(tags.get("span.kind")).lower()
    return _TraceSpan(kind, time, ms, str(span.get("operationName")), tags)
