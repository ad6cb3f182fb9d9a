"""k6's `--out json` and `--out csv`: a record for each metric, of which one is the duration."""

from collections.abc import Iterator

from onbudget.planner.logs.parsing.json_stream import dig, records
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.records import table_of
from onbudget.planner.logs.parsing.row import Row, as_label, duration_of, outcome_of, time_of

NAME = "k6"

_METRIC = "http_req_duration"


def recognises(source: Source) -> bool:
    table = table_of(source)
    return table.has("metric_name", "metric_value") or (
        table.has("metric", "type") and bool(table.find("data.value", "data.contains"))
    )


def rows(source: Source) -> Iterator[Row]:
    return _csv(source) if table_of(source).has("metric_name") else _json(source)


def _csv(source: Source) -> Iterator[Row]:
    table = table_of(source)
    coded = table.has("status")
    names = ("metric_name", "metric_value", "timestamp", "status", "error", "method", "url", "name")
    for metric, value, when, status, error, method, url, name, key in table.select(
        *names, table.chosen("key")
    ):
        if metric.strip().lower() == _METRIC:
            outcome = outcome_of(status if coded else 200, error)
            yield Row(duration_of(value), outcome, time_of(when), method, _target(url or name), key)


def _json(source: Source) -> Iterator[Row]:
    key = source.reading.option("key") or ""
    for record in records(source, containing=_METRIC):
        if record.get("metric") == _METRIC and record.get("type") != "Metric":
            data = record.get("data")
            tags = found if isinstance(found := dig(data, "tags"), dict) else {}
            yield Row(
                duration_of(dig(data, "value")),
                outcome_of(tags.get("status", 200), tags.get("error")),
                time_of(str(dig(data, "time"))),
                str(tags.get("method", "")),
                _target(str(tags.get("url") or tags.get("name", ""))),
                str(tags.get(key, "")),
            )


def _target(url: str) -> str:
    # k6 overwrites the URL with the name, if the script gives one.
    return url if url.startswith(("http://", "https://")) else as_label(url)
