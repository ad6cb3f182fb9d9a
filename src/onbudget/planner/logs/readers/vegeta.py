"""vegeta's results, from `vegeta encode`, as CSV with no header or as JSON. Times are in ns."""

import re
from collections.abc import Iterator

from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.records import table_of
from onbudget.planner.logs.parsing.row import UNITS, Row, duration_of, outcome_of, time_of

NAME = "vegeta"

_FIELDS = ("timestamp", "code", "latency", "error", "method", "url")
_PLACES = ("1", "2", "3", "6", "10", "11")


def recognises(source: Source) -> bool:
    if re.search(r"Result.{0,16}Attack.{0,16}Seq", source.head[:200], re.DOTALL):
        raise ConfigError("this is vegeta's binary form. Pipe it through `vegeta encode` first.")
    table = table_of(source)
    if table.has_header or not table.has("6"):
        return table.has("latency", "code", "bytes_in", "bytes_out")
    firsts = zip(table.sample("1")[:5], table.sample("2"), strict=False)
    return any(1e18 < duration_of(at) < 1e19 and duration_of(code) < 1000 for at, code in firsts)


def rows(source: Source) -> Iterator[Row]:
    table = table_of(source)
    for when, code, latency, error, method, url, key in table.select(
        *(_FIELDS if table.has_header else _PLACES), table.chosen("key")
    ):
        # vegeta sends its targets as they are written, so each GET of a URL is the same request.
        key = key or (url if method == "GET" else "")
        took = duration_of(latency, UNITS["ns"])
        yield Row(
            took, outcome_of(code, error), time_of(str(when)), str(method), str(url), str(key)
        )
