"""The list of formats, and how a file's format is detected from its content.

To add a format, write its reader in this folder, and add one line to `FORMATS`.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onbudget.errors import ConfigError
from onbudget.planner.logs.formats import access_logs, generic, load_tests, prometheus, traces
from onbudget.planner.logs.formats.attempt_log import is_attempt_log, read_attempt_log
from onbudget.planner.logs.parsing.json_stream import first_json_records, json_paths, values_at
from onbudget.planner.logs.parsing.log_file import MIB, LogFile
from onbudget.planner.logs.parsing.row import Row


class Format(NamedTuple):
    """A file has this format if one of its first lines matches `line`, or if `detect` says so."""

    name: str
    read: Callable[[LogFile], Iterator[Row]]
    detect: Callable[[LogFile], bool] | None = None
    line: re.Pattern[str] | None = None


ATTEMPT_LOG = Format("attempt log", read_attempt_log, is_attempt_log)
HISTOGRAM = Format("Prometheus histogram", prometheus.read_histogram, prometheus.is_histogram)
# They are tried in this order, so the most specific formats come first.
FORMATS = (
    Format("HAR", traces.read_har, traces.is_har),
    Format("OTLP", traces.read_otlp, traces.is_otlp),
    Format("Jaeger", traces.read_jaeger, traces.is_jaeger),
    ATTEMPT_LOG,
    Format("k6", load_tests.read_k6, load_tests.is_k6),
    Format("JMeter", load_tests.read_jmeter, load_tests.is_jmeter),
    Format("hey", load_tests.read_hey, load_tests.is_hey),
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
        if each.detect and each.detect(file):
            return each
    # Almost any text can be read as CSV, so first look for the usual mistakes.
    if file.head[:1000].count("\0") > 10 or file.head[:1000].count("\ufffd") > 100:
        raise ConfigError("it is not UTF-8 text. Save it as UTF-8, either plain or in gzip.")
    if re.search(r"^\[\[requests\]\]", file.head[:65536], re.MULTILINE):
        raise ConfigError("this looks like a scenario. Give it a name that ends in .toml.")
    if re.match(r'\s*(```|//).*\n\s*\{\s*"', file.head):
        raise ConfigError("its first line is not JSON. Remove code fences and comments.")
    if json_paths(file) and not first_json_records(file):
        next(values_at(file, ""), None)  # This raises an error that says what is wrong.
    if not generic.is_records(file) or (len(file.head) == MIB and "\n" not in file.head):
        next(file.lines(), None)  # This raises an error if the line is too long.
        raise ConfigError(
            f"it has no durations in a known format: {', '.join(each.name for each in FORMATS)}, "
            "or CSV or JSON Lines with a column such as latency_ms."
        )
    return Format("CSV or JSON records", generic.read_records)
