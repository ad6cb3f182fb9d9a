"""Any CSV or JSON records with a column of durations. A unit is never guessed."""

import math
import re
from collections.abc import Iterator
from typing import Any

from onbudget.core.errors import ConfigError
from onbudget.planner.readers.row import (
    ANSWERED,
    CUT,
    FAILED,
    UNITS,
    Row,
    as_label,
    duration_of,
    outcome_of,
    states_unit,
    time_of,
)
from onbudget.planner.readers.source import Source
from onbudget.planner.readers.table import Table, listed, squash, table_of

NAME = "table"

_SPELLINGS = {
    "ns": "ns|nsecs?|nanos|nanoseconds?",
    "us": "us|[µμ]s|usecs?|micros|microseconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "s": "s|secs?|seconds?",
}
_DURATION = re.compile(
    r"latenc|duration|elapsed|(resp(onse)?|req(uest)?|total)time|time(taken|total)|^(rtt?|took)"
)
_INSTANT = re.compile(r"stamp|epoch|unix|start|^end|created|offset|timeout|deadline|budget|^ts")
_NO = {"", "0", "0.0", "false", "no", "none", "null", "nil", "-", "nan", "n/a", "na"}

_STATUSES = ("status_code", "http_status", "response_code", "status", "http_code", "sc-status",
             "http.status_code", "http.response.status_code", "response.status", "res.statusCode",
             "httpRequest.status", "response_status", "DownstreamStatus", "code")  # fmt: skip
_URLS = ("url", "request_uri", "uri", "request_url", "path", "http.url", "url.full", "request.uri",
         "request.url", "req.url", "httpRequest.requestUrl", "RequestPath")  # fmt: skip
_LABELS = ("route", "endpoint", "label", "name", "operation", "handler")
_METHODS = ("method", "http_method", "request_method", "req.method", "httpRequest.requestMethod")
_TIMES = ("timestamp", "time", "ts", "start_time", "start", "started_at", "datetime", "date", "t",
          "time_local", "time_iso8601", "timestamp_ms", "start_ms", "time_s")  # fmt: skip


def recognises(source: Source) -> bool:
    table = table_of(source)
    return any(table.sample(column) for column in table.columns) or table.has_header


def rows(source: Source) -> Iterator[Row]:
    table = table_of(source)
    column = table.chosen("column") or _only_candidate(table)
    cells = table.sample(column)
    given = source.reading.option("unit")
    in_cells = not (given or _unit_in(column)) and cells and all(map(states_unit, cells[:20]))
    unit = math.nan if in_cells else unit_for(column, given)
    _refuse_thousands_points(table, column, cells)
    status = next(
        (name for name in map(table.find, _STATUSES) if name and _holds_statuses(table, name)), None
    )
    verdict = None if status else table.find("success", "ok", "succeeded", "outcome", "result")
    verdict = verdict if verdict and _holds_statuses(table, verdict) else None
    url = table.find(*_URLS)
    for took, code, passed, error, late, when, method, target, label, key in table.select(
        column,
        status,
        verdict,
        table.find("error", "err", "failed", "is_error", "failure", "exception"),
        table.find("timed_out", "timeout", "is_timeout", "censored"),
        table.find(*(name for name in _TIMES if table.find(name) != column)),
        table.find(*_METHODS),
        url,
        None if url else table.find(*_LABELS),
        table.chosen("key"),
    ):
        if late != "" and str(late).strip().lower() in ("1", "true", "yes"):
            outcome = CUT
        elif status:
            outcome = outcome_of(code, error)
        elif verdict:
            outcome = (
                ANSWERED
                if str(passed).strip().lower() in ("1", "yes")
                else outcome_of(passed, error)
            )
        else:
            outcome = ANSWERED if str(error).strip().lower() in _NO else outcome_of(0, error)
        target = str(target) if url else as_label(label)
        time = math.nan if when == "" else time_of(str(when))
        yield Row(duration_of(took, unit), outcome, time, str(method), target, str(key))


def _unit_in(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower().split()
    for unit, spellings in _SPELLINGS.items():
        glued = rf".*(latency|duration|elapsed|time)(?!s$)({spellings})"
        if words and "per" not in words and re.fullmatch(f"{spellings}|{glued}", words[-1]):
            return unit
    return None


def unit_for(name: str, given: str | None) -> float:
    stated = _unit_in(name)
    if stated and given and stated != given:
        raise ConfigError(f"--unit {given} contradicts the name {name!r:.60}. Leave it out.")
    if not (unit := given or stated):
        raise ConfigError(
            f"the name {name!r:.60} states no unit. Give --column {name!r:.60} "
            "and --unit, which is one of ns, us, ms and s."
        )
    return UNITS[unit]


def _only_candidate(table: Table) -> str:
    numeric = [
        name
        for name in table.columns
        if any(
            not isinstance(cell, bool) and re.match(r"\.?\d[^-:/]*($|e-)", str(cell), re.I)
            for cell in table.sample(name)
        )
    ]
    spans = [name for name in numeric if not _INSTANT.search(squash(name))]
    candidates = [name for name in spans if _DURATION.search(squash(name))]
    candidates = candidates or [name for name in spans if _unit_in(name)]
    if not candidates:  # Its first cells may all be empty.
        candidates = [n for n in table.columns if _DURATION.search(squash(n)) and _unit_in(n)]
    if len(candidates) == 1:
        return candidates[0]
    if len(table.columns) == 1 and numeric:
        return numeric[0]
    if candidates:
        raise ConfigError(
            f"the duration could be any of {listed(candidates)}. "
            "Name one with --column, and give its --unit: ns, us, ms or s."
        )
    remedy = (
        f"If one of {listed(numeric)} is, give --column and --unit. Otherwise add"
        if numeric
        else "Add"
    )
    raise ConfigError(
        f"no column is named and filled as a duration. {remedy} how long each request took to the "
        "log's format, under a name such as latency_ms."
    )


def _holds_statuses(table: Table, name: str) -> bool:
    """A column that is empty, or that holds codes of something else, must not fail every row."""
    cells = {str(cell).strip().lower() for cell in table.sample(name)}
    if squash(name) in ("success", "ok", "succeeded"):
        return bool(cells)
    named = squash(name) not in ("code", "result", "outcome")
    return any(outcome_of(cell) != FAILED or re.match(r"5\d\d\b", cell) for cell in cells) or (
        named and bool(cells)
    )


def _refuse_thousands_points(table: Table, column: str, cells: list[Any]) -> None:
    dotted = [cell for cell in cells if isinstance(cell, str) and "." in cell]
    grouped = all(re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell) for cell in dotted)
    if dotted and grouped and (len(dotted) < len(cells) and table.delimiter == ";"):
        raise ConfigError(
            f"{dotted[0]} in {column!r:.60} may hold a thousands point or a decimal one. "
            "Save the file with plain numbers, such as 1234.5."
        )
