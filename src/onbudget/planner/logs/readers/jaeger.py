"""Jaeger's JSON, from its UI or its query API. Times are in microseconds."""

import re
from collections.abc import Iterator
from typing import Any

from onbudget.planner.logs.parsing.json_stream import paths, values_at
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.row import UNITS, Row, duration_of, time_of
from onbudget.planner.logs.readers.spans import Span, http_rows, listed_in

NAME = "Jaeger"

_SPANS = re.compile(r"((?:item\.)?(?:data\.item\.)?spans\.item)\.operationName")


def recognises(source: Source) -> bool:
    return any(map(_SPANS.fullmatch, paths(source)))


def rows(source: Source) -> Iterator[Row]:
    path = next(found[1] for each in paths(source) if (found := _SPANS.fullmatch(each)))
    return http_rows(source, map(_span, values_at(source, path)))


def _span(span: dict[str, Any]) -> Span:
    tags = {str(tag.get("key")): tag.get("value") for tag in listed_in(span.get("tags"))}
    return Span(
        str(tags.get("span.kind")).lower(),
        time_of(str(span.get("startTime"))),
        duration_of(span.get("duration"), UNITS["us"]),
        str(span.get("operationName")),
        tags,
    )
