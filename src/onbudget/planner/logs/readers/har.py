"""HTTP Archive, as browsers and proxies save it. An entry's `time` is in ms."""

from collections.abc import Iterator

from onbudget.planner.logs.parsing.json_stream import dig, paths, values_at
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.row import Row, duration_of, outcome_of, time_of

NAME = "HAR"


def recognises(source: Source) -> bool:
    return bool({"log.entries", "log.pages", "log.creator"} & set(paths(source)))


def rows(source: Source) -> Iterator[Row]:
    for entry in values_at(source, "log.entries.item"):
        url, response = str(dig(entry, "request", "url")), entry.get("response")
        if url.startswith(("data:", "blob:", "file:", "about:", "chrome", "moz-extension:")):
            source.skip("not a request")
            continue
        yield Row(
            duration_of(entry.get("time")),
            outcome_of(dig(response, "status"), dig(response, "_error")),
            time_of(str(entry.get("startedDateTime"))),
            str(dig(entry, "request", "method")),
            url,
        )
