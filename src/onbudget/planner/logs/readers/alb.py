"""The access logs of AWS's Application and Classic Load Balancers. Times are in seconds."""

import re
from collections.abc import Iterator

from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.row import Row, outcome_of, time_of

NAME = "AWS ALB"

_TIME = r"\d{4}-\d\d-\d\dT[\d:.]{8,18}Z"
_SECONDS = r"(-1|\d++\.\d++|0)"
LINE = re.compile(
    rf"^(?:\w++ )?({_TIME}) \S++ \S++ \S++ {_SECONDS} {_SECONDS} {_SECONDS} (\S++) \S++ \S++ \S++ "
    r'"(\S++) ([^" ]*+)(.*)'
)
_CREATED = re.compile(rf'" \S++ ({_TIME}) "')


def recognises(source: Source) -> bool:
    return bool(source.sample(LINE))


def rows(source: Source) -> Iterator[Row]:
    for when, request, target, response, status, method, url, rest in source.matches(LINE):
        if method == "-" and status == "-":
            source.skip("not a request")  # A TCP listener's connection.
            continue
        ended = time_of(when)
        if "-1" in (request, target, response):
            # No target answered. These are the timeouts, so they must not be dropped.
            created = _CREATED.search(rest)
            seconds = round(ended - time_of(created[1] if created else ""), 6)
        else:
            seconds = float(request) + float(target) + float(response)
        yield Row(seconds * 1000, outcome_of(status), ended, method, url)
