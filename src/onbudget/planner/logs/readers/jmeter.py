"""JMeter's results as CSV. `elapsed` is the duration: `Latency` ends at the first byte."""

import re
from collections.abc import Iterator

from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.records import table_of
from onbudget.planner.logs.parsing.row import Row, as_label, duration_of, outcome_of, time_of

NAME = "JMeter"

_COLUMNS = ("timeStamp", "elapsed", "label", "responseCode", "responseMessage", "success", "URL")
_HEADLESS = re.compile(
    r"(?:\d{13}|\d{4}[-/][\d/ :.-]{14,18})([,;\t|])\d+\1.*\1(true|false)\1", re.I
)
_DEFAULT_WIDTH = 17
# With embedded resources or redirects, a sample spans its parts, which follow it as LABEL-0, ...
_FIRST_PART = "-0"


def recognises(source: Source) -> bool:
    if "<testResults" in source.head[:200]:
        raise ConfigError(
            "JMeter's XML is not read. Set jmeter.save.saveservice.output_format=csv."
        )
    table = table_of(source)
    if not table.has_header:
        return bool(_HEADLESS.match(source.first_lines[0]))
    return table.has("elapsed", "label") and bool(table.find("responseCode", "threadName"))


def rows(source: Source) -> Iterator[Row]:
    table = table_of(source)
    # With no header, the later columns are known only if they are all the default ones.
    later = ("8", "14") if len(table.columns) == _DEFAULT_WIDTH else _COLUMNS[5:]
    stamp, elapsed, *others = _COLUMNS if table.has_header else (*"12345", *later)
    elapsed = table.chosen("column") or elapsed
    if source.reading.option("unit") not in (None, "ms"):
        raise ConfigError("JMeter's times are in ms. Leave --unit out.")
    coded = table.has(others[1])
    has_urls = (urls := table.find(others[-1])) and any(url != "null" for url in table.sample(urls))
    held, held_label = None, None
    for when, took, label, code, message, success, url, key in table.select(
        stamp, elapsed, *others, table.chosen("key")
    ):
        if str(message).startswith("Number of samples in transaction"):
            source.skip("summing up other rows")
            continue
        if url == "null":  # As have transactions, scripts, and requests that could not be built.
            if has_urls and not str(code).startswith("Non HTTP"):
                source.skip("not a request")
                continue
            url = ""
        if re.fullmatch(r"\d+\.\d{3}", took := str(took)) and not took.endswith("000"):
            raise ConfigError(f"{elapsed} = {took} is not whole. Save it with no thousands points.")
        if held and label == f"{held_label}{_FIRST_PART}":
            source.skip("summing up other rows")
        elif held:
            yield held
        # Samplers of other protocols, and some plugins, give no code when all went well.
        outcome = outcome_of(code if coded and code != "" else success or "ok", message)
        held = Row(
            duration_of(took),
            outcome,
            time_of(str(when)),
            "",
            str(url) or as_label(label),
            str(key),
        )
        held_label = label
    if held:
        yield held
