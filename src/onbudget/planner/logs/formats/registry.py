"""The list of formats, and how a file's format is detected from its content.

To add a format, write its reader in this folder, and add one line to `FORMATS`.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onbudget.client.attempt_log import MARKER
from onbudget.errors import ConfigError
from onbudget.planner.logs.formats import access_logs, generic, load_tests, traces
from onbudget.planner.logs.formats.attempt_log import read_attempt_log
from onbudget.planner.logs.formats.prometheus import SCRAPE_LINE, read_histogram
from onbudget.planner.logs.parsing.json_stream import values_at
from onbudget.planner.logs.parsing.records import LogFile
from onbudget.planner.logs.parsing.text_file import MIB
from onbudget.planner.logs.row import Row


class Format(NamedTuple):
    """A file has this format if `detect` says so, or if an early `line` or JSON `path` matches."""

    name: str
    read: Callable[[LogFile], Iterator[Row]]
    detect: Callable[[LogFile], object] = lambda _: False
    line: re.Pattern[str] | None = None
    path: re.Pattern[str] | None = None


ATTEMPT_LOG = Format("attempt log", read_attempt_log, lambda file: file.has(MARKER))
HISTOGRAM = Format("Prometheus histogram", read_histogram, lambda file: file.sample(SCRAPE_LINE))
# They are tried in this order, so the most specific formats come first.
FORMATS = (
    Format("HAR", traces.read_har, path=traces.HAR_PATH),
    Format("OTLP", traces.read_otlp, path=traces.OTLP_PATH),
    Format("Jaeger", traces.read_jaeger, path=traces.JAEGER_PATH),
    ATTEMPT_LOG,
    Format("k6", load_tests.read_k6, load_tests.is_k6),
    Format("JMeter", load_tests.read_jmeter, load_tests.is_jmeter),
    Format("hey", load_tests.read_hey, lambda file: file.has("response-time", "DNS+dialup")),
    Format("vegeta", load_tests.read_vegeta, load_tests.is_vegeta),
    Format("Envoy", access_logs.read_envoy, access_logs.is_envoy_json, access_logs.ENVOY_LINE),
    Format("AWS ALB", access_logs.read_alb, line=access_logs.ALB_LINE),
    Format("HAProxy", access_logs.read_haproxy, access_logs.is_tcp_log, access_logs.HAPROXY_LINE),
    Format("nginx", access_logs.read_nginx, line=access_logs.NGINX_LINE),
    HISTOGRAM,
)


def detect_format(file: LogFile) -> Format:
    for each in FORMATS:
        if each.line and file.sample(each.line):
            # If two programs write to one log, the format with more lines wins.
            return max(FORMATS, key=lambda other: len(file.sample(other.line)) if other.line else 0)
        if each.detect(file) or (each.path and any(map(each.path.fullmatch, file.json_paths))):
            return each
    # Almost any text can be read as CSV, so first look for the usual mistakes.
    if file.head[:1000].count("\0") > 10 or file.head[:1000].count("\ufffd") > 100:
        raise ConfigError("it is not UTF-8 text. Save it as UTF-8, either plain or in gzip.")
    if re.search(r"^\[\[requests\]\]", file.head[:65536], re.MULTILINE):
        raise ConfigError("this looks like a scenario. Give it a name that ends in .toml.")
    if re.match(r'\s*(```|//).*\n\s*\{\s*"', file.head):
        raise ConfigError("its first line is not JSON. Remove code fences and comments.")
    if file.json_paths and not file.json_sample:
        next(values_at(file, ""), None)  # This raises an error that says what is wrong.
    has_records = file.has_header or any(map(file.first_cells, file.columns))
    if not has_records or (len(file.head) == MIB and "\n" not in file.head):
        next(file.lines(), None)  # This raises an error if the line is too long.
        raise ConfigError(
            f"it has no durations in a known format: {', '.join(each.name for each in FORMATS)}, "
            "or CSV or JSON Lines with a column such as latency_ms."
        )
    return Format("CSV or JSON records", generic.read_records)
