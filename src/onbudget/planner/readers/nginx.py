"""nginx: the format of ingress-nginx, and the combined format with $request_time added."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from onbudget.core.errors import ConfigError
from onbudget.planner.readers.row import UNITS, Row, duration_of, outcome_of, states_unit, time_of
from onbudget.planner.readers.source import Source

NAME = "nginx"

_QUOTED = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_LINE = re.compile(
    r'\[(\d\d/\w{3}/\d{4}:[\d:]{8} [-+]\d{4})\] +(?:\S++ )??"([^" ]*+) ?([^" ]*+)[^"]*+" (\d{3}) '
    rf"[\d-]++(?: {_QUOTED} {_QUOTED})?(.*)"
)
_INGRESS = re.compile(r"^ \d+ (\d+\.\d+) \[")
_NAMED = re.compile(r'\b(?:rt|request_time|req_time)[=:] ?"?(\d+\.\d+)')
_FIELD = re.compile(rf"{_QUOTED}|(?:[^\s,]++(?:, )?)++(?: : \S++)*+(?: ms\b)?")


def recognises(source: Source) -> bool:
    return bool(source.sample(_LINE))


def rows(source: Source) -> Iterator[Row]:
    tails = [found[5] for found in source.sample(_LINE)]
    pattern = next((each for each in (_INGRESS, _NAMED) if any(map(each.search, tails))), None)
    place, unit = (0, UNITS["s"]) if pattern else _added_field(source, tails)
    search = (
        pattern or re.compile(rf'^(?: ++(?>{_FIELD.pattern})){{{place}}} ++"?([^" ]++(?: ms\b)?)')
    ).search
    for when, method, url, status, tail in source.matches(_LINE):
        took = duration_of(found[1], unit) if (found := search(tail)) else math.nan
        yield Row(took, outcome_of(status), time_of(when), method, url)


def _added_field(source: Source, tails: list[str]) -> tuple[int, float]:
    """Which of the fields after the combined format is the duration, and its unit."""
    numbers: dict[int, str] = {}
    timed: Counter[int] = Counter()
    for tail in tails:
        for place, field in enumerate(field.strip('"') for field in _FIELD.findall(tail)):
            if re.fullmatch(r"\d+(\.\d+)? ?([mnu]?s)?", field):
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
    return candidates[0], UNITS[unit or "s"]
