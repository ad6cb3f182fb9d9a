"""HAProxy's `option httplog`. The last of the five timers is the duration, in ms."""

import re
from collections.abc import Iterator

from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.row import CUT, FAILED, Row, outcome_of, time_of

NAME = "HAProxy"

_START = r"\[(\d\d/\w{3}/\d{4}:[\d:.]{8,16})\] \S++ \S++ "
LINE = re.compile(
    _START + r"(?:-?\d++/){4}\+?(-?\d++) (-?\d++) \S++ \S++ \S++ (\S\S)\S*+ "
    r'[^"]*+(?:"([^" ]*+) ?([^" ]*+))?'
)
_TCP_LINE = re.compile(_START + r"-?\d++/-?\d++/\+?\d++ |haproxy\[\d+\]: Connect from ")


def recognises(source: Source) -> bool:
    return bool(source.sample(LINE) or source.sample(_TCP_LINE))


def rows(source: Source) -> Iterator[Row]:
    found = False
    for when, total, status, state, method, url in source.matches(LINE):
        found = True
        outcome = outcome_of(status)
        # The state begins with s or c when a timeout struck, and with C when the caller left.
        if outcome == FAILED and state[0] in "scC":
            outcome = CUT
        yield Row(float(total), outcome, time_of(when), method, url)
    if not found:
        raise ConfigError("it has no durations of requests. Add `mode http` and `option httplog`.")
