"""Know a file's format by its content."""

import re
from collections.abc import Iterator
from typing import Protocol

from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.json_stream import first_records, paths, values_at
from onbudget.planner.logs.parsing.log_file import MIB, Source
from onbudget.planner.logs.parsing.row import Row
from onbudget.planner.logs.readers import (
    alb,
    attempts,
    columns,
    envoy,
    haproxy,
    har,
    hey,
    jaeger,
    jmeter,
    k6,
    nginx,
    otlp,
    prometheus,
    vegeta,
)


class Reader(Protocol):
    NAME: str

    def recognises(self, source: Source) -> bool: ...
    def rows(self, source: Source) -> Iterator[Row]: ...


# The most particular first: almost any text passes for a table.
READERS: tuple[Reader, ...] = (
    har, otlp, jaeger, attempts, k6, jmeter, hey, vegeta, envoy, alb, haproxy, nginx, prometheus,
)  # fmt: skip
_BY_LINE: dict[Reader, re.Pattern[str]] = {
    envoy: envoy.LINE, alb: alb.LINE, haproxy: haproxy.LINE, nginx: nginx.LINE,
}  # fmt: skip


def reader_for(source: Source) -> Reader:
    for reader in READERS:
        if reader.recognises(source):
            # Where two programs write to one log, a few lines of one must not hide the other.
            if reader in _BY_LINE and source.sample(_BY_LINE[reader]):
                return max(_BY_LINE, key=lambda each: len(source.sample(_BY_LINE[each])))
            return reader
    if source.head[:1000].count("\0") > 10 or source.head[:1000].count("\ufffd") > 100:
        raise ConfigError("it is not UTF-8 text, plain or in gzip. Save or unpack it as that.")
    if re.search(r"^\[\[requests\]\]", source.head[:65536], re.MULTILINE):
        raise ConfigError("this looks like a scenario. Give it a name that ends in .toml.")
    if re.match(r'\s*(```|//).*\n\s*\{\s*"', source.head):
        raise ConfigError("its first line is not JSON. Take out code fences and comments.")
    if paths(source) and not first_records(source):
        next(values_at(source, ""), None)  # Raises what is wrong with the JSON.
    if not columns.recognises(source) or (len(source.head) == MIB and "\n" not in source.head):
        next(source.lines(), None)  # Raises if the line is past the limit.
        names = ", ".join(reader.NAME for reader in READERS)
        raise ConfigError(
            f"it has no durations in a form that we know: {names}, "
            "or CSV or JSON Lines with a column such as latency_ms."
        )
    return columns
