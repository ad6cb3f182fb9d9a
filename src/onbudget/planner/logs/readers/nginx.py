"""nginx: the format of ingress-nginx, and the combined format with $request_time added."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.row import (
    UNITS,
    Row,
    duration_of,
    outcome_of,
    states_unit,
    time_of,
)

NAME = "nginx"

_QUOTED = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
LINE = re.compile(
    r"\[(\d\d/\w{3}/\d{4}:[\d:]{8} [-+]\d{4}|[\d-]{10}T[\d:]{8}[-+]\d\d:\d\d)\] +"
    r'(?:\S++ )??"([^" ]*+) ?([^" ]*+)[^"]*+" (\d{3}) '
    rf"[\d-]++(?: {_QUOTED} {_QUOTED})?(.*)"
)
_INGRESS = re.compile(r"^ \d+ (\d+\.\d+) \[")
_NAMED = re.compile(r'\b(?:rt|request_time|req_time)[=:] ?"?(\d+\.\d+)')
_NUMBER = re.compile(r"\d+(\.\d+)? ?([mnu]?s)?")
_FIELD = re.compile(rf"{_QUOTED}|(?:[^\s,]++(?:, )?)++(?: : \S++)*+(?: ms\b)?")


def recognises(source: Source) -> bool:
    return bool(source.sample(LINE))


def rows(source: Source) -> Iterator[Row]:
    entries = _from_first_timed(source)
    sample = list(islice(entries, 2000))
    tails = [entry[-1] for entry in sample]
    pattern = next((each for each in (_INGRESS, _NAMED) if any(map(each.search, tails))), None)
    pattern, unit = (pattern, UNITS["s"]) if pattern else _added_field(source, tails)
    for when, method, url, status, tail in chain(sample, entries):
        took = duration_of(found[1], unit) if (found := pattern.search(tail)) else math.nan
        yield Row(took, outcome_of(status), time_of(when), method, url)


def _from_first_timed(source: Source) -> Iterator[tuple[str, ...]]:
    """A log goes on in the same file when $request_time is added to its format."""
    entries = source.matches(LINE)
    for entry in entries:
        fields = (field.strip('"') for field in _FIELD.findall(entry[-1]))
        if _NAMED.search(entry[-1]) or any(map(_NUMBER.fullmatch, fields)):
            return chain([entry], entries)
        source.skip("with no duration")
    return entries


def _added_field(source: Source, tails: list[str]) -> tuple[re.Pattern[str], float]:
    """What finds the duration among the fields after the combined format, and its unit."""
    numbers: dict[int, str] = {}
    timed: Counter[int] = Counter()
    for tail in tails:
        for place, field in enumerate(field.strip('"') for field in _FIELD.findall(tail)):
            if _NUMBER.fullmatch(field):
                numbers[place] = field
                timed[place] += "." in field or states_unit(field)
    if not numbers:
        raise ConfigError(
            "this access log has no durations. Add $request_time as the last field of nginx's "
            "log_format. For Apache, add %D to LogFormat and give --unit us."
        )
    column, unit = source.reading.option("column"), source.reading.option("unit")
    candidates = [place for place in numbers if timed[place]] or list(numbers)
    if column:
        candidates = [place for place in numbers if str(place + 1) == column]
    # nginx writes its times in seconds, with a point. A whole number could be anything.
    if len(candidates) != 1 or not (unit or timed[candidates[0]]):
        choices = ", ".join(f"{place + 1} (such as {field})" for place, field in numbers.items())
        raise ConfigError(
            f"the duration could be any of these fields after the user agent: {choices}. "
            "Give its number and unit, as in --column 1 --unit s."
        )
    before = rf'^(?: ++(?>{_FIELD.pattern})){{{candidates[0]}}} ++"?'
    # Among times, a whole number is another field, or a line that was cut short.
    whole = "" if unit else r'(?!\d++(?:"|$| (?!ms\b)))'
    return re.compile(rf'{before}{whole}([^" ]++(?: ms\b)?)'), UNITS[unit or "s"]
