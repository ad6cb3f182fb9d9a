"""The default access logs of Envoy and Istio, as text or as JSON. %DURATION% is in ms."""

import re
from collections.abc import Iterator

from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.records import table_of
from onbudget.planner.logs.parsing.row import (
    CUT,
    FAILED,
    LEFT,
    Row,
    duration_of,
    outcome_of,
    time_of,
)

NAME = "Envoy"

# Istio puts up to three more fields between the flags and the four numbers.
LINE = re.compile(
    r'\[(\d{4}-[^\] ]{8,40})\] "(\S++) (\S++) [^"]*+" (\d++) (\S++) (?:(?:"[^"]*+"|\S++) ){0,4}?'
    r'\d++ \d++ (\d++|-) (?:\d++|-)(?: "[^"]*+" "[^"]*+" "[^"]*+" "([^"]*+)"| "|\s*$)'
)
# An upstream timeout, an idle stream, a stream's time limit, or a caller that hung up.
_GAVE_UP = re.compile(r"\b(UT|SI|UMSDR|DT|DC)\b")


def recognises(source: Source) -> bool:
    return bool(source.sample(LINE)) or (
        table_of(source).has("duration", "response_code", "response_flags")
        and not source.reading.column
    )


def rows(source: Source) -> Iterator[Row]:
    if source.sample(LINE):
        entries = ((*groups, "") for groups in source.matches(LINE))
    else:
        table = table_of(source)
        path = table.find("path", "x-envoy-origin-path")
        names = ("start_time", "method", path, "response_code", "response_flags", "duration")
        cells = table.select(*names, table.find("authority"), table.chosen("key"))
        entries = (tuple(map(str, each)) for each in cells)
    for when, method, path, status, flags, took, host, key in entries:
        if method in ("-", "") and path in ("-", "") and status in ("0", ""):
            source.skip("not a request")  # A TCP connection.
            continue
        outcome = outcome_of(status)
        if outcome == FAILED and _GAVE_UP.search(flags):
            outcome = CUT
        elif flags not in ("-", "DC") and outcome != CUT and _GAVE_UP.search(flags):
            outcome = LEFT  # The status was sent, and then a timeout cut the body.
        url = f"//{host}{path}" if host not in ("", "-") else path
        yield Row(duration_of(took), outcome, time_of(when), method, url, key)
