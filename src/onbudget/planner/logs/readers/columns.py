"""Any CSV or JSON records with a column of durations. A unit is never guessed."""

import math
import re
from collections.abc import Iterator
from typing import Any

from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.records import Table, listed, squash, table_of
from onbudget.planner.logs.parsing.row import (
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

NAME = "CSV or JSON records"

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
_STATISTIC = re.compile(r"\b(p\d{2,3}|avg|average|mean|median|max|percentile)\b")
_LIKE_STATUS = re.compile(r"(status|statuscode|responsecode)$")
_HTTP_CODE = re.compile(r"[1-5]\d\d\b")
_FAILURE = re.compile(r"^(0+|-1?|5xx)$|err|fail|refused|reset")
_GAVE_UP = re.compile(r"\s*(>|time[d_ -]*out)", re.IGNORECASE)
"""What is written in place of a duration that never came to an end."""
_YES = {"1", "true", "yes"}
_NO = {"", "0", "0.0", "false", "no", "none", "null", "nil", "-", "nan", "n/a", "na"}

_STATUSES = ("status_code", "http_status", "response_code", "status", "http_code", "sc-status",
             "http.status_code", "http.response.status_code", "response.status", "res.statusCode",
             "httpRequest.status", "response_status", "DownstreamStatus", "code")  # fmt: skip
_URLS = ("url", "request_uri", "uri", "request_url", "path", "http.url", "url.full", "request.uri",
         "request.url", "req.url", "httpRequest.requestUrl", "RequestPath")  # fmt: skip
_VERDICTS = ("success", "ok", "succeeded")
_ERRORS = ("error", "err", "failed", "is_error", "failure", "exception", "error_message",
           "error_msg", "error_type")  # fmt: skip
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
    status, url = _status_column(table), table.find(*_URLS)
    is_verdict = squash(status or "") in _VERDICTS
    flag = table.find("timed_out", "timeout", "is_timeout", "censored")
    for took, code, error, late, when, method, target, label, key in table.select(
        column,
        status,
        table.find(*_ERRORS),
        flag if flag and _words_in(table, flag) <= _YES | _NO else None,
        table.find(*(name for name in _TIMES if table.find(name) != column)),
        table.find(*_METHODS),
        url,
        None if url else table.find(*_LABELS),
        table.chosen("key"),
    ):
        ms = duration_of(took, unit)
        # An application's log holds other events too, and they are no requests without a response.
        if code == target == "" and ((url and status) or (took == "" and (url or error == ""))):
            source.skip("not a request" if url or status else "with no duration")
            continue
        if (late != "" and _word(late) in _YES) or (math.isnan(ms) and _GAVE_UP.match(str(took))):
            outcome = CUT
        elif status:
            outcome = ANSWERED if is_verdict and _word(code) in _YES else outcome_of(code, error)
        else:
            outcome = ANSWERED if _word(error) in _NO else outcome_of(0, error)
        target = str(target) if url else as_label(label)
        time = math.nan if when == "" else time_of(str(when))
        yield Row(ms, outcome, time, str(method), target, str(key))


def _word(cell: Any) -> str:
    return str(cell).strip().lower()


def _words_in(table: Table, column: str) -> set[str]:
    return set(map(_word, table.sample(column)))


def _spaced(name: str) -> str:
    # A byte that was not UTF-8 stays in its word: Latin-1's microseconds must not read as seconds.
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w\ufffd]|_", " ", name).lower()


def _unit_in(name: str) -> str | None:
    words = _spaced(name).split()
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
    counted = len(table.columns) == 2 and table.find("count", "frequency")
    if candidates and (counted or all(_STATISTIC.search(_spaced(name)) for name in candidates)):
        raise ConfigError(
            f"this looks like a summary: it has {listed([counted] if counted else candidates)}. "
            "Give a file with a row for each request. If this is one, give --column."
        )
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


def _status_column(table: Table) -> str | None:
    """HTTP's codes before words. A log level or a cache's status must not fail every row."""
    known = list(filter(None, map(table.find, _STATUSES)))
    alike = [name for name in table.columns if _LIKE_STATUS.search(squash(name))]
    verdicts = list(filter(None, map(table.find, (*_VERDICTS, "outcome", "result"))))
    words = {name: _words_in(table, name) for name in (*known, *alike, *verdicts)}
    for name in (*known, *alike):
        if any(map(_HTTP_CODE.match, words[name])):
            return name
    for name in (*known, *verdicts):
        if any(squash(name) in _VERDICTS or outcome_of(word) != FAILED for word in words[name]):
            return name
    for name in known:
        if squash(name) != "code" and any(map(_FAILURE.search, words[name])):
            if all(map(_FAILURE.search, words[name])):
                return name
            raise ConfigError(
                f"{name!r:.60} holds {listed(sorted(words[name]))}, which do not say what failed. "
                "Write HTTP statuses there, or ok and error."
            )
    return None


def _refuse_thousands_points(table: Table, column: str, cells: list[Any]) -> None:
    dotted = [cell for cell in cells if isinstance(cell, str) and "." in cell]
    grouped = all(re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell) for cell in dotted)
    if dotted and grouped and (len(dotted) < len(cells) and table.delimiter == ";"):
        raise ConfigError(
            f"{dotted[0]} in {column!r:.60} may hold a thousands point or a decimal one. "
            "Save the file with plain numbers, such as 1234.5."
        )
